"""Chooses and values discrete actions by their Q-values, with TensorFlow ops that LiteRT and ONNX have too."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.distributions import FORBIDDEN, Categorical, flatten_leaf
from tfdist.policy.program import Noise


def noise_for_exploring(table: ChoiceTable) -> Noise:
    """Returns the kind and width of each random input that epsilon-greedy exploration needs.

    They are the draw of whether to explore, the env's place among all envs (0 to 1), and the draw of a random action.
    """
    return (("uniform", 1 if table.is_joint else len(table.counts)), ("rank", 1), ("uniform", table.options))


def as_choices(table: ChoiceTable, actions: Nest) -> tf.Tensor:
    """Flattens a batch of discrete actions, nested as their space is, into one `[N, elements]` integer tensor."""
    return tf.concat([flatten_leaf(leaf, leaf.pick(actions)) for leaf in table.layout.leaves], -1)


def as_actions(table: ChoiceTable, choices: tf.Tensor) -> list[tf.Tensor]:
    """Splits flat `[N, elements]` discrete actions into a tensor for each part of the action space."""
    leaves = table.layout.leaves
    parts = tf.split(choices, [leaf.size for leaf in leaves], -1) if len(leaves) > 1 else [choices]
    return [tf.reshape(part, [-1, *leaf.shape]) for part, leaf in zip(parts, leaves, strict=True)]


class QValues:
    """A batch of `[N, width]` Q-values with any action masks. Its actions are `[N, elements]` integer tensors.

    If each whole action has a Q-value, exploring draws a whole random action, which finds elements that pay only
    together. Otherwise each element explores by itself, which shows what that element adds to the best action.
    """

    def __init__(self, table: ChoiceTable, values: tf.Tensor, masks: tf.Tensor | None = None) -> None:
        self._table = table
        self._values = values
        self._legal = masks  # [N, options]
        if masks is not None and not table.is_maskable.all():
            columns = np.maximum(table.is_maskable.cumsum(dtype=np.int32) - 1, 0)
            self._legal = tf.gather(tf.cast(masks, tf.float32), columns, axis=1) + np.float32(~table.is_maskable) > 0

    def best(self) -> tf.Tensor:
        """Returns the legal action with the highest value."""
        if not self._table.is_joint:
            return self._best_options(self._values)
        return tf.gather(self._table.combination_options, tf.argmax(self._joint_values(tf.float32.min), -1, tf.int32))

    def value_of(self, choices: tf.Tensor) -> tf.Tensor:
        """Returns the `[N]` Q-values of the actions `choices`, which are `[N, elements]` integers."""
        table = self._table
        if table.is_joint:
            return tf.reduce_sum(self._values * tf.one_hot(tf.reduce_sum(choices * table.strides, -1), table.width), -1)
        return tf.reduce_sum(self._values * self._taken(choices), -1) / len(table.counts)

    def explore(self, epsilon: tf.Tensor, chances: tf.Tensor, scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns epsilon-greedy actions and their log-probabilities.

        `chances` and `scores` are uniform random numbers. `chances` decides whether to explore, and the legal value
        with the highest of `scores` is the random action.
        """
        best = self.best()
        choices = tf.where(chances > 1 - epsilon, self._best_options(scores), best)
        is_best = tf.cast(choices == best, tf.float32)
        legal_counts = self._legal_counts()
        if self._table.is_joint:
            is_best = tf.reduce_min(is_best, -1, keepdims=True)
            legal_counts = tf.reduce_prod(legal_counts, -1, keepdims=True)
        log_probs = tf.math.log(epsilon / legal_counts + (1 - epsilon) * is_best)
        return choices, tf.reduce_sum(tf.maximum(log_probs, FORBIDDEN), -1)

    def probabilities(self, epsilon: tf.Tensor) -> tf.Tensor:
        """Returns the epsilon-greedy chance of each value of each action element, in one row for each observation."""
        legal = 1.0 if self._legal is None else tf.cast(self._legal, tf.float32)
        evenly = legal / tf.gather(self._legal_counts(), self._table.owners, axis=1)
        return (1 - epsilon) * self._taken(self.best()) + epsilon * evenly

    def option_logits(self, temperature: float) -> tf.Tensor:
        """Returns logits for the values of each action element, under a softmax of the Q-values over `temperature`."""
        if not self._table.is_joint:
            return self._values / temperature
        chances = tf.nn.softmax(self._joint_values(FORBIDDEN) / temperature)
        return tf.math.log(tf.matmul(chances, self._table.membership, transpose_b=True) + 1e-30)

    def _joint_values(self, forbidden: float) -> tf.Tensor:
        """Returns the Q-value of each whole action, with the number `forbidden` for each masked action."""
        if self._legal is None:
            return self._values
        masked_options = tf.matmul(1 - tf.cast(self._legal, tf.float32), self._table.membership)
        return tf.where(masked_options > 0, forbidden, self._values)

    def _best_options(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns, for each element of the action, the legal value that has the highest of `scores`."""
        return Categorical(scores, self._table.counts, self._legal).sample(0.0)

    def _taken(self, choices: tf.Tensor) -> tf.Tensor:
        """Returns a row for each of the actions `choices`, made of a one-hot vector for each of its elements."""
        table = self._table
        taken = tf.gather(choices + table.starts, table.owners, axis=1) == np.arange(table.options, dtype=np.int32)
        return tf.cast(taken, tf.float32)

    def _legal_counts(self) -> tf.Tensor:
        """Returns the number of legal values of each action element, as `[N, elements]`. With no masks, N is 1."""
        table = self._table
        if self._legal is None:
            return tf.constant([table.counts], tf.float32)
        is_owner = np.float32(table.owners[:, None] == np.arange(len(table.counts)))
        return tf.maximum(tf.matmul(tf.cast(self._legal, tf.float32), is_owner), 1.0)
