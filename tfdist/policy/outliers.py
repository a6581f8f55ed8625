"""Finds the rare values that are far from all the others, so that one of them cannot ruin a running statistic."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_FAR = 10.0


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
