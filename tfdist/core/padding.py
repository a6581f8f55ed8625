"""Checks the values of a Gymnasium `Sequence`, and converts them to padded arrays and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from gymnasium.spaces import Dict, Tuple

from tfdist.core.experience import Nest, map_nested
from tfdist.core.sets import PaddedSet

if TYPE_CHECKING:
    from tfdist.core.spaces import Leaf

_PADDED_KEYS = {"items", "mask"}


@dataclass(frozen=True, eq=False)
class SetLayout:
    """Pads the values of one Gymnasium `Sequence` (a set of items) in an observation to arrays of a fixed size."""

    whole: Leaf
    """The name, the path and the padded space of the whole `Sequence` within the observation."""
    fields: tuple[Leaf, ...]
    """The description of each array in one item of the `Sequence`, with its path inside the item."""
    items: tuple[Leaf, ...]
    """The description of the padded array for each field of an item, with its path in the observation."""
    mask: Leaf
    """The description of the boolean array that tells a padded `Sequence`'s real items from its padding."""
    mask_position: int
    """The index, among the observation's arrays, of the mask that tells real items from padding."""

    @property
    def space(self) -> PaddedSet:
        return self.whole.space

    @property
    def names(self) -> list[str]:
        """The names of a padded `Sequence`'s arrays: one for each field of an item, and then the mask of real items."""
        return [leaf.name for leaf in (*self.items, self.mask)]

    def pad(self, value: Nest) -> list[np.ndarray]:
        """Pads one value of a `Sequence`. Returns an array for each field of an item, and then the mask of real items.

        The value may list its items, or stack each of their fields, or be padded already. Raises ValueError if it does
        not fit.
        """
        return self._padded_arrays(value) if self._is_padded(value) else self.pad_fields(self._columns(value))

    def pad_fields(self, columns: Sequence[Nest]) -> list[np.ndarray]:
        """Pads one value of a `Sequence` that is given as `columns`, a list of values for each field of an item.

        Returns the padded array of each field, and then the mask of real items.
        """
        for column in columns:
            if not _is_listing(column):
                raise ValueError(f"{self.whole.name} should list its items, but gives {column!r:.200}")
        count = len(columns[0])
        capacity = self.space.capacity
        if count > capacity:
            limit = "the n of the action's Discrete(n)" if self.space.is_chosen else "max_items"
            raise ValueError(
                f"{self.whole.name} has {count:,} items, but at most {capacity:,} fit; train with {limit} raised, or "
                "give fewer items"
            )
        arrays = []
        for field, column in zip(self.fields, columns, strict=True):
            if len(column) != count:
                raise ValueError(f"{self.whole.name} has {count} items in one field, but {len(column)} in another")
            arrays.append(_padded_column(field, column, capacity))
        return [*arrays, np.arange(capacity) < count]

    def pad_batch(self, values: Nest) -> list[np.ndarray]:
        """Pads a batch of `Sequence` values. Returns a batched array for each field of an item, and then the mask."""
        if self._is_padded(values):
            return self._padded_arrays(values)
        if not _is_listing(values) or not len(values):
            raise ValueError(f"a batch of {self.whole.name} should list one or more sets, but is {values!r:.200}")
        return [np.stack(arrays) for arrays in zip(*map(self.pad, values), strict=True)]

    def unpad(self, padded: Nest) -> Nest:
        """Removes the padding from a `Sequence` value. Returns a tuple of items, or arrays if the space stacks."""
        if self.space.sequence.stack:
            return map_nested(lambda array: array[padded["mask"]], padded["items"])
        rows = np.flatnonzero(padded["mask"])
        return tuple(map_nested(lambda array, row=row: array[row], padded["items"]) for row in rows)

    def action_mask(self, present: np.ndarray, own_mask: Nest, final: bool) -> np.ndarray:
        """Returns the mask of the items that the action may choose: real items that the env's own mask allows.

        `present` flags the rows that are not padding. `own_mask` is None, or has a flag for each item or for each
        action. Raises ValueError if nothing is allowed, unless the observation is the `final` one of its episode.
        """
        if not final:
            self.require_items(present)
        allowed = present.copy()
        if own_mask is None:
            return allowed
        flags = np.ravel(own_mask)
        if flags.dtype.kind not in "biuf" or len(flags) not in (len(present), present.sum()):
            raise ValueError(
                f"action mask should have a flag for each of the {present.sum()} items of {self.whole.name}, or for "
                f"each of the {len(present)} actions, but is {own_mask!r:.200}"
            )
        allowed[present] = (flags[present] if len(flags) == len(present) else flags) != 0
        if not (final or allowed.any()):
            raise ValueError(f"action mask allows no item of {self.whole.name}; allow one, or end the episode")
        return allowed

    def require_items(self, present: np.ndarray) -> None:
        """Raises ValueError if the action has no item to choose. `present` flags the items that are not padding."""
        if not present.any(-1).all():
            raise ValueError(
                f"{self.whole.name} is empty, but the action must choose one of its items; decide only when there is "
                "an item, or add one that stands for doing nothing"
            )

    def _is_padded(self, value: Nest) -> bool:
        item = self.space.sequence.feature_space
        has_the_same_keys = isinstance(item, Dict) and item.spaces.keys() == _PADDED_KEYS
        return isinstance(value, Mapping) and value.keys() == _PADDED_KEYS and not has_the_same_keys

    def _padded_arrays(self, padded: Nest) -> list[np.ndarray]:
        return [*(field.pick(padded["items"]) for field in self.fields), padded["mask"]]

    def _columns(self, value: Nest) -> list[Sequence[Nest]]:
        """Returns, for each field of an item, the values that a set's items have in that field."""
        sequence = self.space.sequence
        if not self.fields[0].path:
            return [value]
        is_stacked_tuple = sequence.stack and isinstance(sequence.feature_space, Tuple)
        if _is_listing(value) and not (is_stacked_tuple and len(value)):
            return [[field.pick(item) for item in value] for field in self.fields]
        return [field.pick(value) for field in self.fields]


def _is_listing(value: object) -> bool:
    """Checks whether a value has rows, as a list or an array does. A mapping, a table and a text do not count."""
    is_keyed = isinstance(value, Mapping | str | bytes) or hasattr(value, "columns")
    return hasattr(value, "__len__") and not is_keyed and getattr(value, "ndim", 1) > 0


def _padded_column(field: Leaf, column: Sequence[Nest], capacity: int) -> np.ndarray:
    """Returns the values of one field as `[capacity, ...]`. The padding is 0, or the first choice of a Discrete."""
    try:
        given = np.asarray(column if isinstance(column, np.ndarray) else list(column))
        given = given if given.dtype.kind in "biuf" else given.astype(np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{field.name} should be numbers of shape {field.shape}, but got {column!r:.200}") from None
    if len(given) and given.shape[1:] != field.shape and not (given[0].size == field.size == 1):
        raise ValueError(f"{field.name} should have shape {field.shape}, but has shape {given.shape[1:]}")
    padded = np.zeros((capacity, *field.shape), np.result_type(given, field.space.dtype))
    if field.choices:
        padded[:] = field.space.start
    padded[: len(given)] = given.reshape(len(given), *field.shape)
    return padded
