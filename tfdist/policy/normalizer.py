"""Standardises observations by their running mean and variance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.core.errors import Warn
from tfdist.core.experience import Array, Nest
from tfdist.core.padding import SetLayout
from tfdist.core.spaces import LARGEST_FLOAT32, Layout, Leaf
from tfdist.policy.blueprint import InputPlan
from tfdist.policy.keras_backend import keras
from tfdist.policy.scale_check import MAX_CHECKED_STEPS, SMALLEST_DEVIATION, scale_warning
from tfdist.policy.set_layers import zero_padding
from tfdist.policy.symbolic import is_symbolic

CLIP = 10.0
_EPSILON = 1e-8
_OUTLIER_DISTANCE = 10.0
_MAX_CHECKED_NUMBERS = 2**18  # for each batch, so that checking images is cheap


def merge_moments(old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, Any, Any]:
    """Returns the count, mean and variance of two sets of values, given those of each (Chan et al., 1979)."""
    total = old[0] + new[0]
    share = new[0] / total
    shift = new[1] - old[1]
    return total, old[1] + share * shift, (1 - share) * old[2] + share * new[2] + share * (1 - share) * shift**2


class _RunningMoments:
    """The running mean and variance of some parts of the observation, whose features are joined in one row."""

    def __init__(
        self, leaves: Sequence[Leaf], shape: tuple[int, ...], index: int, item_of: SetLayout | None = None
    ) -> None:
        self.leaves = leaves
        self.item_of = item_of
        """The padded `Sequence` whose items all share these statistics, or None if the features are not in one."""
        first = {"count": np.int64(0), "mean": np.zeros(shape, np.float32), "variance": np.ones(shape, np.float32)}
        self.variables = [
            tf.Variable(value, trainable=False, name=f"normalizer_{index}_{name}") for name, value in first.items()
        ]

    def standardize(self, observations: Nest, epsilon: float) -> dict[str, tf.Tensor]:
        arrays = [tf.cast(leaf.pick(observations), tf.float32) for leaf in self.leaves]
        rows = tf.concat([_reshaped(x, (leaf.size,)) for x, leaf in zip(arrays, self.leaves, strict=True)], -1)
        mean, variance = (v if v.shape.rank == 1 else tf.reshape(v, [-1]) for v in self.variables[1:])
        rows = tf.clip_by_value((rows - mean) * tf.math.rsqrt(variance + epsilon), -CLIP, CLIP)
        parts = tf.split(rows, [leaf.size for leaf in self.leaves], -1) if len(self.leaves) > 1 else [rows]
        pairs = zip(self.leaves, parts, strict=True)
        if self.item_of:
            return {leaf.name: zero_padding(part, leaf, self.item_of, observations) for leaf, part in pairs}
        return {leaf.name: _reshaped(part, leaf.shape) for leaf, part in pairs}

    def standardize_symbolically(self, observations: Nest, epsilon: float) -> dict[str, keras.KerasTensor]:
        """Standardises the inputs of a functional Keras model, with a constant copy of the current statistics."""
        sizes = [leaf.size for leaf in self.leaves]
        mean, variance = (tf.reshape(variable, [-1]) for variable in self.variables[1:])
        factors = tf.split(tf.math.rsqrt(variance + epsilon), sizes)
        scaled = {}
        for leaf, shift, factor in zip(self.leaves, tf.split(mean, sizes), factors, strict=True):
            shape = (1, *leaf.shape)
            # Keras's Normalization layer will not do, since it never divides by less than 1e-7.
            centred = keras.ops.cast(leaf.pick(observations), "float32") - np.reshape(shift, shape)
            part = keras.ops.clip(centred * np.reshape(factor, shape), -CLIP, CLIP)
            scaled[leaf.name] = zero_padding(part, leaf, self.item_of, observations) if self.item_of else part
        return scaled

    def merge(self, count: int, mean: np.ndarray, variance: np.ndarray) -> None:
        shape = self.variables[1].shape
        old = [variable.numpy() for variable in self.variables]
        total, mean, variance = merge_moments(old, (count, mean.reshape(shape), variance.reshape(shape)))
        for variable, value in zip(self.variables, (total, mean, np.minimum(variance, LARGEST_FLOAT32)), strict=True):
            variable.assign(np.asarray(value, variable.dtype.as_numpy_dtype))


def _reshaped(rows: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    return rows if rows.shape[1:] == shape else tf.reshape(rows, [-1, *shape])


def _without_outliers(rows: Array, deviation: Array) -> Array:
    """Returns `[N, features]` rows in which each far outlier is replaced by the nearest ordinary value.

    Only a feature's most extreme value at each end, and one more for each 200 rows, may be an outlier. `deviation` is
    each feature's standard deviation so far.
    """
    xp, count = (tf.experimental.numpy, tf.shape(rows)[0]) if tf.is_tensor(rows) else (np, len(rows))
    suspects = xp.minimum(1 + count // 200, (count - 1) // 2)
    ordered = xp.sort(rows, 0)
    low = xp.take(ordered, suspects, 0)
    high = xp.take(ordered, count - 1 - suspects, 0)
    reach = _OUTLIER_DISTANCE * xp.maximum(high - low, deviation)
    return xp.where(rows > high + reach, high, xp.where(rows < low - reach, low, rows))


def _moments(
    leaves: Sequence[Leaf],
    item_of: SetLayout | None,
    observations: Nest,
    deviation: tf.Tensor | None = None,
    most: int | None = None,
) -> list[Array]:
    """Returns the mean and the mean square of each feature in `leaves`, over the first `most` observations.

    If `deviation`, the features' standard deviation so far, is given, outliers are first replaced by ordinary values.

    If the features are of the items of a `Sequence`, `item_of`, both results are multiplied by the mean number of
    items, and that number is appended to them. In that form the results for several batches can be averaged.
    """
    arrays = [leaf.pick(observations) for leaf in leaves]
    xp = tf.experimental.numpy if tf.is_tensor(arrays[0]) else np
    flat = [xp.reshape(array, (-1, leaf.size)) for array, leaf in zip(arrays, leaves, strict=True)]
    if item_of:
        is_item = xp.reshape(item_of.mask.pick(observations), (-1,))
        flat = [_real_items(array, is_item) for array in flat]
    rows = xp.concatenate([xp.asarray(array[:most], np.float32) for array in flat], 1)
    if deviation is not None:
        rows = _without_outliers(rows, xp.asarray(deviation))
    rows = xp.asarray(rows, np.float64)
    mean = xp.mean(rows, 0)
    moments = [mean, mean * mean + xp.mean(xp.square(rows - mean), 0)]  # two passes give a constant no variance
    if not item_of:
        return moments
    items = xp.mean(xp.asarray(is_item, np.float64)) * item_of.space.capacity
    return [xp.concatenate([moment * items, xp.reshape(items, (1,))]) for moment in moments]


def _real_items(rows: Array, is_item: Array) -> Array:
    """Returns the rows that `is_item` flags as not padding, or if there are none the first row, so a mean is finite."""
    if not tf.is_tensor(rows):
        return rows[is_item] if is_item.any() else rows[:1]
    return tf.boolean_mask(rows, tf.concat([[is_item[0] | ~tf.reduce_any(is_item)], is_item[1:]], 0))


def _counted(
    count: int, item_of: SetLayout | None, mean: np.ndarray, square: np.ndarray
) -> tuple[int, np.ndarray, np.ndarray]:
    """Turns features' means and mean squares over `count` observations into a sample count, means and variances.

    For the items of a `Sequence`, `item_of`, each item is a sample. Both inputs then end with the mean number of items,
    and have been multiplied by it.
    """
    if item_of:
        items = mean[-1]
        count = round(count * items)
        mean, square = (moment[:-1] / (items or 1) for moment in (mean, square))
    return count, mean, np.maximum(square - mean**2, 0)


def _by_set(inputs: Sequence[InputPlan]) -> dict[SetLayout | None, list[InputPlan]]:
    """Groups the arrays of an observation by the padded `Sequence` that they are in, with the key None for the rest."""
    groups: dict[SetLayout | None, list[InputPlan]] = {}
    for given in inputs:
        groups.setdefault(given.item_of, []).append(given)
    return groups


class ObservationNormalizer:
    """A callable that standardises observations. Its statistics are variables of the policy.

    The normaliser also checks the scale of a run's first observations, whether or not it standardises them, and passes
    any problem to the function `warn`. If `warn` is None, nothing is checked.
    """

    def __init__(
        self,
        layout: Layout,
        inputs: Sequence[InputPlan],
        revision: int,
        warn: Warn | None = None,
        model_rescales: bool = False,
    ) -> None:
        self._layout = layout
        self._warn = warn
        self._model_rescales = model_rescales
        leaves = [given.leaf for given in inputs if given.normalized]
        self.revision = revision
        if revision == 1:
            self._epsilon = _EPSILON
            self._groups = [_RunningMoments([leaf], leaf.shape, i) for i, leaf in enumerate(leaves)]
        else:
            self._epsilon = SMALLEST_DEVIATION**2
            self._groups = []
            for index, (item_of, plans) in enumerate(_by_set([given for given in inputs if given.normalized]).items()):
                own = [given.leaf for given in plans]
                self._groups.append(_RunningMoments(own, (sum(leaf.size for leaf in own),), index, item_of))
        self.variables = [variable for group in self._groups for variable in group.variables]
        self._checked = _by_set([given for given in inputs if isinstance(given.leaf.space, Box)])
        self._seen: dict[SetLayout | None, tuple[Any, Any, Any]] = dict.fromkeys(self._checked, (0, 0.0, 0.0))
        self._checked_steps = 0
        self._checking = bool(self._checked and warn)

    @property
    def count(self) -> int:
        """The number of observations that the normaliser's statistics are made from."""
        return int(self.variables[0].numpy()) if self.variables else 0

    @property
    def moment_count(self) -> int:
        """The number of arrays that `moments` returns, if the normaliser checks no scale."""
        return 2 * len(self._groups)

    def __call__(self, observations: Nest) -> Nest:
        """Returns a batch of observations, `[N, ...]` for each part, with the normalised parts standardised."""
        scaled: dict[str, tf.Tensor] = {}
        for group in self._groups:
            standardize = group.standardize_symbolically if is_symbolic(observations) else group.standardize
            scaled |= standardize(observations, self._epsilon)
        return self._layout.nest([scaled.get(leaf.name, leaf.pick(observations)) for leaf in self._layout.leaves])

    def moments(self, observations: Nest) -> list[Array]:
        """Returns the mean and the mean square of each feature over a batch. These can be averaged over batches."""
        moments = []
        for group in self._groups:
            deviation = tf.sqrt(tf.reshape(group.variables[2], [-1]))
            moments += _moments(group.leaves, group.item_of, observations, deviation)
        for item_of, plans in self._checked.items() if self._checking else ():
            leaves = [given.leaf for given in plans]
            most = max(_MAX_CHECKED_NUMBERS // max(sum(leaf.size for leaf in leaves), 1), 1)
            moments += _moments(leaves, item_of, observations, most=most)
        return moments

    def merge(self, count: int, moments: Sequence[np.ndarray]) -> None:
        """Adds `count` observations to the running statistics, given their features' means and mean squares."""
        pairs = list(zip(moments[::2], moments[1::2], strict=True))
        for group, pair in zip(self._groups, pairs, strict=False):
            if (batch := _counted(count, group.item_of, *pair))[0]:
                group.merge(*batch)
        if self._checking:
            self._check_scale(count, pairs[len(self._groups) :])

    def _check_scale(self, count: int, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        warning = None
        for (item_of, plans), pair in zip(self._checked.items(), pairs, strict=True):
            if (batch := _counted(count, item_of, *pair))[0]:
                self._seen[item_of] = merge_moments(self._seen[item_of], batch)
                warning = warning or scale_warning(plans, *self._seen[item_of], self._model_rescales)
        self._checked_steps += count
        self._checking = not warning and self._checked_steps < MAX_CHECKED_STEPS
        if warning and self.revision == 1:
            warning += " This run keeps the first release's normaliser, which skips integers; a new run does not."
        if warning and self._warn:
            self._warn(warning)

    def update(self, observations: Nest) -> None:
        """Adds a batch of observations to the running statistics."""
        first = self._layout.leaves[0]
        self.merge(first.pick(observations).size // first.size, self.moments(observations))
