"""The envs and settings that every contender runs. It needs only Gymnasium, so the peers import it too."""

import json
import random
import sys
import time

import gymnasium

BATCH_STEPS, MINIBATCH_STEPS, EPOCHS, HIDDEN = 2048, 512, 4, [64, 64]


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


class Meter:
    """Times whole updates after a warm-up, so that start-up, compiling and any backlog stay out of the rate."""

    def __init__(self, job, warm_up_updates=3):
        self._job, self._warm_up, self._marks = job, warm_up_updates, []

    def update(self, steps):
        """Call after each update. Returns True when there is enough."""
        self._marks.append((time.time(), steps))
        timed = self._marks[self._warm_up - 1 :]
        return len(timed) > 2 and timed[-1][0] - timed[0][0] >= self._job["seconds"]

    def report(self):
        (start, first), (end, last) = self._marks[self._warm_up - 1], self._marks[-1]
        figures = {"rate": (last - first) / (end - start), "start": self._marks[0][0] - self._job["launched"]}
        print("RESULT", json.dumps(figures), flush=True)


def read_job():
    return json.loads(sys.argv[1])
