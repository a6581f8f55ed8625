"""Detects an env that draws from a random generator which the other envs of its process share."""

from __future__ import annotations

import gc
import pickle
import random
import sys
from collections.abc import Sequence

import numpy as np


class GlobalGenerators:
    """Watches the generators of `random`, `numpy.random` and PyTorch, and any others that it is given."""

    def __init__(self, others: Sequence[random.Random | np.random.BitGenerator] = ()) -> None:
        self._others = others
        self._torch = sys.modules.get("torch")
        self.mark()

    @classmethod
    def with_those_of_modules(cls) -> GlobalGenerators:
        """Also watches each generator that exists now. Before any env is made, such a one belongs to no single env."""
        found = [item for item in gc.get_objects() if issubclass(type(item), random.Random | np.random.BitGenerator)]
        return cls([item for item in found if not isinstance(item, random.SystemRandom)])

    def mark(self) -> None:
        """Records the generators' present states, for `have_changed` to compare with."""
        self._marked = self._states()

    def have_changed(self) -> bool:
        """Returns True if any of the generators has been drawn from or seeded since the last `mark`."""
        return self._states() != self._marked

    def _states(self) -> bytes:
        states = [random.getstate(), np.random.get_state()]
        states += [other.getstate() if isinstance(other, random.Random) else other.state for other in self._others]
        if self._torch:
            states.append(self._torch.get_rng_state().tolist())
        return pickle.dumps(states)
