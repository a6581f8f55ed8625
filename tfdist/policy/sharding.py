"""Lets several learners share the work of one update, on TensorFlow's collectives.

Each learner runs the same graph on the same batch, but runs a network on only its share of the rows. The networks'
outputs are put together at once, so all else, such as a loss or the advantages' moments, sees the whole minibatch.
The gradients are then averaged. With one learner, each function here does nothing.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.policy.keras_backend import keras

_GROUP_KEY = 1
_INSTANCE_KEYS = itertools.count(1)


class Learners(Protocol):
    """Several devices or processes that run one graph together. They keep nothing from one call to the next."""

    count: int
    restarts: int
    """How often they have been replaced. The first call of each function after that also sets the new ones up."""

    def run(self, function: tf.types.experimental.ConcreteFunction, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Calls `function(rank, *arrays)` on each learner, with variables of its own. Returns the first's results.

        Raises `LearnersGone` if they cannot, and the run is about to end.
        """


class LearnersGone(Exception):
    """The learners are away while the run stops or fails, so the chief must finish the update before it can save."""


@dataclass(frozen=True)
class _Shard:
    count: int
    rank: tf.Tensor
    is_split: bool = False
    """True while a network runs on only this learner's rows."""


_current: ContextVar[_Shard | None] = ContextVar("shard", default=None)


@contextlib.contextmanager
def _being(shard: _Shard) -> Iterator[None]:
    token = _current.set(shard)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def tracing_for(count: int, rank: tf.Tensor) -> Iterator[None]:
    """Makes the graph that is traced in the block that of learner `rank` among `count`."""
    layer = keras.layers.BatchNormalization
    own_moments = layer._moments

    def shared_moments(self: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None) -> Sequence[tf.Tensor]:
        return moments(inputs, self._reduction_axes, mask) if _is_split() else own_moments(self, inputs, mask)

    layer._moments = shared_moments
    try:
        with _being(_Shard(count, rank)):
            yield
    finally:
        layer._moments = own_moments


def _is_split() -> bool:
    return (shard := _current.get()) is not None and shard.is_split


def _sum_over(count: int, tensor: tf.Tensor) -> tf.Tensor:
    """Returns the sum of a float32 tensor over the learners. Its shape must be the same on each, and at each call."""

    def all_reduce(own: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(
            input=tf.ensure_shape(own, tensor.shape),
            group_size=count,
            group_key=_GROUP_KEY,
            instance_key=next(_INSTANCE_KEYS),
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint="ring",
        )

    return tf.custom_gradient(lambda own: (all_reduce(own), all_reduce))(tensor)


def _sum_each(count: int, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Sums each of several tensors of known shapes over the learners, in one collective."""
    flat = tf.concat([tf.reshape(tf.cast(tensor, tf.float32), [-1]) for tensor in tensors], 0)
    parts = tf.split(_sum_over(count, flat), [tensor.shape.num_elements() for tensor in tensors])
    return [tf.reshape(part, tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def mean_over_learners(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the mean of each tensor over the learners. They all get the same bits."""
    if not (shard := _current.get()):
        return list(tensors)
    sums = _sum_each(shard.count, tensors)
    return [tf.cast(total / shard.count, tensor.dtype) for total, tensor in zip(sums, tensors, strict=True)]


def split_rows(function: Callable[[Nest], Nest], inputs: Nest, axis: int = 0) -> Nest:
    """Returns `function(inputs)`, of which each learner computes a share of the rows.

    The rows lie along `axis` of each input and output tensor, and `function` must treat each row alone. If there are
    too few of them, or their number is not known, each learner computes them all.
    """
    shard = _current.get()
    if not shard or shard.is_split:
        return function(inputs)
    rows = next(tensor for tensor in tf.nest.flatten(inputs) if tensor is not None).shape[axis]
    if rows is None or rows < shard.count:
        return function(inputs)
    start = shard.rank * rows // shard.count
    end = (shard.rank + 1) * rows // shard.count
    own_rows = rows // shard.count if rows % shard.count == 0 else None

    def with_rows(tensor: tf.Tensor, size: int | None) -> list[int | None]:
        return [*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]]

    def own_part(tensor: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tensor[(slice(None),) * axis + (slice(start, end),)], with_rows(tensor, own_rows))

    def among_zeros(tensor: tf.Tensor) -> tf.Tensor:
        paddings = [[start, rows - end] if one == axis else [0, 0] for one in range(tensor.shape.rank)]
        return tf.ensure_shape(tf.pad(tensor, paddings), with_rows(tensor, rows))

    with _being(replace(shard, is_split=True)):
        outputs = function(tf.nest.map_structure(lambda tensor: None if tensor is None else own_part(tensor), inputs))
    sums = iter(_sum_each(shard.count, [among_zeros(one) for one in tf.nest.flatten(outputs) if one is not None]))
    return tf.nest.map_structure(lambda one: None if one is None else tf.cast(next(sums), one.dtype), outputs)


def moments(inputs: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None = None) -> Sequence[tf.Tensor]:
    """Returns the mean and the variance over `axes`, which include the rows of all the learners."""
    shard = _current.get()
    if not (shard and shard.is_split):
        return tf.nn.moments(inputs, axes)
    values = tf.cast(inputs, tf.float32)
    weights = tf.ones_like(values) * (1.0 if mask is None else tf.cast(mask, tf.float32)[..., None])
    total, count = _sum_each(shard.count, [tf.reduce_sum(x, axes, keepdims=True) for x in (weights * values, weights)])
    mean = tf.math.divide_no_nan(total, count)
    squares = _sum_over(shard.count, tf.reduce_sum(weights * tf.square(values - mean), axes, keepdims=True))
    return [tf.cast(tf.squeeze(x, axes), inputs.dtype) for x in (mean, tf.math.divide_no_nan(squares, count))]
