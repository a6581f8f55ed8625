"""Lays out the Q-values of an action that is made of one or more discrete choices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tfdist.core.spaces import Layout, Leaf

MOST_COMBINATIONS = 1024
"""The most possible actions for which the default network has a Q-value for each whole action."""


class ChoiceTable:
    """Lists the choices of a discrete action, and says what each of a network's Q-values stands for.

    Each element of a Discrete, a MultiDiscrete or a MultiBinary is one *choice*, among some *options*. Q-values are
    *joint* if there is one for each combination of options, in row-major order. Otherwise there is one for each option
    of each choice in turn, and an action's value is the mean of those of its options (Seyde et al., 2023).
    """

    def __init__(self, layout: Layout, width: int | None = None) -> None:
        """Lays out `width` Q-values for the action space `layout`, by default as many as the default model has."""
        self.layout = layout
        self.counts = [count for leaf in layout.leaves for count in leaf.choices or (2,) * leaf.size]
        """The number of possible values (options) of each discrete element (choice) of the action."""
        self.combinations = math.prod(self.counts)
        self.options = sum(self.counts)
        self.width = width or (self.combinations if self.combinations <= MOST_COMBINATIONS else self.options)
        self.is_joint = len(self.counts) > 1 and self.width == self.combinations
        self.starts = np.cumsum([0, *self.counts[:-1]], dtype=np.int32)
        """For each element of the action, where its possible values start in the flat list of all elements' values."""
        self.owners = np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)
        """For each entry in the flat list of all action elements' possible values, the index of its element."""
        self.is_maskable = np.concatenate([[bool(leaf.choices)] * _options_of(leaf) for leaf in layout.leaves])
        """For each possible value of each action element, True if action masks cover it. MultiBinary has no masks."""

    @cached_property
    def combination_options(self) -> np.ndarray:
        """Every possible action, as a `[possible actions, elements]` array of the value of each discrete element."""
        columns = zip(self.strides, self.counts, strict=True)
        return np.stack([np.arange(self.combinations, dtype=np.int32) // stride % n for stride, n in columns], 1)

    @cached_property
    def strides(self) -> np.ndarray:
        """The row-major strides that turn the values of an action's discrete elements into one flat action index."""
        return np.int32(self.combinations) // np.cumprod(self.counts, dtype=np.int32)

    @cached_property
    def membership(self) -> np.ndarray:
        """A 0/1 matrix with a row for each value of each action element, and a column for each possible action.

        An entry is 1 where that action gives that element that value.
        """
        matrix = np.zeros((self.options, self.combinations), np.float32)
        np.put_along_axis(matrix, (self.combination_options + self.starts).T, 1, axis=0)
        return matrix

    def option_slices(self) -> Iterator[tuple[Leaf, slice]]:
        """Yields each part of the action space, with its slice of the flat list of all elements' possible values."""
        start = 0
        for leaf in self.layout.leaves:
            yield leaf, slice(start, start := start + _options_of(leaf))

    def legal_options(self, masks: np.ndarray | None, rows: int) -> np.ndarray:
        """Turns a batch of action masks into `rows` rows, with a flag for each value of each action element."""
        legal = np.ones((rows, self.options), bool)
        if masks is not None:
            legal[:, self.is_maskable] = masks
        return legal

    def best(self, q_values: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """Returns the legal action with the highest Q-value in each row, as `[N, elements of an action]` integers.

        `legal` has a flag for each possible value of each element.
        """
        if self.is_joint:
            return self.combination_options[np.where(~legal @ self.membership == 0, q_values, -np.inf).argmax(1)]
        return np.stack(
            [part.argmax(1) for part in np.split(np.where(legal, q_values, -np.inf), self.starts[1:], 1)], 1
        )


def _options_of(leaf: Leaf) -> int:
    return sum(leaf.choices) or 2 * leaf.size
