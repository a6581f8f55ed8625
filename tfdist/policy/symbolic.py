"""Lets one forward pass run both on TensorFlow tensors and on Keras's symbolic tensors.

On TensorFlow tensors, a network computes with TensorFlow ops, which keep the acting graph small. On symbolic tensors,
the same code connects its layers with Keras ops. That gives a functional model, which saves and loads without tfdist.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.core.spaces import Layout, tensor_names
from tfdist.policy.keras_backend import keras

_LAYER_NAMES = re.compile("|".join([r".*_\d+", "head", "value_head", "own_model", "get_item", *dir(keras.ops)]))
"""Matches each name that a layer or an op may have in a functional model, so that no input may have it."""


@dataclass(frozen=True)
class Ops:
    """The tensor operations of a forward pass, taken either from TensorFlow or from Keras."""

    add: Callable[..., tf.Tensor]
    cast: Callable[..., tf.Tensor]
    concat: Callable[..., tf.Tensor]
    equal: Callable[..., tf.Tensor]
    gather: Callable[..., tf.Tensor]
    log: Callable[..., tf.Tensor]
    maximum: Callable[..., tf.Tensor]
    mean: Callable[..., tf.Tensor]
    multiply: Callable[..., tf.Tensor]
    one_hot: Callable[..., tf.Tensor]
    reshape: Callable[..., tf.Tensor]
    split: Callable[..., list[tf.Tensor]]
    transpose: Callable[..., tf.Tensor]
    zeros_like: Callable[..., tf.Tensor]
    read: Callable[[tf.Variable], tf.Tensor]
    """Reads a variable that belongs to no layer. A functional model keeps the current value as a constant."""
    call: Callable[..., Nest]
    """Calls a layer whose class tfdist defines. A functional model gets only the Keras layers inside that layer."""


_TENSORFLOW_OPS = Ops(
    add=operator.add,
    cast=tf.cast,
    concat=tf.concat,
    equal=operator.eq,
    gather=tf.gather,
    log=tf.math.log,
    maximum=tf.maximum,
    mean=tf.reduce_mean,
    multiply=operator.mul,
    one_hot=tf.one_hot,
    reshape=tf.reshape,
    split=tf.split,
    transpose=tf.transpose,
    zeros_like=tf.zeros_like,
    read=lambda variable: variable,
    call=lambda layer, *args, **kwargs: layer(*args, **kwargs),
)
# An op that would change nothing is left out, since `model.summary()` lists each one.
_KERAS_OPS = Ops(
    add=keras.ops.add,
    cast=lambda x, dtype: x if x.dtype == dtype else keras.ops.cast(x, dtype),
    concat=lambda parts, axis: parts[0] if len(parts) == 1 else keras.ops.concatenate(parts, axis),
    equal=keras.ops.equal,
    gather=keras.ops.take,
    log=keras.ops.log,
    maximum=keras.ops.maximum,
    mean=keras.ops.mean,
    multiply=keras.ops.multiply,
    one_hot=keras.ops.one_hot,
    reshape=lambda x, shape: x if x.shape == (None, *shape[1:]) else keras.ops.reshape(x, shape),
    split=lambda x, count, axis: [x] if count == 1 else keras.ops.split(x, count, axis),
    transpose=keras.ops.transpose,
    zeros_like=keras.ops.zeros_like,
    read=lambda variable: variable.numpy(),
    call=lambda layer, *args, **kwargs: layer.call(*args, **kwargs),
)


def ops_for(tensors: Nest) -> Ops:
    """Returns Keras's ops if `tensors` are symbolic Keras tensors, and otherwise TensorFlow's."""
    return _KERAS_OPS if isinstance(tf.nest.flatten(tensors)[0], keras.KerasTensor) else _TENSORFLOW_OPS


def functional_model(
    forward: Callable[[Nest, keras.KerasTensor | None], dict[str, Nest]],
    observation_layout: Layout,
    state_size: int,
    name: str | None = None,
) -> keras.Model:
    """Returns a functional Keras model that computes `forward(observations, state)`.

    The model takes a batch of observations, or `[observations, state]` if `state_size` is not 0.
    """
    leaves = observation_layout.leaves
    inputs = []
    for leaf, input_name in zip(leaves, tensor_names("observation", leaves), strict=True):
        dtype = "float32" if leaf.space.dtype.kind == "f" else leaf.space.dtype.name
        key = leaf.path[0] if len(leaf.path) == 1 and not state_size else None
        if isinstance(key, str) and key.isidentifier() and not _LAYER_NAMES.fullmatch(key):
            input_name = key  # Keras warns if an input in a dict is not named as its key
        inputs.append(keras.Input(leaf.shape, dtype=dtype, name=input_name))
    observations = observation_layout.nest(inputs)
    state = keras.Input((state_size,), dtype="float32", name="state") if state_size else None
    outputs = _without_none(forward(observations, state))
    return keras.Model(observations if state is None else [observations, state], outputs, name=name)


def _without_none(outputs: Nest) -> Nest:
    """Removes each None from nested outputs, since Keras allows none.

    A tuple that loses an item becomes a dict, with the positions of the other items as its keys.
    """
    if type(outputs) not in (dict, tuple):
        return outputs
    items = outputs.items() if isinstance(outputs, dict) else ((str(i), item) for i, item in enumerate(outputs))
    cleaned = {key: _without_none(item) for key, item in items}
    kept = {key: item for key, item in cleaned.items() if item is not None}
    return tuple(kept.values()) if isinstance(outputs, tuple) and len(kept) == len(outputs) else kept or None
