"""Rebuilds a network as a functional Keras model, which saves and loads with no code of tfdist's.

The default networks compute with TensorFlow ops, which keep the acting graph small, but which Keras cannot save. This
file connects the same layers with Keras ops.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Layout, Leaf
from tfdist.policy import user_models, user_outputs
from tfdist.policy.distributions import centre_and_radius
from tfdist.policy.inputs import EMBEDDING_SIZE, Input
from tfdist.policy.keras_backend import keras
from tfdist.policy.models import DefaultModel, Encoder, ValueModel, through
from tfdist.policy.normalizer import CLIP
from tfdist.policy.signature import tensor_names

if TYPE_CHECKING:
    from tfdist.policy.network import Network

ops = keras.ops

_TAKEN_NAMES = re.compile("|".join([r".*_\d+", "head", "value_head", "own_model", "get_item", *dir(ops)]))
"""Those that a layer or an op of the model may have."""


def whole_policy(network: Network) -> keras.Model:
    """Raw observations in, and the dict of outputs out. It holds the normaliser and the parts that tfdist added."""
    layout = network.spaces.observation
    raw, state = _inputs(layout.leaves, network.state_size)
    observations = _normalized(network, raw)
    if network.is_default:
        outputs = _default_outputs(network.model, observations, state)
    elif isinstance(network.model, keras.Layer):
        outputs = network.parts.call_model(observations, state, False)
    else:
        outputs = _OtherFramework(network.parts.call_model)(observations, state)

    leaves = network.spaces.action.leaves
    named = {key: outputs[key] for key in user_outputs.unread_outputs(outputs, leaves)}
    named |= _by_output(network.spaces.action, [_parameters(network, outputs, leaf) for leaf in leaves])
    if network.parts.value_model:
        named["value"] = _value(network.parts.value_model, observations, state)
    elif isinstance(outputs, Mapping) and "value" in outputs:
        named["value"] = _rows(outputs["value"], 1)[:, 0]
    if state is None:
        return keras.Model(layout.nest(raw), named, name="trained_policy")
    named["state"] = _rows(outputs["state"], network.state_size)
    return keras.Model([layout.nest(raw), state], named, name="trained_policy")


def default_model(model: DefaultModel) -> keras.Model:
    """The same function as `model`, with the same layers."""
    leaves = [given.leaf for given in model.encoder.plan]
    raw, state = _inputs(leaves, model.state_size)
    observations = _nest_by_path([leaf.path for leaf in leaves], raw)
    outputs = _default_outputs(model, observations, state)
    return keras.Model(observations if state is None else [observations, state], outputs, name=model.name)


def default_model_with_normalizer(network: Network) -> keras.Model:
    """Returns the default model's own layers, behind a copy of the normaliser as it is now."""
    layout = network.spaces.observation
    raw, state = _inputs(layout.leaves, network.state_size)
    outputs = _default_outputs(network.model, _normalized(network, raw), state)
    return keras.Model(layout.nest(raw) if state is None else [layout.nest(raw), state], outputs)


def _normalized(network: Network, raw: Sequence[keras.KerasTensor]) -> Nest:
    layout = network.spaces.observation
    statistics = network.normalizer.statistics()
    pairs = zip(layout.leaves, raw, strict=True)
    return layout.nest([_standardize(x, *statistics[a.name]) if a.name in statistics else x for a, x in pairs])


class _OtherFramework(keras.layers.Layer):
    """Calls a `tf_keras` model or a `tf.Module`, which Keras 3 can run but cannot save."""

    def __init__(self, call_model: user_models.ModelCaller) -> None:
        super().__init__(name="own_model", autocast=False)
        self._call_model = call_model
        self.built = True

    def call(self, observations: Nest, state: Nest = None) -> Nest:
        return self._call_model(observations, state, False)

    def get_config(self) -> NoReturn:
        raise ConfigError("a .keras file cannot hold a tf_keras model or a tf.Module; use tfdist.export instead")


def _inputs(leaves: Sequence[Leaf], state_size: int) -> tuple[list[keras.KerasTensor], keras.KerasTensor | None]:
    inputs = []
    for leaf, name in zip(leaves, tensor_names("observation", leaves), strict=True):
        dtype = "float32" if leaf.space.dtype.kind == "f" else leaf.space.dtype.name
        key = leaf.path[0] if len(leaf.path) == 1 and not state_size else None
        if isinstance(key, str) and key.isidentifier() and not _TAKEN_NAMES.fullmatch(key):
            name = key  # Keras warns if an input in a dict is not named as its key
        inputs.append(keras.Input(leaf.shape, dtype=dtype, name=name))
    return inputs, keras.Input((state_size,), dtype="float32", name="state") if state_size else None


def _nest_by_path(paths: Sequence[tuple[str | int, ...]], values: Sequence[keras.KerasTensor]) -> Nest:
    if not paths[0]:
        return values[0]
    parts = {}
    for key in dict.fromkeys(path[0] for path in paths):
        inside = [i for i, path in enumerate(paths) if path[0] == key]
        parts[key] = _nest_by_path([paths[i][1:] for i in inside], [values[i] for i in inside])
    return parts if isinstance(paths[0][0], str) else tuple(parts.values())


def _standardize(x: keras.KerasTensor, mean: np.ndarray, scale: np.ndarray) -> keras.KerasTensor:
    # Not Keras's Normalization, which never divides by less than 1e-7.
    return ops.clip(ops.multiply(ops.subtract(ops.cast(x, "float32"), mean), scale), -CLIP, CLIP)


