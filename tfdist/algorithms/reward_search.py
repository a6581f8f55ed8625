"""Finds out whether a run's rewards are sparse, so that an algorithm can explore more boldly until they are not."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from tfdist.core.experience import Experience

_SPARSE_STEPS = 200
"""Rewards are sparse if under one step in this many is informative."""
_FEWEST_TO_END = 32
"""The fewest informative steps that end a search, so that one lucky episode does not."""


class Phase(IntEnum):
    WATCHING = 0
    SEARCHING = 1
    OVER = 2


class RewardSearch:
    """Counts a run's informative steps: those whose reward, discount or elapsed time is unlike the first step's.

    A termination counts as a discount of 0. If informative steps are rare after `watched_steps` steps, a search
    begins. It lasts until they are common, and never begins again.
    """

    def __init__(self, watched_steps: int) -> None:
        self.phase = Phase.WATCHING
        self._watched_steps = max(watched_steps, _SPARSE_STEPS)
        self._first: np.ndarray = np.zeros(3)
        self._steps = 0
        self._informative_steps = 0

    @property
    def has_found_nothing(self) -> bool:
        """True if no step so far tells one action from another."""
        return self.phase is not Phase.OVER and not self._informative_steps

    def add(self, batch: Experience) -> None:
        if self.phase is Phase.OVER:
            return
        outcomes = np.stack([batch.rewards, batch.discounts * ~batch.terminated, batch.elapsed], -1).reshape(-1, 3)
        if not self._steps:
            self._first = outcomes[0].astype(np.float64)
        self._steps += len(outcomes)
        self._informative_steps += int((outcomes != self._first).any(-1).sum())

    def advance(self) -> bool:
        """Moves on to the phase that the steps so far call for. Returns True if a search has just begun."""
        is_sparse = self._informative_steps * _SPARSE_STEPS < self._steps
        if self.phase is Phase.WATCHING and self._steps >= self._watched_steps:
            self.phase = Phase.SEARCHING if is_sparse else Phase.OVER
            return is_sparse
        if self.phase is Phase.SEARCHING and not is_sparse and self._informative_steps >= _FEWEST_TO_END:
            self.phase = Phase.OVER
        return False

    def state(self) -> dict[str, np.ndarray]:
        return {"first": self._first, "counts": np.array([self._steps, self._informative_steps, self.phase])}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._first = np.array(state["first"])
        self._steps, self._informative_steps, phase = state["counts"].tolist()
        if self.phase is not Phase.OVER:  # else the resumed run's settings rule a search out
            self.phase = Phase(phase)
