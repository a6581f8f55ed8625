"""The default Keras models for a policy and for a value function, sized from the observation and action spaces."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Layout, Leaf, Spaces, centre_and_radius
from tfdist.policy.blueprint import EMBEDDING_SIZE, InputPlan
from tfdist.policy.keras_backend import keras
from tfdist.policy.program import Head
from tfdist.policy.set_layers import EncodedItems, ItemEncoder, ItemScorer
from tfdist.policy.symbolic import functional_model, ops_for

_ATARI_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # filters, size, stride (Mnih et al., 2015)
_SMALL_CONVOLUTIONS = ((16, 3, 1), (32, 3, 2))


@dataclass(frozen=True)
class Style:
    """Makes Keras layers with a run's sizes, activation and initializers.

    Each layer draws its seed from `generator`, so the first weights depend on the order in which layers are made.
    """

    hidden: tuple[int, ...]
    activation: str
    generator: np.random.Generator
    orthogonal: bool = True
    """True for orthogonal first weights, which suit policy gradients. Replay methods do better with uniform ones."""
    batch_norm: bool = False
    """True if the policy's hidden layers have batch normalisation before the first layer and after each one."""
    layer_norm: bool = False
    """True if each of the policy's hidden layers has layer normalisation before its activation."""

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
        """Returns a dense output layer. Under mixed precision the layer computes in float32, as Keras advises."""
        dtype = keras.config.dtype_policy().variable_dtype
        return keras.layers.Dense(units, kernel_initializer=self.initializer(gain), dtype=dtype, name=name)

    def tower(self, name: str) -> list[keras.Layer]:
        """Returns a stack of dense layers, one for each of the run's hidden sizes, whose names start with `name`."""
        return [self.dense(units, f"{name}_{i}", math.sqrt(2), self.activation) for i, units in enumerate(self.hidden)]

    def action_tower(self) -> list[keras.Layer]:
        """Returns the hidden layers that lead to the action outputs, with any batch or layer normalisation."""
        if self.layer_norm:
            return [layer for i, units in enumerate(self.hidden) for layer in self._with_layer_norm(units, i)]
        tower = self.tower("action")
        if not self.batch_norm:
            return tower
        first, *norms = (keras.layers.BatchNormalization(name=f"action_norm_{i}") for i in range(len(tower) + 1))
        return [first, *itertools.chain(*zip(tower, norms, strict=True))]

    def _with_layer_norm(self, units: int, index: int) -> list[keras.Layer]:
        return [
            self.dense(units, f"action_{index}", math.sqrt(2)),
            keras.layers.LayerNormalization(epsilon=1e-5, name=f"action_norm_{index}"),
            keras.layers.Activation(self.activation, name=f"action_activation_{index}"),
        ]


