"""Envs that wait, for runs that choose their own layout."""

import os
import time
from pathlib import Path

import numpy as np
from toys import Match

SHARED = np.random.default_rng(0)


class Licensed(Match):
    """Waits at each step, pays more with each reset, and notes in `ledger` when it is opened or closed."""

    def __init__(self, ledger=os.devnull, draws=""):
        super().__init__()
        self.ledger = Path(ledger)
        self.draws = draws
        self.resets = 0
        self._note("+")

    def _note(self, sign):
        with self.ledger.open("a") as file:
            file.write(sign)

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(0.01)
        observation, reward, *rest = super().step(action)
        if self.draws == "module":
            reward += SHARED.random()
        if self.draws == "late" and self.resets > 12:
            reward += np.random.random()
        return observation, reward * self.resets, *rest

    def close(self):
        self._note("-")


def fails_when_made():
    raise RuntimeError("no licence is left")
