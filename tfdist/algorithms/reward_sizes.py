"""Tells a large reward that really recurs from one stray value, and measures the usual size of the rewards."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

_OCTAVES = 192
_EXPONENT_OF_FIRST = -64
_OCCURRENCES = 3
"""A size counts as recurring once so many rewards have been at least that large."""
_WARM_START_STEPS = 10_000


def _octaves(sizes: np.ndarray | tf.Tensor) -> np.ndarray | tf.Tensor:
    xp = tf.experimental.numpy if tf.is_tensor(sizes) else np
    exponents = xp.floor(xp.log2(xp.maximum(sizes, 2.0**_EXPONENT_OF_FIRST)))
    return xp.asarray(xp.minimum(exponents - _EXPONENT_OF_FIRST, _OCTAVES - 1), np.int32)


def octave_shares(rewards: tf.Tensor) -> tf.Tensor:
    """Returns what `RewardSizes.add_shares` takes. The results for several batches can be averaged."""
    sizes = tf.abs(tf.reshape(rewards, [-1, 1]))
    return tf.reduce_mean(tf.one_hot(_octaves(sizes[:, 0]), _OCTAVES) * tf.sign(sizes), 0)


class RewardSizes:
    """Counts all the rewards of a run by their power of two. Nothing is forgotten, since a disaster may be rare."""

    def __init__(self) -> None:
        self.steps = 0.0
        self._counts = np.zeros(_OCTAVES)
        self._squares = np.zeros(_OCTAVES)

    def add(self, rewards: np.ndarray) -> None:
        sizes = np.abs(rewards[rewards != 0], dtype=np.float64)
        octaves = _octaves(sizes)
        self.steps += rewards.size
        self._counts += np.bincount(octaves, minlength=_OCTAVES)
        self._squares += np.bincount(octaves, np.square(sizes), _OCTAVES)

    def add_shares(self, steps: int, shares: np.ndarray) -> None:
        """Counts rewards that only a worker has seen. They are left out of `root_mean_square`."""
        self.steps += steps
        self._counts += np.round(shares.astype(np.float64) * steps)

    @property
    def has_several(self) -> bool:
        """Whether more than one reward was not 0. A lone one cannot be told from a stray value."""
        return bool(self._counts.sum() > 1)

    @property
    def recurring(self) -> float:
        """The size of the largest reward that recurs, rounded up to a power of two. It is 0 while all are 0."""
        at_least = np.cumsum(self._counts[::-1])[::-1]
        if not at_least[0]:
            return 0.0
        octave = np.flatnonzero(at_least >= min(_OCCURRENCES, at_least[0]))[-1]
        return 2.0 ** (int(octave) + 1 + _EXPONENT_OF_FIRST)

    def root_mean_square(self, limit: float) -> float:
        """Returns that of all the rewards, with each capped at `limit`."""
        return math.sqrt(np.minimum(self._squares, self._counts * limit**2).sum() / max(self.steps, 1))

    def state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(self.steps), "counts": self._counts, "squares": self._squares} if self.steps else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.steps = float(state["steps"])
        self._counts = np.array(state["counts"])
        self._squares = np.array(state["squares"])

    def start_from(self, tracked: Mapping[str, np.ndarray]) -> None:
        """Takes the sizes among another run's tracked state, as few steps, since this run's rewards may differ."""
        if "reward_sizes/steps" in tracked:
            share = min(_WARM_START_STEPS / float(tracked["reward_sizes/steps"]), 1.0)
            self.load_state({name: share * tracked[f"reward_sizes/{name}"] for name in ("steps", "counts", "squares")})