def _rows(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    x = x if tuple(x.shape[1:]) == (width,) else ops.reshape(x, (-1, width))
    return x if x.dtype == "float32" else ops.cast(x, "float32")


def _concatenate(parts: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
    return parts[0] if len(parts) == 1 else ops.concatenate([_rows(part, part.shape[-1]) for part in parts], -1)


def _features(encoder: Encoder, observations: Nest) -> keras.KerasTensor:
    pairs = zip(encoder.plan, encoder.stacks, strict=True)
    return _concatenate([_encode(given, stack, given.leaf.pick(observations)) for given, stack in pairs])


def _encode(given: Input, stack: Sequence[keras.Layer], x: keras.KerasTensor) -> keras.KerasTensor:
    leaf = given.leaf
    if leaf.choices:
        counts = np.array(leaf.choices)
        offsets = (counts.cumsum() - counts - np.ravel(leaf.space.start)).astype(np.int32)
        positions = ops.add(ops.reshape(ops.cast(x, "int32"), (-1, leaf.size)), offsets)  # among all its choices
        if stack:
            return ops.reshape(through(stack, positions), (-1, leaf.size * EMBEDDING_SIZE))
        return ops.sum(ops.one_hot(positions, int(counts.sum()), dtype="float32"), 1)
    x = ops.cast(x, "float32")
    if given.divisor != 1:
        x = ops.multiply(x, 1 / given.divisor)
    if given.height_axis is None:
        return _rows(x, leaf.size)
    sides = [given.height_axis, given.height_axis + 1]
    others = [axis for axis in range(len(leaf.shape)) if axis not in sides]
    x = ops.transpose(x, [0, *(axis + 1 for axis in sides + others)])
    channels = math.prod(leaf.shape[axis] for axis in others)
    return through(stack, ops.reshape(x, (-1, *(leaf.shape[axis] for axis in sides), channels)))


def _default_outputs(model: DefaultModel, observations: Nest, state: keras.KerasTensor | None) -> dict[str, Nest]:
    outputs = {}
    features = _features(model.encoder, observations)
    if model.memory:
        remembered, states = model.memory.cell(
            features, [state] if model.memory.kind == "gru" else ops.split(state, 2, 1)
        )
        outputs["state"] = _concatenate(keras.tree.flatten(states))
        features = _concatenate([features, remembered])
    hidden = through(model.action_tower, features)
    parts = []
    for leaf, layer in zip(model.actions.leaves, model.action_heads, strict=True):
        raw = layer(hidden)
        if model.head == "dueling" and model.value_head:
            parts.append({"q_values": model.value_head(hidden) + raw - ops.mean(raw, -1, keepdims=True)})
        elif not isinstance(leaf.space, Box):
            parts.append({"q_values" if model.head == "q_values" else "logits": raw})
        elif model.head == "squashed":
            parts.append(dict(zip(("mean", "log_std"), ops.split(raw, 2, 1), strict=True)))
        else:
            centre, radius = centre_and_radius(leaf)
            parts.append({"mean": ops.add(ops.multiply(raw, radius), centre)})
    if model.value_head and model.head != "dueling":
        outputs["value"] = model.value_head(through(model.value_tower, features))[:, 0]
    return outputs | _by_output(model.actions, parts)


def _value(model: ValueModel, observations: Nest, state: keras.KerasTensor | None) -> keras.KerasTensor:
    features = _features(model.encoder, observations)
    return _rows(through(model.tower, features if state is None else _concatenate([features, state])), 1)[:, 0]


def _parameters(network: Network, outputs: Nest, leaf: Leaf) -> dict[str, keras.KerasTensor]:
    key = user_outputs.main_key(leaf, network.parts.head in ("q_values", "dueling"))
    main = _rows(_find(outputs, leaf, key, bare=True), sum(leaf.choices) or leaf.size)
    if leaf.name in network.parts.probability_leaves:
        log = ops.log(ops.maximum(main, 1e-30))
        main = log if leaf.choices else log - ops.log(ops.maximum(1 - main, 1e-30))
    if key != "mean":
        return {key: main if network.q_scale is None else main * float(network.q_scale.numpy())}
    if leaf.name in network.parts.log_stds:
        log_std = network.parts.log_stds[leaf.name].numpy()
    else:
        log_std = ops.cast(_find(outputs, leaf, "log_std", bare=False), "float32")
        log_std = ops.reshape(
            log_std, (-1, math.prod(log_std.shape[1:] if log_std.shape[:1] == (None,) else log_std.shape))
        )
    return {"mean": main, "log_std": ops.add(ops.zeros_like(main), log_std)}


def _find(outputs: Nest, leaf: Leaf, key: str, bare: bool) -> keras.KerasTensor:
    found = user_outputs.find_output(outputs, leaf, key, bare)
    if found is None:  # it is in a Tuple that `_without_gaps` has made a dict
        found = outputs[key]
        for step in leaf.path:
            found = found[str(step) if isinstance(found, Mapping) else step]
    return found


def _by_output(actions: Layout, parts: Sequence[Mapping[str, keras.KerasTensor]]) -> dict[str, Nest]:
    """Each output, nested as the action space is. `parts` holds the outputs of each leaf."""
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: _without_gaps(actions.space, actions.nest([part.get(key) for part in parts])) for key in keys}


def _without_gaps(space: Space, nest: Nest) -> Nest:
    """Keras allows no None among outputs. A tuple that loses a part becomes a dict, with positions as its keys."""
    if not isinstance(space, Dict | Tuple):
        return nest
    items = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    parts = {str(key): _without_gaps(part, nest[key]) for key, part in items}
    kept = {key: part for key, part in parts.items() if part is not None}
    return tuple(kept.values()) if isinstance(space, Tuple) and len(kept) == len(parts) else kept or None
