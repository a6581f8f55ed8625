"""PufferLib's trainer, with the same separate networks and Adam as the others."""

import functools
import itertools
import sys

import numpy as np
import pufferlib
import pufferlib.emulation
import pufferlib.vector
import torch
import workloads
from pufferlib import pufferl


class Networks(torch.nn.Module):
    def __init__(self, inputs, hidden, choices):
        super().__init__()
        self.actor, self.critic = self.tower([inputs, *hidden, choices]), self.tower([inputs, *hidden, 1])

    @staticmethod
    def tower(sizes):
        pairs = itertools.pairwise(sizes)
        layers = [layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.Tanh())]
        return torch.nn.Sequential(*layers[:-1])

    def forward(self, observations, state=None):
        return self.actor(observations), self.critic(observations)

    forward_eval = forward


class Native(pufferlib.PufferEnv):
    """A native vector env, as one PufferLib env with an agent for each of its envs."""

    def __init__(self, job, buf=None, seed=0):
        self._env = workloads.native_vector(job.native, job.envs)
        self.single_observation_space = self._env.single_observation_space
        self.single_action_space, self.num_agents = self._env.single_action_space, job.envs
        super().__init__(buf)

    def reset(self, seed=None):
        self.observations[:] = self._env.reset()[0]
        return self.observations, []

    def step(self, actions):
        results = self._env.step(np.asarray(actions))
        self.observations[:], self.rewards[:], self.terminals[:], self.truncations[:], _ = results
        return self.observations, self.rewards, self.terminals, self.truncations, []


def single(name, buf=None, seed=0):
    return pufferlib.emulation.GymnasiumPufferEnv(env_creator=getattr(workloads, name), buf=buf)


def make_envs(job):
    if job.native:
        return Native(job)
    creator = functools.partial(single, job.env)
    if not job.workers:
        return pufferlib.vector.make(creator, backend="Serial", num_envs=job.envs)
    layout = {"num_envs": job.envs, "num_workers": job.workers, "batch_size": job.envs // job.groups}
    return pufferlib.vector.make(creator, backend="Multiprocessing", overwork=True, **layout)


job, sys.argv[1:] = workloads.read_job(), []  # it reads the command line too
torch.set_num_threads(job.threads)
pufferl.ADVANTAGE_CUDA = False  # it takes an nvcc on the PATH to mean a GPU
settings, envs = job.settings, make_envs(job)
config = pufferl.load_config("default")["train"] | {
    "env": job.env,
    "device": "cpu",
    "seed": job.seed,
    "use_rnn": False,
    "optimizer": "adam",
    "total_timesteps": 10**9,
    "batch_size": settings["batch_steps"],
    "bptt_horizon": settings["batch_steps"] // job.envs,
    "minibatch_size": settings["minibatch_steps"],
    "update_epochs": settings["epochs"],
    "learning_rate": settings["learning_rate"],
    "gamma": settings["discount"],
    "gae_lambda": settings["gae_lambda"],
    "ent_coef": settings["entropy_weight"],
}
networks = Networks(envs.single_observation_space.shape[0], job.hidden, envs.single_action_space.n)
pufferl.PuffeRL.print_dashboard = lambda *_, **__: None
trainer = pufferl.PuffeRL(config, envs, networks)
while True:
    trainer.evaluate()
    trainer.train()
    workloads.tell(trainer.global_step)
