"""RLlib, on its current API."""

import os

import ray
import torch
import workloads
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.registry import register_env

job = workloads.read_job()
settings, runners = job.settings, max(job.workers, 1)  # with no workers, it samples in its own process
torch.set_num_threads(job.threads)
ray.init(num_cpus=runners + 1, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=os.getcwd())
register_env("workload", lambda _: getattr(workloads, job.env)())
native = job.native == "gymnasium"  # it takes no other
algorithm = (
    PPOConfig()
    .environment("CartPole-v1" if native else "workload", disable_env_checking=True)
    .env_runners(
        num_env_runners=job.workers,
        num_envs_per_env_runner=job.envs // runners,
        rollout_fragment_length=settings["batch_steps"] // job.envs,
        gym_env_vectorize_mode="vector_entry_point" if native else "sync",
    )
    .training(
        train_batch_size_per_learner=settings["batch_steps"],
        minibatch_size=settings["minibatch_steps"],
        num_epochs=settings["epochs"],
        lr=settings["learning_rate"],
        use_kl_loss=False,
    )
    .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=job.hidden, vf_share_layers=False))
    .build_algo()
)
while True:
    workloads.tell(algorithm.train()["num_env_steps_sampled_lifetime"])
