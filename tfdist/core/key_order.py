"""Converts between spaces that differ only in the order of their Dicts' keys.

A policy takes the arrays of its spaces by position, but a user names them by key, and need not mind their order.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Dict, Space, Tuple
from gymnasium.spaces import Sequence as SequenceSpace

from tfdist.core.encoding import TableRow
from tfdist.core.sets import PaddedSet
from tfdist.core.spaces import Layout, Spaces


def fits_in_any_order(spaces: Spaces, other: object) -> bool:
    """Checks whether one policy can serve both spaces, once the keys of their Dicts are put in the same order."""
    return isinstance(other, Spaces) and sorted_spaces(spaces).fits(sorted_spaces(other))


def sorted_spaces(spaces: Spaces) -> Spaces:
    """Returns the same spaces with the keys of each Dict in alphabetical order."""
    return Spaces(_sorted_space(spaces.observation.space), _sorted_space(spaces.action.space), spaces.masked)


def _sorted_space(space: Space) -> Space:
    if isinstance(space, PaddedSet):
        return PaddedSet(SequenceSpace(_sorted_space(space.sequence.feature_space)), space.capacity, space.is_chosen)
    if isinstance(space, Dict) and not isinstance(space, TableRow):
        return Dict([(key, _sorted_space(space[key])) for key in sorted(space.spaces)])
    return Tuple(map(_sorted_space, space.spaces)) if isinstance(space, Tuple) else space


class Reordering:
    """Reorders the arrays of observations, masks and actions from the key order of `source` to that of `target`."""

    def __init__(self, source: Spaces, target: Spaces) -> None:
        self.source = source
        self._observation_positions = _positions(source.observation, target.observation)
        self._action_positions = _positions(source.action, target.action)
        self._mask_columns = mask_columns(source.action, target.action)

    @classmethod
    def between(cls, source: Spaces, target: Spaces) -> Reordering | None:
        """Returns a converter from the Dict key order of `source` to that of `target`, or None if the orders match."""
        return None if source.fits(target) else cls(source, target)

    def frame(self, frame: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns an observation's arrays, and the columns of its action mask, in the target spaces' order of keys."""
        leaves = [frame[position] for position in self._observation_positions]
        return [*leaves, frame[-1].take(self._mask_columns, axis=-1)] if self.source.masked else leaves

    def action(self, action: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [action[position] for position in self._action_positions]


def mask_columns(source: Layout, target: Layout) -> np.ndarray:
    """Returns where each flag of a mask for the action `target` lies in a mask for the action `source`.

    If the two differ in more than the order of their keys, the flags keep their places.
    """
    sizes = {leaf.path: sum(leaf.choices) for leaf in source.leaves}
    wanted = {leaf.path: sum(leaf.choices) for leaf in target.leaves}
    if sizes != wanted:
        return np.arange(sum(wanted.values()))
    starts = np.cumsum([0, *sizes.values()])
    return np.concatenate([np.arange(starts[i], starts[i + 1]) for i in _positions(source, target)])


def _positions(source: Layout, target: Layout) -> list[int]:
    paths = [leaf.path for leaf in source.leaves]
    return [paths.index(leaf.path) for leaf in target.leaves]
