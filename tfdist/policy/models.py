"""The default Keras networks, shaped by the spaces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.envs.spaces import Layout, Leaf, Spaces
from tfdist.policy.distributions import centre_and_radius

Head = Literal["policy", "squashed", "q_values", "dueling"]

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

    def initializer(self, gain: float) -> Any:
        seed = int(self.generator.integers(2**31))
        if self.orthogonal:
            return keras.initializers.Orthogonal(gain, seed=seed)
        return keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform", seed=seed)

    def dense(self, units: int, name: str, gain: float = 1.0, activation: str | None = None) -> Any:
        return keras.layers.Dense(units, activation, kernel_initializer=self.initializer(gain), name=name)

    def tower(self, name: str) -> list[Any]:
        return [self.dense(units, f"{name}_{i}", math.sqrt(2), self.activation) for i, units in enumerate(self.hidden)]


def through(layers: Sequence[Any], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def image_shape(leaf: Leaf) -> tuple[int, ...] | None:
    """Height, width and channels, if the leaf is an image: uint8, with the channels first, last or absent."""
    shape = leaf.shape
    if not isinstance(leaf.space, Box) or leaf.space.dtype != np.uint8 or len(shape) not in (2, 3):
        return None
    shape = (*shape, 1) if len(shape) == 2 else (*shape[1:], shape[0]) if _channels_first(shape) else shape
    return shape if min(shape[:2]) >= 5 else None


def _channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] < min(shape[1:])


class Encoder(keras.layers.Layer):
    """Nested observations to one row of floats each: a CNN for images, and one-hot for choices."""

    def __init__(self, layout: Layout, style: Style, name: str = "encoder") -> None:
        super().__init__(name=name, autocast=False)
        self._layout = layout
        self._stacks = [self._convolutions(leaf, style, index) for index, leaf in enumerate(layout.leaves)]

    @staticmethod
    def _convolutions(leaf: Leaf, style: Style, index: int) -> list[Any]:
        if (shape := image_shape(leaf)) is None:
            return []
        large = min(shape[:2]) >= 36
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

    def call(self, observations: Any) -> Any:
        pairs = zip(self._layout.leaves, self._stacks, strict=True)
        return tf.concat([self._encode(leaf, stack, leaf.pick(observations)) for leaf, stack in pairs], -1)

    @staticmethod
    def _encode(leaf: Leaf, stack: list[Any], x: Any) -> Any:
        if leaf.choices:
            indices = tf.reshape(tf.cast(x, tf.int32) - leaf.space.start.astype(np.int32), [-1, leaf.size])
            pairs = zip(tf.unstack(indices, axis=1), leaf.choices, strict=True)
            return tf.concat([tf.one_hot(index, count) for index, count in pairs], -1)
        if stack:
            x = tf.transpose(x, [0, 2, 3, 1]) if _channels_first(leaf.shape) else x
            x = x[..., None] if len(leaf.shape) == 2 else x
        x = tf.cast(x, tf.float32)
        if leaf.space.dtype == np.uint8:
            x *= 1 / max(int(np.max(getattr(leaf.space, "high", 1))), 1)
        return through(stack, x) if stack else tf.reshape(x, [-1, leaf.size])


class Memory(keras.layers.Layer):
    """A GRU or LSTM cell whose whole state is one tensor."""

    def __init__(self, kind: str, units: int, style: Style) -> None:
        super().__init__(name="memory")
        cell = keras.layers.GRUCell if kind == "gru" else keras.layers.LSTMCell
        self.cell = cell(
            units, kernel_initializer=style.initializer(1.0), recurrent_initializer=style.initializer(1.0), name=kind
        )
        self._parts = 1 if kind == "gru" else 2
        self.state_size = units * self._parts

    def call(self, features: Any, state: Any) -> tuple[Any, Any]:
        output, states = self.cell(features, tf.split(state, self._parts, -1))
        return output, tf.concat(tf.nest.flatten(states), -1)


class DefaultModel(keras.Model):
    """An encoder, an optional memory, and separate towers for the actions and the value."""

    def __init__(self, spaces: Spaces, style: Style, head: Head, value: bool, memory: Memory | None) -> None:
        super().__init__(name="policy", autocast=False)
        self._layout, self._head = spaces.action, head
        self.encoder = Encoder(spaces.observation, style)
        self.memory = memory
        self.state_size = memory.state_size if memory else 0
        self.action_tower = style.tower("action")
        widths = [sum(leaf.choices) or leaf.size * (2 if head == "squashed" else 1) for leaf in spaces.action.leaves]
        self.action_heads = [style.dense(width, f"action_head_{i}", 0.01) for i, width in enumerate(widths)]
        self.value_tower = style.tower("value") if value else []
        self.value_head = style.dense(1, "value_head") if value or head == "dueling" else None

    def call(self, observations: Any, state: Any = None) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        features = self.encoder(observations)
        if self.memory:
            remembered, outputs["state"] = self.memory(features, state)
            features = tf.concat([features, remembered], -1)
        hidden = through(self.action_tower, features)
        parts = [
            self._read(leaf, layer(hidden), hidden)
            for leaf, layer in zip(self._layout.leaves, self.action_heads, strict=True)
        ]
        for key in dict.fromkeys(key for part in parts for key in part):
            outputs[key] = self._layout.nest([part.get(key) for part in parts])
        if self.value_head and self._head != "dueling":
            outputs["value"] = self.value_head(through(self.value_tower, features))[:, 0]
        return outputs

    def _read(self, leaf: Leaf, raw: Any, hidden: Any) -> dict[str, Any]:
        if self._head == "dueling" and self.value_head:
            return {"q_values": self.value_head(hidden) + raw - tf.reduce_mean(raw, -1, keepdims=True)}
        if self._head == "q_values":
            return {"q_values": raw}
        if not isinstance(leaf.space, Box):
            return {"logits": raw}
        if self._head == "squashed":
            return {"mean": raw[:, : leaf.size], "log_std": raw[:, leaf.size :]}
        centre, radius = centre_and_radius(leaf)
        return {"mean": centre + radius * raw}


class ValueModel(keras.Model):
    """One number for an observation and, if given, one more row of floats: a state, or an action."""

    def __init__(self, layout: Layout, style: Style, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.encoder = Encoder(layout, style)
        self.tower = [*style.tower("hidden"), style.dense(1, "head")]

    def call(self, observations: Any, extra: Any = None) -> Any:
        features = self.encoder(observations)
        return through(self.tower, features if extra is None else tf.concat([features, extra], -1))[:, 0]
