"""The layers with which the default network reads a set of items in any order, and chooses one of the items.

No weight belongs to a position in the set, so the same weights serve a set of any length (Zaheer et al., 2017).
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.core.padding import SetLayout
from tfdist.core.spaces import Leaf
from tfdist.policy.distributions import FORBIDDEN
from tfdist.policy.keras_backend import keras
from tfdist.policy.symbolic import ops_for

if TYPE_CHECKING:
    from tfdist.policy.models import Style

_LEAST_WIDTH = 32


class EncodedItems(NamedTuple):
    """The features that a network has computed for each item of a batch of sets."""

    features: tf.Tensor
    """The items' features, as `[N, most items in a set, width]`. They are 0 for padding."""
    present: tf.Tensor
    """The mask of real items, as `[N, most items in a set]`: 1 for an item and 0 for padding."""

    def summary(self) -> list[tf.Tensor]:
        """Returns `[N, ...]` features of each whole set: its items' means and maxima, and the log of their count."""
        ops = ops_for(self.features)
        count = ops.sum(self.present, 1, keepdims=True)
        means = ops.sum(self.features, 1) / ops.maximum(count, 1.0)
        return [means, ops.max(self.features, 1), ops.log(count + 1.0)]  # no feature is below the padding's 0

    def chosen(self, one_hot: tf.Tensor) -> tf.Tensor:
        """Returns the `[N, width]` features of the item that each row of `one_hot` picks."""
        return tf.reduce_sum(self.features * one_hot[:, :, None], 1)


def _item_width(style: Style) -> int:
    """Returns the width of the layers that run once for each item, which are narrow so that a long set stays cheap."""
    return max(_LEAST_WIDTH, max(style.hidden, default=0) // 4)


def _with_context(items: tf.Tensor, context: tf.Tensor, capacity: int) -> tf.Tensor:
    """Adds each observation's `[N, width]` `context` features to the features of each item in its set.

    `items` is `[N * capacity, width]`, where `capacity` is the padded number of items in a set.
    """
    ops = ops_for(items)
    width = items.shape[-1]
    total = ops.reshape(items, (-1, capacity, width)) + ops.reshape(context, (-1, 1, width))
    return ops.reshape(total, (-1, width))


class ItemEncoder(keras.layers.Layer):
    """A layer that computes features for each item of a set, from the item and from the rest of the observation."""

    def __init__(self, layout: SetLayout, fields: keras.Layer, has_context: bool, style: Style, index: int) -> None:
        """Makes the layers that encode a set's items. The layer `fields` turns each raw item into a row of floats.

        `has_context` is true if the observation has parts outside its sets. `index` keeps the layers' names distinct.
        """
        super().__init__(name=f"set_{index}", autocast=False)
        self.layout = layout
        self.fields = fields
        width = _item_width(style)
        self.first = style.dense(width, f"item_first_{index}", math.sqrt(2))
        self.context = style.dense(width, f"item_context_{index}") if has_context else None
        self.second = style.dense(width, f"item_second_{index}", math.sqrt(2), "relu")

    def call(self, observations: Nest, context: tf.Tensor | None = None) -> EncodedItems:
        ops = ops_for(observations)
        layout = self.layout
        capacity = layout.space.capacity
        is_present = layout.mask.pick(observations)
        pairs = zip(layout.fields, layout.items, strict=True)
        rows = tuple(_item_rows(field, leaf.pick(observations), is_present) for field, leaf in pairs)
        hidden = self.first(ops.call(self.fields, rows))
        if self.context:
            hidden = _with_context(hidden, self.context(context), capacity)
        hidden = ops.cast(self.second(ops.relu(hidden)), "float32")
        present = ops.cast(is_present, "float32")
        features = ops.reshape(hidden, (-1, capacity, hidden.shape[-1])) * ops.reshape(present, (-1, capacity, 1))
        return EncodedItems(features, present)


def _item_rows(field: Leaf, padded: tf.Tensor, is_present: tf.Tensor) -> tf.Tensor:
    """Reshapes one field of a batch of padded sets to a row for each item, and resets the padding to a safe value."""
    ops = ops_for(padded)
    blank = np.asarray(field.space.start, np.int32).reshape(1, -1) if field.choices else np.zeros((1, 1), np.float32)
    rows = ops.reshape(ops.cast(padded, blank.dtype.name), (-1, field.size))
    return ops.reshape(ops.where(ops.reshape(is_present, (-1, 1)), rows, blank), (-1, *field.shape))


class ItemScorer(keras.layers.Layer):
    """An output layer that gives each item of a set a score, such as a logit or a Q-value.

    The score depends on the item's own features and on the network's last hidden layer.
    """

    def __init__(self, style: Style) -> None:
        super().__init__(name="item_scorer", autocast=False)
        width = _item_width(style)
        self.own = style.dense(width, "score_item_0", math.sqrt(2))
        self.context = style.dense(width, "score_context_0")
        self.score = style.head(1, "action_head_0", 0.01)

    def call(self, hidden: tf.Tensor, items: EncodedItems) -> tf.Tensor:
        """Returns a score for each item of each padded set, as `[N, most items in a set]`.

        Padding gets the mean of the real items' scores, so that it does not shift the mean that a dueling head takes.
        """
        ops = ops_for(hidden)
        features, present = items
        _, capacity, width = features.shape
        rows = _with_context(self.own(ops.reshape(features, (-1, width))), self.context(hidden), capacity)
        present = ops.cast(present, self.score.compute_dtype)
        scores = ops.reshape(self.score(ops.relu(rows)), (-1, capacity)) * present
        mean = ops.sum(scores, 1, keepdims=True) / ops.maximum(ops.sum(present, 1, keepdims=True), 1.0)
        return scores + mean * (1.0 - present)


def zero_padding(values: tf.Tensor, field: Leaf, layout: SetLayout, observations: Nest) -> tf.Tensor:
    """Returns the floats of one field of a batch of sets as `[N, capacity, ...]`, with 0 for the padding."""
    rows = _item_rows(field, values, layout.mask.pick(observations))
    return ops_for(rows).reshape(rows, (-1, layout.space.capacity, *field.shape))


def forbid_padding(scores: tf.Tensor, is_present: tf.Tensor) -> tf.Tensor:
    """Returns `[N, capacity]` logits or Q-values in which padding can never be the highest.

    An empty set keeps its scores, since a truncated episode's last value is read from them.
    """
    ops = ops_for(scores)
    present = ops.cast(is_present, "float32")
    is_forbidden = ops.max(present, 1, keepdims=True) - present
    return scores * (1.0 - is_forbidden) + FORBIDDEN * is_forbidden
