"""Decides where no policy does: the user's function, or else chance."""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Spaces


class Fallback:
    def __init__(self, function: Callable[..., Nest] | None, spaces: Spaces, generator: np.random.Generator) -> None:
        if not (function is None or callable(function)):
            raise ConfigError(f"fallback: expected a function of the observation, but got {function!r:.100}")
        self.function, self._spaces, self._generator, self._lock = function, spaces, generator, threading.Lock()
        self._takes_mask = _takes_mask(function)

    def decide(
        self, observation: Nest, mask: Nest, frame: list[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray], float | None]:
        """The leaves of the env action, the same as a batch of one sampled action, and its probability if known."""
        spaces, probability = self._spaces, None
        if self.function:
            chosen = self.function(observation, mask=mask) if self._takes_mask else self.function(observation)
        else:
            legal = frame[-1][0] if spaces.masked else None
            with self._lock:
                drawn = spaces.random_action(legal, self._generator)
            chosen, probability = spaces.action.nest([array[()] for array in drawn]), self._chance(legal)
        try:
            sampled = [array[None] for array in spaces.as_sampled(chosen)]
        except ValueError as error:
            raise ConfigError(f"fallback: it returned an action that does not fit: {error}") from None
        leaves = spaces.action.leaves
        return (
            [np.array(leaf.pick(chosen), leaf.space.dtype).reshape(leaf.shape) for leaf in leaves],
            sampled,
            probability,
        )

    def _chance(self, legal: np.ndarray | None) -> float | None:
        """Of each action, when all are as likely."""
        chance, start = 1.0, 0
        for leaf in self._spaces.action.leaves:
            space = leaf.space
            if isinstance(space, Box):
                if not (space.is_bounded() and np.dtype(space.dtype).kind == "f" and (space.high > space.low).all()):
                    return None
                chance /= math.prod(np.subtract(space.high, space.low, dtype=np.float64).ravel().tolist())
            elif legal is not None and leaf.choices:
                for count in leaf.choices:
                    chance /= int(legal[start : (start := start + count)].sum())
            else:
                chance *= 0.5**leaf.size
        return chance


def _takes_mask(function: Callable[..., Nest] | None) -> bool:
    try:
        return function is not None and "mask" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
