"""Sample Factory."""

import workloads
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner


def make_env(name, *_, **__):
    return getattr(workloads, name)()


class Teller(AlgoObserver):
    steps = 0

    def on_training_step(self, runner, iteration):
        if (steps := runner.env_steps.get(0, 0)) > self.steps:
            self.steps = steps
            workloads.tell(steps)


if __name__ == "__main__":
    job = workloads.read_job()
    settings, each = job.settings, job.envs // job.workers
    flags = {
        "env": job.env,
        "device": "cpu",
        "train_dir": ".",
        "seed": job.seed,
        "serial_mode": job.serial,
        "async_rl": not job.serial,
        "batched_sampling": job.batched,
        "num_workers": job.workers,
        "num_envs_per_worker": each,
        "worker_num_splits": 1 if job.serial or each == 1 else 2,
        "set_workers_cpu_affinity": False,
        "decorrelate_envs_on_one_worker": False,
        "decorrelate_experience_max_seconds": 0,
        "rollout": settings["batch_steps"] // job.envs,
        "batch_size": settings["minibatch_steps"],
        "num_batches_per_epoch": settings["batch_steps"] // settings["minibatch_steps"],
        "num_epochs": settings["epochs"],
        "learning_rate": settings["learning_rate"],
        "use_rnn": False,
        "recurrence": 1,
        "nonlinearity": "tanh",
        "actor_critic_share_weights": False,
        "normalize_input": False,
    }
    words = [f"--{name}={value}" for name, value in flags.items()] + ["--encoder_mlp_layers", *map(str, job.hidden)]
    register_env(job.env, make_env)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
    runner.register_observer(Teller())
    runner.init()
    runner.run()