def _apply_in_order(layers: Sequence[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _concat_features(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Joins `[N, width]` tensors side by side, in the widest of their dtypes, which differ under mixed precision."""
    ops = ops_for(parts)
    widest = max((tf.as_dtype(part.dtype) for part in parts), key=lambda dtype: dtype.size)
    return ops.concat([ops.cast(part, widest.name) for part in parts], -1)


class Encoder(keras.layers.Layer):
    """A layer that turns each nested observation into one row of floats.

    Images go through a CNN, discrete values are one-hot encoded or embedded, and other arrays are flattened. Each
    `Sequence` adds a summary of its items that does not depend on their order.
    """

    def __init__(self, inputs: Sequence[InputPlan], style: Style, name: str = "encoder", prefix: str = "") -> None:
        """Makes the layers. `prefix` keeps their names apart from those of another encoder in the same model."""
        super().__init__(name=name, autocast=False)
        self.plans = tuple(plan for plan in inputs if not plan.item_of)
        self.stacks = [self._layers_for(plan, style, f"{prefix}{index}") for index, plan in enumerate(self.plans)]
        self.item_encoders = []
        for index, layout in enumerate(dict.fromkeys(plan.item_of for plan in inputs if plan.item_of)):
            own = enumerate(plan for plan in inputs if plan.item_of is layout)
            plans = [replace(plan, leaf=replace(plan.leaf, path=(at,)), item_of=None) for at, plan in own]
            fields = Encoder(plans, style, "fields", f"set_{index}_")
            self.item_encoders.append(ItemEncoder(layout, fields, bool(self.plans), style, index))

    @staticmethod
    def _layers_for(plan: InputPlan, style: Style, index: str) -> list[keras.Layer]:
        if plan.embedded:
            initializer = keras.initializers.RandomNormal(0, 0.1, seed=int(style.generator.integers(2**31)))
            return [keras.layers.Embedding(sum(plan.leaf.choices), EMBEDDING_SIZE, initializer, name=f"table_{index}")]
        if not plan.is_image:
            return []
        large = plan.is_large_image
        layers = []
        for depth, shape in enumerate(_ATARI_CONVOLUTIONS if large else _SMALL_CONVOLUTIONS):
            options = {"kernel_initializer": style.initializer(math.sqrt(2)), "name": f"convolution_{index}_{depth}"}
            layers.append(keras.layers.Conv2D(*shape, activation="relu", data_format="channels_last", **options))
        flatten = keras.layers.Flatten("channels_last", name=f"flatten_{index}")
        return [*layers, flatten, style.dense(512 if large else 128, f"image_{index}", math.sqrt(2), "relu")]

    def call(self, observations: Nest, with_items: bool = False) -> tf.Tensor | tuple[tf.Tensor, EncodedItems | None]:
        """Returns the `[N, width]` features of a batch of observations.

        With `with_items`, the result is a pair. Its second part is the features of each item that the action may pick
        from a `Sequence`, or None if the action is of another kind.
        """
        features = []
        for plan, stack in zip(self.plans, self.stacks, strict=True):
            encode = _encode_choices if plan.leaf.choices else _encode_numbers
            features.append(encode(plan, stack, plan.leaf.pick(observations)))
        context = _concat_features(features) if features and self.item_encoders else None
        choosable = None
        for encoder in self.item_encoders:
            items = ops_for(observations).call(encoder, observations, context=context)
            features += items.summary()
            choosable = items if encoder.layout.space.is_chosen else choosable
        return (_concat_features(features), choosable) if with_items else _concat_features(features)


def _encode_numbers(plan: InputPlan, cnn: Sequence[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    ops = ops_for(x)
    leaf = plan.leaf
    x = ops.cast(x, "float32")
    if plan.divisor != 1:
        x *= 1 / plan.divisor
    if plan.height_axis is not None:  # after the cast, since TensorFlow moves floats more quickly than bytes
        return _apply_in_order(cnn, _channels_last(x, leaf.shape, plan.height_axis))
    return x if len(leaf.shape) == 1 else ops.reshape(x, (-1, leaf.size))


def _encode_choices(plan: InputPlan, embedding: Sequence[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    ops = ops_for(x)
    leaf = plan.leaf
    counts = np.array(leaf.choices, np.int32)
    indices = ops.cast(x, "int32")
    if leaf.space.start.any():
        indices -= leaf.space.start.astype(np.int32)
    if not embedding and not leaf.shape:
        return ops.one_hot(indices, leaf.choices[0], dtype="float32")
    starts = counts.cumsum(dtype=np.int32) - counts
    positions = ops.reshape(indices, (-1, leaf.size)) + starts  # among all the leaf's choices
    if embedding:
        return ops.reshape(_apply_in_order(embedding, positions), (-1, leaf.size * EMBEDDING_SIZE))
    element_of_column = np.repeat(np.arange(leaf.size, dtype=np.int32), counts)
    columns = np.arange(counts.sum(), dtype=np.int32)
    return ops.cast(ops.equal(ops.gather(positions, element_of_column, axis=1), columns), "float32")


def _channels_last(images: tf.Tensor, shape: tuple[int, ...], height_axis: int) -> tf.Tensor:
    """Rearranges `[N, *shape]` as `[N, height, width, channels]`. Time and every other axis become channels."""
    ops = ops_for(images)
    sides = [height_axis, height_axis + 1]
    others = [axis for axis in range(len(shape)) if axis not in sides]
    if height_axis:
        images = ops.transpose(images, [0, *(axis + 1 for axis in sides + others)])
    if len(others) == 1:
        return images
    return ops.reshape(images, (-1, *(shape[axis] for axis in sides), math.prod(shape[axis] for axis in others)))


class Memory(keras.layers.Layer):
    """A GRU or LSTM cell that takes and returns its whole state as one tensor."""

    def __init__(self, kind: str, units: int, style: Style) -> None:
        super().__init__(name="memory")
        cell = keras.layers.GRUCell if kind == "gru" else keras.layers.LSTMCell
        self.cell = cell(
            units, kernel_initializer=style.initializer(1.0), recurrent_initializer=style.initializer(1.0), name=kind
        )
        self.kind = kind
        self.units = units
        self.state_size = units if kind == "gru" else 2 * units

    def call(self, features: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ops = ops_for(features)
        output, states = self.cell(features, ops.split(state, self.state_size // self.units, -1))
        return output, ops.concat(tf.nest.flatten(states), -1)


class DefaultModel(keras.Model):
    """The default policy model: an encoder, an optional memory, and separate towers for the actions and the value."""

    def __init__(
        self,
        inputs: Sequence[InputPlan],
        spaces: Spaces,
        style: Style,
        head: Head,
        value: bool,
        memory: Memory | None,
        membership: np.ndarray | None = None,
    ) -> None:
        """Makes the model's layers. `head` is the kind of action output, and `value` adds a value output.

        `membership` is given if each whole multi-element action has a Q-value. It is the 0/1 matrix of which element
        values (rows) make up which action (columns).
        """
        super().__init__(name="policy", autocast=False)
        self.spaces = spaces
        self.head = head
        self.encoder = Encoder(inputs, style)
        self.memory = memory
        self.state_size = memory.state_size if memory else 0
        self.action_tower = style.action_tower()
        widths = [sum(leaf.choices) or leaf.size * (2 if head == "squashed" else 1) for leaf in spaces.action.leaves]
        if spaces.observation.chosen_set:
            self.action_heads = [ItemScorer(style)]
        else:
            self.action_heads = [style.head(width, f"action_head_{i}", 0.01) for i, width in enumerate(widths)]
        self.membership = membership
        self.option_head = None if membership is None else style.head(len(membership), "option_head", 0.01)
        self.value_tower = style.tower("value") if value else []
        self.value_head = style.head(1, "value_head") if value or head == "dueling" else None

    def call(self, observations: Nest, state: tf.Tensor | None = None) -> dict[str, Nest]:
        ops = ops_for(observations)
        outputs: dict[str, Nest] = {}
        features, items = ops.call(self.encoder, observations, with_items=True)
        if self.memory:
            remembered, outputs["state"] = ops.call(self.memory, features, state)
            features = _concat_features([features, remembered])
        hidden = _apply_in_order(self.action_tower, features)
        raws = (ops.call(layer, hidden, items) if items else layer(hidden) for layer in self.action_heads)
        heads = zip(self.spaces.action.leaves, raws, strict=True)
        parameters = [self._parameters(leaf, raw, hidden) for leaf, raw in heads]
        outputs |= group_by_name(self.spaces.action, parameters)
        if self.value_head and self.head != "dueling":
            outputs["value"] = self.value_head(_apply_in_order(self.value_tower, features))[:, 0]
        return outputs

    def save(self, filepath: str | os.PathLike[str], *args: object, **kwargs: object) -> None:
        """Saves the model's layers as a functional model, which Keras loads without tfdist."""
        functional_model(self.call, self.spaces.observation, self.state_size, self.name).save(filepath, *args, **kwargs)

    def _parameters(self, leaf: Leaf, raw: tf.Tensor, hidden: tf.Tensor) -> dict[str, tf.Tensor]:
        """Turns the output for one part of the action into `q_values`, `logits`, or `mean` and perhaps `log_std`."""
        ops = ops_for(raw)
        if self.option_head:  # what is learned of an option then counts for every combination that takes it
            membership = np.asarray(self.membership, self.option_head.compute_dtype)
            raw += ops.matmul(self.option_head(hidden), membership)
        if self.head == "dueling" and self.value_head:
            return {"q_values": self.value_head(hidden) + raw - ops.mean(raw, -1, keepdims=True)}
        if self.head == "q_values":
            return {"q_values": raw}
        if not isinstance(leaf.space, Box):
            return {"logits": raw}
        if self.head == "squashed":
            return {"mean": raw[:, : leaf.size], "log_std": raw[:, leaf.size :]}
        centre, radius = centre_and_radius(leaf)
        return {"mean": ops.add(centre, ops.multiply(radius, raw))}


def group_by_name(action_layout: Layout, parameters: Sequence[Mapping[str, tf.Tensor]]) -> dict[str, Nest]:
    """Regroups the parameters of an action's parts by name, such as `logits`, each nested as the action space is.

    A group holds None for each part that has no parameter of that name.
    """
    names = dict.fromkeys(name for of_leaf in parameters for name in of_leaf)
    return {name: action_layout.nest([of_leaf.get(name) for of_leaf in parameters]) for name in names}


class ValueModel(keras.Model):
    """A critic that returns one number for each observation.

    The optional `extra` is one more row of floats for each observation, such as an action or a recurrent state. An
    action that picks an item of a set is given as the one-hot `choice` instead, and the critic sees that item.
    """

    def __init__(self, inputs: Sequence[InputPlan], style: Style, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.encoder = Encoder(inputs, style)
        self.tower = [*style.tower("hidden"), style.head(1, "head")]

    def call(self, observations: Nest, extra: tf.Tensor | None = None, choice: tf.Tensor | None = None) -> tf.Tensor:
        ops = ops_for(observations)
        features, items = ops.call(self.encoder, observations, with_items=True)
        if choice is not None:
            features = _concat_features([features, items.chosen(choice)])
        if extra is not None:
            features = _concat_features([features, extra])
        return ops.cast(_apply_in_order(self.tower, features)[:, 0], "float32")
