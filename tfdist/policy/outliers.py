"""Finds the rare values that are far from all the others, so that one of them cannot ruin a running statistic."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

_FAR = 10.0
_RANK, _BATCHES = 5, 100


def without_outliers(rows: np.ndarray | tf.Tensor, deviation: np.ndarray | tf.Tensor) -> np.ndarray | tf.Tensor:
    """`rows` is `[N, features]`, as an array or a tensor. `deviation` is that of each feature so far.

    The most extreme value of a feature at each end, and one more for each 200 rows, may be outliers. One that is far
    from the rest is replaced by the nearest of them.
    """
    xp, count = (tf.experimental.numpy, tf.shape(rows)[0]) if tf.is_tensor(rows) else (np, len(rows))
    suspects = xp.minimum(1 + count // 200, (count - 1) // 2)
    ordered = xp.sort(rows, 0)
    low, high = xp.take(ordered, suspects, 0), xp.take(ordered, count - 1 - suspects, 0)
    reach = _FAR * xp.maximum(high - low, deviation)
    return xp.where(rows > high + reach, high, xp.where(rows < low - reach, low, rows))


class RewardPeaks:
    """The largest rewards of the last batches that had any. Sparse rewards make that a long time."""

    def __init__(self) -> None:
        self._peaks = np.zeros((0, _RANK))

    def usual_limit(self, rewards: np.ndarray) -> float:
        """Takes in a batch, and returns a size that only outliers exceed. It is 0 until two rewards were not 0."""
        largest = np.sort(np.append(np.abs(rewards), np.zeros(_RANK)))[-_RANK:]
        if largest.any():
            self._peaks = np.vstack([self._peaks, largest])[-_BATCHES:]
        top = np.sort(self._peaks[self._peaks > 0])[-_RANK:]
        return _FAR * float(top[0]) if len(top) > 1 else 0.0

    def state(self) -> dict[str, np.ndarray]:
        return {"peaks": self._peaks} if len(self._peaks) else {}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._peaks = np.array(state.get("peaks", ())).reshape(-1, _RANK)
