"""The envs that every contender runs, and its line to the harness. The peers import it, so it needs only Gymnasium."""

import json
import random
import sys
import time
from types import SimpleNamespace

import gymnasium


class Busy(gymnasium.Wrapper):
    """Burns 2 ms of CPU a step. It counts CPU time, so sharing a core makes it no cheaper."""

    def step(self, action):
        until = time.thread_time() + 0.002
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


def pendulum():
    return gymnasium.make("Pendulum-v1", disable_env_checker=True)


def lander():
    return gymnasium.make("LunarLander-v3", disable_env_checker=True)


def pong():
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0, disable_env_checker=True)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)


def read_job():
    return SimpleNamespace(**json.loads(sys.argv[1]))


def tell(steps, mean_return=None):
    """A contender calls this after each update, with the mean of its last 100 episodes, until it is killed."""
    print("\nUPDATE", json.dumps([time.time(), int(steps), mean_return and float(mean_return)]), flush=True)
