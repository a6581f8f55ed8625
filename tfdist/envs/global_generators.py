"""Detects an env that draws from a random generator which the other envs of its process share."""

from __future__ import annotations

import gc
import pickle
import random
import sys
from collections.abc import Sequence

import numpy as np


class GlobalGenerators:
    """Detects draws from the global random generators of `random`, NumPy and PyTorch, and from any `others` given."""

    def __init__(self, others: Sequence[random.Random | np.random.BitGenerator] = ()) -> None:
        self._others = others
        self._torch = sys.modules.get("torch")
        self.mark()

    @classmethod
    def with_those_of_modules(cls) -> GlobalGenerators:
        """Returns a watcher of the global random generators, and of every other generator now in the process.

        Call this before any env is made, so that the generators found are those that envs could share.
        """
        found = [item for item in gc.get_objects() if issubclass(type(item), random.Random | np.random.BitGenerator)]
        return cls([item for item in found if not isinstance(item, random.SystemRandom)])

    def mark(self) -> None:
        """Records the present state of each watched random generator, so that later draws can be detected."""
        self._marked = self._states()

    def have_changed(self) -> bool:
        """Returns True if a watched random generator has been drawn from or seeded since `mark` recorded its state."""
        return self._states() != self._marked

    def _states(self) -> bytes:
        states: list[object] = [random.getstate(), np.random.get_state()]
        states += [other.getstate() if isinstance(other, random.Random) else other.state for other in self._others]
        if self._torch:
            states.append(self._torch.get_rng_state().tolist())
        return pickle.dumps(states)
