"""Chooses and values discrete actions by their Q-values, with TensorFlow ops that LiteRT and ONNX have too."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.distributions import FORBIDDEN, Categorical, flatten_leaf
from tfdist.policy.program import Noise


def noise_for_exploring(table: ChoiceTable) -> Noise:
    """Returns the random numbers that `QValues.explore` takes: whether to explore, the env's rank, and what to take."""
    return (("uniform", 1 if table.is_joint else len(table.counts)), ("rank", 1), ("uniform", table.options))


def as_choices(table: ChoiceTable, actions: Nest) -> tf.Tensor:
    """Joins a batch of actions, nested as their space is, into the `[N, choices]` options that they take."""
    return tf.concat([flatten_leaf(leaf, leaf.pick(actions)) for leaf in table.layout.leaves], -1)


def as_actions(table: ChoiceTable, choices: tf.Tensor) -> list[tf.Tensor]:
    """Splits `[N, choices]` options into a tensor for each array of the action."""
    leaves = table.layout.leaves
    parts = tf.split(choices, [leaf.size for leaf in leaves], -1) if len(leaves) > 1 else [choices]
    return [tf.reshape(part, [-1, *leaf.shape]) for part, leaf in zip(parts, leaves, strict=True)]


class QValues:
    """A batch of `[N, width]` Q-values, with any action masks. It takes and gives actions as `[N, choices]` options.

    With joint Q-values, exploring draws a whole random action, so that it finds choices that pay only together.
    Otherwise each choice explores by itself, which shows what that choice adds to the best action.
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
        """Returns the `[N]` Q-values of actions."""
        table = self._table
        if table.is_joint:
            return tf.reduce_sum(self._values * tf.one_hot(tf.reduce_sum(choices * table.strides, -1), table.width), -1)
        return tf.reduce_sum(self._values * self._taken(choices), -1) / len(table.counts)

    def explore(self, epsilon: tf.Tensor, chances: tf.Tensor, scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns epsilon-greedy actions and their log-probabilities, from the two uniform parts of the noise."""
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
        """Returns the `[N, options]` chance of each option under exploration."""
        legal = 1.0 if self._legal is None else tf.cast(self._legal, tf.float32)
        evenly = legal / tf.gather(self._legal_counts(), self._table.owners, axis=1)
        return (1 - epsilon) * self._taken(self.best()) + epsilon * evenly

    def option_logits(self, temperature: float) -> tf.Tensor:
        """Returns `[N, options]` logits for each choice, under a policy that takes a softmax of the Q-values."""
        if not self._table.is_joint:
            return self._values / temperature
        chances = tf.nn.softmax(self._joint_values(FORBIDDEN) / temperature)
        return tf.math.log(tf.matmul(chances, self._table.membership, transpose_b=True) + 1e-30)

    def _joint_values(self, forbidden: float) -> tf.Tensor:
        """Returns the joint Q-values, with `forbidden` for each combination that takes a masked option."""
        if self._legal is None:
            return self._values
        masked_options = tf.matmul(1 - tf.cast(self._legal, tf.float32), self._table.membership)
        return tf.where(masked_options > 0, forbidden, self._values)

    def _best_options(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns the legal option of each choice that has the highest of the `[N, options]` scores."""
        return Categorical(scores, self._table.counts, self._legal).sample(0.0)

    def _taken(self, choices: tf.Tensor) -> tf.Tensor:
        """Returns `[N, options]`, which is 1 for each option that an action takes."""
        table = self._table
        taken = tf.gather(choices + table.starts, table.owners, axis=1) == np.arange(table.options, dtype=np.int32)
        return tf.cast(taken, tf.float32)

    def _legal_counts(self) -> tf.Tensor:
        """Returns the number of legal options of each choice, as `[N, choices]`, or `[1, choices]` with no masks."""
        table = self._table
        if self._legal is None:
            return tf.constant([table.counts], tf.float32)
        is_owner = np.float32(table.owners[:, None] == np.arange(len(table.counts)))
        return tf.maximum(tf.matmul(tf.cast(self._legal, tf.float32), is_owner), 1.0)
