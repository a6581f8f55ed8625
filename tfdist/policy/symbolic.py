"""Lets one forward pass run both on TensorFlow tensors and on Keras's symbolic tensors.

On TensorFlow tensors, a network computes with TensorFlow ops, which keep the acting graph small. On symbolic tensors,
the same code connects its layers with Keras ops. That gives a functional model, which saves and loads without tfdist.
"""

import operator
import re
from collections.abc import Callable
from types import SimpleNamespace

import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.core.spaces import Layout, tensor_names
from tfdist.policy.keras_backend import keras

_LAYER_NAMES = re.compile("|".join([r".*_\d+", "head", "value_head", "own_model", "get_item", *dir(keras.ops)]))
"""Matches the names that layers and ops may have in a functional Keras model. Its inputs must avoid these names."""

# Each op for TensorFlow and for Keras, where one that changes nothing is left out, since `model.summary()` lists each.
_OPS = {
    "add": (operator.add, keras.ops.add),
    "cast": (tf.cast, lambda x, dtype: x if x.dtype == dtype else keras.ops.cast(x, dtype)),
    "concat": (tf.concat, lambda parts, axis: parts[0] if len(parts) == 1 else keras.ops.concatenate(parts, axis)),
    "equal": (operator.eq, keras.ops.equal),
    "gather": (tf.gather, keras.ops.take),
    "log": (tf.math.log, keras.ops.log),
    "matmul": (tf.matmul, keras.ops.matmul),
    "max": (tf.reduce_max, keras.ops.max),
    "maximum": (tf.maximum, keras.ops.maximum),
    "mean": (tf.reduce_mean, keras.ops.mean),
    "multiply": (operator.mul, keras.ops.multiply),
    "one_hot": (tf.one_hot, keras.ops.one_hot),
    "relu": (tf.nn.relu, keras.ops.relu),
    "reshape": (tf.reshape, lambda x, shape: x if x.shape == (None, *shape[1:]) else keras.ops.reshape(x, shape)),
    "split": (tf.split, lambda x, count, axis: [x] if count == 1 else keras.ops.split(x, count, axis)),
    "sum": (tf.reduce_sum, keras.ops.sum),
    "transpose": (tf.transpose, keras.ops.transpose),
    "where": (tf.where, keras.ops.where),
    "zeros_like": (tf.zeros_like, keras.ops.zeros_like),
    # Reads a variable that belongs to no layer. A functional model keeps the current value as a constant.
    "read": (lambda variable: variable, lambda variable: variable.numpy()),
    # Calls a layer whose class tfdist defines. A functional model gets only the Keras layers inside that layer.
    "call": (lambda layer, *args, **kw: layer(*args, **kw), lambda layer, *args, **kw: layer.call(*args, **kw)),
}
_TENSORFLOW_OPS = SimpleNamespace(**{name: op for name, (op, _) in _OPS.items()})
_KERAS_OPS = SimpleNamespace(**{name: op for name, (_, op) in _OPS.items()})


def is_symbolic(tensors: Nest) -> bool:
    """Checks whether `tensors` are the symbolic tensors of a functional Keras model."""
    return isinstance(tf.nest.flatten(tensors)[0], keras.KerasTensor)


def ops_for(tensors: Nest) -> SimpleNamespace:
    """Returns Keras's ops if `tensors` are symbolic Keras tensors, and otherwise TensorFlow's."""
    return _KERAS_OPS if is_symbolic(tensors) else _TENSORFLOW_OPS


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
