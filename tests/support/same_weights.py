"""Runs whose weights must not depend on the workers, in an env that sleeps at random."""

import contextlib
import logging
import random
import time

import gymnasium
from in_process import SMALL_ENGINE
from toys import BitFlip

import tfdist
from tfdist.cluster.spec import place
from tfdist.training.setup import pack_envs, start_cluster

REPLAY = {"unroll_steps": 8, "learning_starts": 64, "minibatch_steps": 16, "samples_per_insert": 2, "replay_steps": 999}
PPO = {"unroll_steps": 16, "minibatch_steps": 64, "epochs": 2}
# A batch takes all of the 11 envs, only some, and more than one unroll from some.
ALGORITHMS = {
    "ppo": {"algorithm": {**PPO, "batch_steps": 11 * 16, "normalize_observations": True}},
    "dqn": {"algorithm": {**REPLAY, "name": "dqn", "batch_steps": 5 * 8, "epsilon_spread": 3}},
    "sac": {"algorithm": {**REPLAY, "name": "sac", "batch_steps": 14 * 8}, "env_kwargs": {"name": "Pendulum-v1"}},
    "crossq": {
        "algorithm": {**REPLAY, "name": "crossq", "batch_steps": 14 * 8, "noise_correlation": 0.9},
        "env_kwargs": {"name": "Pendulum-v1"},
    },
    "hindsight": {
        "algorithm": {**REPLAY, "name": "dqn", "batch_steps": 14 * 8, "hindsight": True},
        "env_kwargs": {"name": "BitFlip"},
    },
    "recurrent": {"algorithm": {**PPO, "batch_steps": 8 * 16}, "model": {"hidden": [32], "memory": "gru"}},
}
MODES = {"lock-step": {"max_policy_lag": 0}, "lag-1": {"max_policy_lag": 1, "reproducible": True}}
ENGINES = sorted({SMALL_ENGINE, "tensorflow"})
COMMON = {"env": "same_weights:Drowsy", "envs": 11, "steps": 700, "evaluation": False, "xla": False, "progress": False}


class Drowsy(gymnasium.Wrapper):
    def __init__(self, name="CartPole-v1"):
        super().__init__(BitFlip(11) if name == "BitFlip" else gymnasium.make(name, max_episode_steps=30))
        self.chance = random.SystemRandom()

    def step(self, action):
        time.sleep(0.02 * (self.chance.random() < 0.03))
        return super().step(action)


def settings_of(algorithm, mode, engine):
    return {**COMMON, "model": {"hidden": [32, 32]}, **ALGORITHMS[algorithm], **MODES[mode], "inference": engine}


@contextlib.contextmanager
def cluster_of(workers):
    config = tfdist.Config(**COMMON, workers=workers)
    placement = place(config)
    cluster = start_cluster(config, placement, pack_envs(config, placement), "shared", logging.getLogger(), None)
    try:
        yield cluster
    finally:
        cluster.close("stopped")
