"""The envs that every contender runs, and its line to the harness. The peers import it, so it needs only Gymnasium."""

import json
import random
import sys
import time
from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

NATIVE = {
    "gymnasium": {"env": "CartPole-v1"},
    "envpool": {"env": "envpool:make_gymnasium", "env_kwargs": {"task_id": "CartPole-v1", "num_threads": 1}},
    "ale": {"env": "ale_py:ALE/Pong-v5", "env_kwargs": {"num_threads": 1}},
}


class Busy(gymnasium.Wrapper):
    """Burns CPU at each step. It counts CPU time, so sharing a core makes it no cheaper."""

    def __init__(self, env, seconds=0.002):
        super().__init__(env)
        self._seconds = seconds

    def step(self, action):
        until = time.thread_time() + self._seconds
        while time.thread_time() < until:
            pass
        return self.env.step(action)


class Waiting(gymnasium.Wrapper):
    """Sleeps 5 ms a step, or 105 ms one time in 20."""

    def __init__(self, env):
        super().__init__(env)
        self._random = random.Random()

    def step(self, action):
        time.sleep(0.105 if self._random.random() < 0.05 else 0.005)
        return self.env.step(action)


def cheap():
    return gymnasium.make("CartPole-v1", disable_env_checker=True)


def busy():
    return Busy(cheap())


def waiting():
    return Waiting(cheap())


def wide(copies=100):
    """CartPole, with its observation repeated."""
    env = cheap()
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4 * copies,), np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation.repeat(copies), space)


def wider():
    return wide(1000)


def native_vector(kind, num_envs, **options):
    """For the peers. tfdist is given the same by the settings in `NATIVE`."""
    if kind == "envpool":
        import envpool

        return envpool.make_gymnasium(num_envs=num_envs, **NATIVE[kind]["env_kwargs"])
    if kind == "ale":
        return gymnasium.make_vec(NATIVE[kind]["env"], num_envs, **NATIVE[kind]["env_kwargs"] | options)
    return CartPoleVectorEnv(num_envs=num_envs)


def pendulum():
    return gymnasium.make("Pendulum-v1", disable_env_checker=True)


def lander():
    return gymnasium.make("LunarLander-v3", disable_env_checker=True)


def cheetah():
    return gymnasium.make("HalfCheetah-v5", disable_env_checker=True)


def slow_cheetah():
    return Busy(cheetah(), 0.02)


def read_job():
    return SimpleNamespace(**json.loads(sys.argv[1]))


def tell(steps, mean_return=None, stopped_seconds=0):
    """A contender calls this after each update, with the mean of its last 100 episodes, until it is killed."""
    mark = [time.time() - stopped_seconds, int(steps), mean_return and float(mean_return)]
    print("\nUPDATE", json.dumps(mark), flush=True)


class Scorer:
    """Plays greedy episodes of the plain HalfCheetah while the clock is stopped, and tells their mean."""

    EVERY_STEPS, EPISODES = 1024, 3

    def __init__(self):
        self._env, self._stopped_seconds = cheetah(), 0.0

    def score(self, steps, act):
        started, total = time.time(), 0.0
        for seed in range(self.EPISODES):
            observation, ended = self._env.reset(seed=seed)[0], False
            while not ended:
                observation, reward, _, ended, _ = self._env.step(act(observation))
                total += reward
        self._stopped_seconds += time.time() - started
        tell(steps, total / self.EPISODES, self._stopped_seconds)
