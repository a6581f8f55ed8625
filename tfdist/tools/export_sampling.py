"""The parts of an export that are about chance. They use only ops that LiteRT and ONNX have."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf
from gymnasium.spaces import MultiBinary

from tfdist.core.spaces import Layout, tensor_names
from tfdist.policy.program import Noise, OutputsGraph

_SMALLEST = 2.0**-24


def noise_from_uniform(noise: Noise, uniform: tf.Tensor) -> tf.Tensor:
    """Turns `[N, columns]` numbers from 0 to 1, which any language can draw, into the acting graph's noise."""
    uniform = tf.minimum(tf.maximum(uniform, _SMALLEST), 1 - _SMALLEST)
    parts = tf.split(uniform, [width for _, width in noise], -1)
    return tf.concat([_QUANTILES[kind](part) for (kind, _), part in zip(noise, parts, strict=True)], -1)


def _normal_quantile(uniform: tf.Tensor) -> tf.Tensor:
    """Abramowitz and Stegun's formula 26.2.23, whose error is below 0.00045."""
    t = tf.sqrt(-2 * tf.math.log(tf.minimum(uniform, 1 - uniform)))
    size = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return (tf.cast(uniform > 0.5, tf.float32) - tf.cast(uniform < 0.5, tf.float32)) * size


_QUANTILES = {
    "gumbel": lambda uniform: -tf.math.log(-tf.math.log(uniform)),
    "logistic": lambda uniform: tf.math.log(uniform / (1 - uniform)),
    "normal": _normal_quantile,
    "uniform": lambda uniform: uniform,
    "rank": tf.floor,  # zeros, in a form that LiteRT does not fold into a constant with one row
}


def probabilities(
    actions: Layout, graph: OutputsGraph, outputs: Sequence[tf.Tensor], masks: tf.Tensor | None
) -> dict[str, tf.Tensor]:
    """Returns what `Policy.probabilities` does, by output name, from the `outputs` of `graph`."""
    found = {}
    tensors = iter(outputs)
    start = 0
    for name, leaf, keys in zip(tensor_names("probabilities", actions.leaves), actions.leaves, graph.keys, strict=True):
        given = {key: next(tensors) for key in keys}
        if isinstance(leaf.space, MultiBinary):
            found[name] = tf.reshape(tf.sigmoid(given["logits"]), [-1, *leaf.shape])
        elif leaf.choices:
            width = sum(leaf.choices)
            scores = given["q_values" if "q_values" in given else "logits"]
            legal = None if masks is None else masks[:, start : start + width]
            start += width
            if legal is not None:
                scores = tf.where(legal, scores, tf.float32.min / 2)
            if "q_values" in given:
                found[name] = _epsilon_greedy(scores, legal, tf.expand_dims(outputs[-1], -1), width)
            else:
                found[name] = tf.concat([tf.nn.softmax(part) for part in tf.split(scores, list(leaf.choices), -1)], -1)
    return found


def _epsilon_greedy(q_values: tf.Tensor, legal: tf.Tensor | None, epsilon: tf.Tensor, width: int) -> tf.Tensor:
    greedy = tf.cast(tf.expand_dims(tf.argmax(q_values, -1, tf.int32), -1) == tf.range(width), tf.float32)
    allowed = tf.ones([1, width]) if legal is None else tf.cast(legal, tf.float32)
    return (1 - epsilon) * greedy + epsilon * allowed / tf.maximum(tf.reduce_sum(allowed, -1, keepdims=True), 1.0)
