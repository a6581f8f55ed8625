"""The probability distributions over each kind of action space, in TensorFlow, for any leading dimensions."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, MultiBinary

from tfdist.core.autograph import without_autograph
from tfdist.core.experience import Nest
from tfdist.core.spaces import Layout, Leaf
from tfdist.policy.program import Noise

FORBIDDEN = -1e9
"""The logit that a masked action is given. The number is finite, so that 0 * log 0 is 0 in the entropy."""

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Categorical:
    """A distribution over independent discrete choices, whose logits lie one choice after another on the last axis."""

    def __init__(self, logits: tf.Tensor, choices: Sequence[int], mask: tf.Tensor | None = None) -> None:
        self._logits = logits
        self._choices = choices
        self._mask = mask
        self._log_probs = tf.nn.log_softmax(self._grid(logits, FORBIDDEN))

    def _grid(self, flat: tf.Tensor, forbidden: float) -> tf.Tensor:
        """Reshapes flat logits to `[..., action elements, most values of one]`.

        Entries that are masked, or that are only padding, get the logit `forbidden`.
        """
        if self._mask is not None:
            flat = tf.where(self._mask, flat, forbidden)
        counts = np.array(self._choices)
        if len(counts) == 1:
            return tf.expand_dims(flat, -2)
        offsets = np.arange(counts.max())
        exists = offsets < counts[:, None]
        positions = np.where(exists, (counts.cumsum() - counts)[:, None] + offsets, 0).astype(np.int32)
        return tf.where(exists, tf.gather(flat, positions, axis=flat.shape.rank - 1), forbidden)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        """Samples each discrete choice, as the argmax of its logits plus `noise`, which must be Gumbel-distributed."""
        # A huge observation can push a legal logit below FORBIDDEN, so masked actions get the lowest float.
        return tf.argmax(self._grid(self._logits + noise, tf.float32.min), -1, tf.int32)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        chosen = tf.one_hot(tf.cast(actions, tf.int32), max(self._choices))
        return tf.reduce_sum(chosen * self._log_probs, [-2, -1])

    def entropy(self) -> tf.Tensor:
        return -tf.reduce_sum(tf.exp(self._log_probs) * self._log_probs, [-2, -1])


class Bernoulli:
    """A distribution over independent flags, with one logit for each flag."""

    def __init__(self, logits: tf.Tensor) -> None:
        self._logits = logits

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._logits + noise > 0, tf.int32)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        return self._expected_log_prob(tf.cast(actions, tf.float32))

    def entropy(self) -> tf.Tensor:
        return -self._expected_log_prob(tf.sigmoid(self._logits))

    def _expected_log_prob(self, ones: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(ones * self._logits - softplus(self._logits), -1)


def softplus(x: tf.Tensor) -> tf.Tensor:
    """Returns log(1 + exp(x)) without the overflow that `tf.nn.softplus` has in LiteRT."""
    shift = tf.stop_gradient(tf.maximum(x, 0.0))
    return shift + tf.math.log(tf.exp(x - shift) + tf.exp(-shift))


class Gaussian:
    """A normal distribution over continuous actions, with independent dimensions."""

    def __init__(self, mean: tf.Tensor, log_std: tf.Tensor) -> None:
        self._mean = mean
        self._log_std = tf.clip_by_value(log_std, -20.0, 20.0)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return self._mean + tf.exp(self._log_std) * noise

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        z = (tf.cast(actions, tf.float32) - self._mean) * tf.exp(-self._log_std)
        return -tf.reduce_sum(0.5 * z * z + self._log_std + HALF_LOG_2PI, -1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._log_std + 0.5 + HALF_LOG_2PI + tf.zeros_like(self._mean), -1)


def noise_for(layout: Layout) -> Noise:
    """Returns the kind and width of the random numbers that sampling needs, for each part of an action space."""
    return tuple(
        ("gumbel", sum(leaf.choices))
        if leaf.choices
        else ("logistic" if isinstance(leaf.space, MultiBinary) else "normal", leaf.size)
        for leaf in layout.leaves
    )


class Distribution:
    """A policy's distribution over a whole action space. `log_prob` and `entropy` are differentiable.

    loss = -tf.reduce_mean(distribution.log_prob(batch.actions) * returns)
    """

    def __init__(
        self, layout: Layout, parameters: Sequence[dict[str, tf.Tensor]], masks: tf.Tensor | None = None
    ) -> None:
        self._layout = layout
        self._parts: list[Categorical | Bernoulli | Gaussian] = []  # each takes actions of [..., leaf.size]
        start = 0
        for leaf, given in zip(layout.leaves, parameters, strict=True):
            if leaf.choices:
                mask = None if masks is None else tf.cast(masks, tf.bool)[..., start : start + sum(leaf.choices)]
                self._parts.append(Categorical(given["logits"], leaf.choices, mask))
                start += sum(leaf.choices)
            elif isinstance(leaf.space, MultiBinary):
                self._parts.append(Bernoulli(given["logits"]))
            else:
                self._parts.append(Gaussian(given["mean"], given["log_std"]))

    @without_autograph
    def log_prob(self, actions: Nest) -> tf.Tensor:
        """Returns the log-probability of each whole action. `actions` has the form of `Experience.actions`."""
        pairs = zip(self._parts, self._layout.leaves, strict=True)
        return tf.add_n([part.log_prob(flatten_leaf(leaf, leaf.pick(actions))) for part, leaf in pairs])

    @without_autograph
    def entropy(self) -> tf.Tensor:
        """Returns the entropy for each observation, summed over the parts of the action."""
        return tf.add_n([part.entropy() for part in self._parts])

    def _sample(self, noise: tf.Tensor) -> list[tf.Tensor]:
        """Returns a batch of sampled actions, as a tensor for each part of the action, from `[N, columns]` of noise."""
        columns = tf.split(noise, [width for _, width in noise_for(self._layout)], -1)
        triples = zip(self._parts, self._layout.leaves, columns, strict=True)
        return [tf.reshape(part.sample(drawn), [-1, *leaf.shape]) for part, leaf, drawn in triples]


def flatten_leaf(leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
    """Flattens the values for one array of a space, from `[..., *leaf.shape]` to `[..., leaf.size]`."""
    values = tf.convert_to_tensor(values)
    if len(leaf.shape) <= 1:
        return values if leaf.shape else tf.expand_dims(values, -1)
    return tf.reshape(values, tf.concat([tf.shape(values)[: -len(leaf.shape)], [leaf.size]], 0))


def env_action(leaf: Leaf, action: tf.Tensor) -> tf.Tensor:
    """Turns a sampled action into one that the env accepts: clipped to a Box, or shifted by the space's `start`."""
    if isinstance(leaf.space, Box):
        bounds = np.array([leaf.space.low, leaf.space.high], np.float64)
        largest = np.finfo(np.float32).max
        low, high = np.clip(bounds, -largest, largest).astype(np.float32)
        clipped = tf.minimum(tf.maximum(action, low), high)
        return clipped if np.dtype(leaf.space.dtype).kind == "f" else tf.round(clipped)
    start = np.asarray(getattr(leaf.space, "start", 0), np.int32)
    return action + start if start.any() else action
