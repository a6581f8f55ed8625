"""The default Keras networks, shaped by the spaces."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Layout, Leaf
from tfdist.policy.distributions import centre_and_radius
from tfdist.policy.inputs import EMBEDDING_SIZE, Input
from tfdist.policy.keras_backend import keras
from tfdist.policy.program import Head

_ATARI_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # filters, size, stride (Mnih et al., 2015)
_SMALL_CONVOLUTIONS = ((16, 3, 1), (32, 3, 2))


@dataclass(frozen=True)
class Style:
    """How layers are made. Each takes its seed from `generator`, so no global generator is touched."""

    hidden: tuple[int, ...]
    activation: str
    generator: np.random.Generator
    orthogonal: bool = True
    """Orthogonal weights and small policy outputs suit policy gradients; replay methods do better without."""
    batch_norm: bool = False
    """Whether the action tower normalises its input and each layer's output."""

    def initializer(self, gain: float) -> keras.Initializer:
        if (dtype := keras.config.dtype_policy().variable_dtype) in ("float16", "bfloat16"):
            raise ConfigError(
                f"Keras's global policy makes variables {dtype}, which is too coarse to learn in. Use the "
                f"mixed_{dtype} policy, which keeps variables in float32."
            )
        seed = int(self.generator.integers(2**31))
        if self.orthogonal:
            return keras.initializers.Orthogonal(gain, seed=seed)
        return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform", seed=seed)

    def dense(self, units: int, name: str, gain: float = 1.0, activation: str | None = None) -> keras.Layer:
        return keras.layers.Dense(units, activation, kernel_initializer=self.initializer(gain), name=name)

    def head(self, units: int, name: str, gain: float = 1.0) -> keras.Layer:
        """An output layer. Under mixed precision it computes in float32, as Keras advises."""
        dtype = keras.config.dtype_policy().variable_dtype
        return keras.layers.Dense(units, kernel_initializer=self.initializer(gain), dtype=dtype, name=name)

    def tower(self, name: str) -> list[keras.Layer]:
        return [self.dense(units, f"{name}_{i}", math.sqrt(2), self.activation) for i, units in enumerate(self.hidden)]

    def action_tower(self) -> list[keras.Layer]:
        tower = self.tower("action")
        if not self.batch_norm:
            return tower
        first, *norms = (keras.layers.BatchNormalization(name=f"action_norm_{i}") for i in range(len(tower) + 1))
        return [first, *itertools.chain(*zip(tower, norms, strict=True))]


