"""Reads what a model of the user's returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Leaf
from tfdist.policy.keras_backend import keras


def find_output(outputs: Nest, leaf: Leaf, key: str, bare: bool) -> tf.Tensor | None:
    """The tensor for one leaf: `outputs[key][path]`, `outputs[path][key]`, or if `bare`, `outputs[path]`."""
    for path in ((key, *leaf.path), (*leaf.path, key), *([leaf.path] if bare else [])):
        found: Nest = outputs
        for step in path:
            if isinstance(found, Mapping):
                found = found.get(step)
            else:
                found = found[int(step)] if isinstance(found, list | tuple) and step in range(len(found)) else None
        if tf.is_tensor(found) or isinstance(found, keras.KerasTensor):
            return found
        if isinstance(found, list | tuple) and len(leaf.choices) > 1:  # a head for each choice
            widths = [tuple(getattr(head, "shape", ())[1:]) for head in found]
            if widths == [(count,) for count in leaf.choices]:
                concatenate = keras.ops.concatenate if isinstance(found[0], keras.KerasTensor) else tf.concat
                return concatenate(list(found), -1)
    return None


def name_outputs(
    outputs: Nest, leaves: Sequence[Leaf], parameters: Sequence[Mapping[str, tf.Tensor]], rows: tf.Tensor
) -> dict[str, Nest]:
    """The model's extra heads beside the action's parameters, which are nested as the action space is.

    Floats are float32, and each tensor has a row for each of `rows`.
    """

    def per_row(name: str, output: object) -> tf.Tensor:
        tensor = tf.convert_to_tensor(output)
        tensor = tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor
        if tensor.shape.rank == 0:
            return tf.fill(tf.shape(rows)[:1], tensor)
        if not tensor.shape[:1].is_compatible_with(rows.shape[:1]):
            raise ConfigError(
                f"model: algorithm.extra_loss needs a row of each output for each observation, but {name!r} has "
                f"shape {tensor.shape} for {rows.shape[0]} observations. Give it a batch axis, or leave it out."
            )
        return tensor

    extra = [key for key in unread_outputs(outputs, leaves) if outputs[key] is not None]
    named = {key: tf.nest.map_structure(partial(per_row, key), outputs[key]) for key in extra}
    for leaf, of_leaf in zip(leaves, parameters, strict=True):
        for key, tensor in of_leaf.items():
            *parents, last = (key, *leaf.path)
            place: Nest = named
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = tensor
    return named


def unread_outputs(outputs: Nest, leaves: Sequence[Leaf]) -> list[str]:
    read = {"logits", "mean", "log_std", "q_values", "value", "state", *(leaf.path[0] for leaf in leaves if leaf.path)}
    return [key for key in outputs if key not in read] if isinstance(outputs, Mapping) else []


def main_key(leaf: Leaf, q_values: bool) -> str:
    return "q_values" if q_values else "mean" if isinstance(leaf.space, Box) else "logits"