def through(layers: Sequence[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _joined(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Rows side by side. Under a global precision policy their dtypes differ, so each takes the widest."""
    dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.size)
    return tf.concat([tf.cast(part, dtype) for part in parts], -1)


class Encoder(keras.layers.Layer):
    """Nested observations to one row of floats each: a CNN for images, and one-hot or a table for choices."""

    def __init__(self, inputs: Sequence[Input], style: Style, name: str = "encoder") -> None:
        super().__init__(name=name, autocast=False)
        self.plan = tuple(inputs)
        self.stacks = [self._layers_for(given, style, index) for index, given in enumerate(inputs)]

    @staticmethod
    def _layers_for(given: Input, style: Style, index: int) -> list[keras.Layer]:
        if given.embedded:
            initializer = keras.initializers.RandomNormal(0, 0.1, seed=int(style.generator.integers(2**31)))
            return [keras.layers.Embedding(sum(given.leaf.choices), EMBEDDING_SIZE, initializer, name=f"table_{index}")]
        if not given.is_image:
            return []
        large = given.is_large_image
        layers = [
            keras.layers.Conv2D(
                filters,
                size,
                stride,
                activation="relu",
                data_format="channels_last",
                kernel_initializer=style.initializer(math.sqrt(2)),
                name=f"convolution_{index}_{depth}",
            )
            for depth, (filters, size, stride) in enumerate(_ATARI_CONVOLUTIONS if large else _SMALL_CONVOLUTIONS)
        ]
        flatten = keras.layers.Flatten("channels_last", name=f"flatten_{index}")
        return [*layers, flatten, style.dense(512 if large else 128, f"image_{index}", math.sqrt(2), "relu")]

    def call(self, observations: Nest) -> tf.Tensor:
        pairs = zip(self.plan, self.stacks, strict=True)
        return _joined([self._encode(given, stack, given.leaf.pick(observations)) for given, stack in pairs])

    @staticmethod
    def _encode(given: Input, stack: list[keras.Layer], x: tf.Tensor) -> tf.Tensor:
        leaf = given.leaf
        if leaf.choices:
            return _encode_choices(leaf, stack, x)
        x = tf.cast(x, tf.float32)
        if given.divisor != 1:
            x *= 1 / given.divisor
        if given.height_axis is not None:  # after the cast, since TensorFlow moves floats more quickly than bytes
            x = _channels_last(x, leaf.shape, given.height_axis)
        if stack:
            return through(stack, x)
        return x if len(leaf.shape) == 1 else tf.reshape(x, [-1, leaf.size])


def _encode_choices(leaf: Leaf, table: list[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    indices, counts = tf.cast(x, tf.int32), np.array(leaf.choices, np.int32)
    if leaf.space.start.any():
        indices -= leaf.space.start.astype(np.int32)
    if not table and not leaf.shape:
        return tf.one_hot(indices, counts[0])
    starts = counts.cumsum(dtype=np.int32) - counts
    positions = tf.reshape(indices, [-1, leaf.size]) + starts  # among all the leaf's choices
    if table:
        return tf.reshape(through(table, positions), [-1, leaf.size * EMBEDDING_SIZE])
    owners = np.repeat(np.arange(leaf.size, dtype=np.int32), counts)
    return tf.cast(tf.gather(positions, owners, axis=1) == np.arange(counts.sum(), dtype=np.int32), tf.float32)


def _channels_last(images: tf.Tensor, shape: tuple[int, ...], height_axis: int) -> tf.Tensor:
    """`[N, *shape]` as `[N, height, width, channels]`, with time and every other axis among the channels."""
    sides = [height_axis, height_axis + 1]
    others = [axis for axis in range(len(shape)) if axis not in sides]
    if height_axis:
        images = tf.transpose(images, [0, *(axis + 1 for axis in sides + others)])
    if len(others) == 1:
        return images
    return tf.reshape(images, [-1, *(shape[axis] for axis in sides), math.prod(shape[axis] for axis in others)])


class Memory(keras.layers.Layer):
    """A GRU or LSTM cell whose whole state is one tensor."""

    def __init__(self, kind: str, units: int, style: Style) -> None:
        super().__init__(name="memory")
        cell = keras.layers.GRUCell if kind == "gru" else keras.layers.LSTMCell
        self.cell = cell(
            units, kernel_initializer=style.initializer(1.0), recurrent_initializer=style.initializer(1.0), name=kind
        )
        self.kind, self.units = kind, units
        self._parts = 1 if kind == "gru" else 2
        self.state_size = units * self._parts

    def call(self, features: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        output, states = self.cell(features, tf.split(state, self._parts, -1))
        return output, tf.concat(tf.nest.flatten(states), -1)


class DefaultModel(keras.Model):
    """An encoder, an optional memory, and separate towers for the actions and the value."""

    def __init__(
        self, inputs: Sequence[Input], actions: Layout, style: Style, head: Head, value: bool, memory: Memory | None
    ) -> None:
        super().__init__(name="policy", autocast=False)
        self.actions, self.head = actions, head
        self.encoder = Encoder(inputs, style)
        self.memory = memory
        self.state_size = memory.state_size if memory else 0
        self.action_tower = style.action_tower()
        widths = [sum(leaf.choices) or leaf.size * (2 if head == "squashed" else 1) for leaf in actions.leaves]
        self.action_heads = [style.head(width, f"action_head_{i}", 0.01) for i, width in enumerate(widths)]
        self.value_tower = style.tower("value") if value else []
        self.value_head = style.head(1, "value_head") if value or head == "dueling" else None

    def call(self, observations: Nest, state: tf.Tensor | None = None) -> dict[str, Nest]:
        outputs: dict[str, Nest] = {}
        features = self.encoder(observations)
        if self.memory:
            remembered, outputs["state"] = self.memory(features, state)
            features = _joined([features, remembered])
        hidden = through(self.action_tower, features)
        parts = [
            self._read(leaf, layer(hidden), hidden)
            for leaf, layer in zip(self.actions.leaves, self.action_heads, strict=True)
        ]
        for key in dict.fromkeys(key for part in parts for key in part):
            outputs[key] = self.actions.nest([part.get(key) for part in parts])
        if self.value_head and self.head != "dueling":
            outputs["value"] = self.value_head(through(self.value_tower, features))[:, 0]
        return outputs

    def save(self, filepath: str | os.PathLike[str], *args: object, **kwargs: object) -> None:
        """Saves the same layers as a functional model, which Keras loads without tfdist."""
        from tfdist.policy.functional import default_model

        default_model(self).save(filepath, *args, **kwargs)

    def _read(self, leaf: Leaf, raw: tf.Tensor, hidden: tf.Tensor) -> dict[str, Nest]:
        if self.head == "dueling" and self.value_head:
            return {"q_values": self.value_head(hidden) + raw - tf.reduce_mean(raw, -1, keepdims=True)}
        if self.head == "q_values":
            return {"q_values": raw}
        if not isinstance(leaf.space, Box):
            return {"logits": raw}
        if self.head == "squashed":
            return {"mean": raw[:, : leaf.size], "log_std": raw[:, leaf.size :]}
        centre, radius = centre_and_radius(leaf)
        return {"mean": centre + radius * raw}


class ValueModel(keras.Model):
    """One number for an observation and, if given, one more row of floats: a state, or an action."""

    def __init__(self, inputs: Sequence[Input], style: Style, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.encoder = Encoder(inputs, style)
        self.tower = [*style.tower("hidden"), style.head(1, "head")]

    def call(self, observations: Nest, extra: tf.Tensor | None = None) -> tf.Tensor:
        features = self.encoder(observations)
        values = through(self.tower, features if extra is None else _joined([features, extra]))
        return tf.cast(values[:, 0], tf.float32)
