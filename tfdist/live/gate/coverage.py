"""Finds which choices a trial has offered a policy, and keeps that policy off the others once it is promoted."""

from collections.abc import Sequence

import numpy as np

from tfdist.core.gate_state import ENOUGH_OFFERS, Coverage
from tfdist.core.spaces import Spaces

_MARGIN = 0.25
"""How far an item's number may lie outside the range that a trial has seen, as a share of that range."""


def offered_in(spaces: Spaces, frame: Sequence[np.ndarray]) -> Coverage:
    """Returns the choices that one decision's observation and action mask offer."""
    if spaces.observation.chosen_set:
        items = _item_numbers(spaces, frame)[frame[-1][0]]
        return Coverage(lowest=tuple(items.min(0).tolist()), highest=tuple(items.max(0).tolist()))
    return Coverage(offers=tuple(frame[-1][0].astype(int).tolist())) if spaces.masked else Coverage()


def _item_numbers(spaces: Spaces, frame: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the numbers of each item to choose from in one observation, as `[items, numbers]`."""
    chosen = spaces.observation.chosen_set
    assert chosen
    observation = spaces.observation.nest(frame)
    return np.concatenate(
        [leaf.pick(observation).reshape(spaces.mask_size, -1) for leaf in chosen.items], 1, dtype=float
    )


class ChoiceLimits:
    """Tells the choices that a promoted policy's trial has covered from those that it has not."""

    def __init__(self, spaces: Spaces, coverage: Coverage) -> None:
        self.coverage = coverage
        self._spaces = spaces
        offers = np.array(coverage.offers)
        self._is_covered = offers >= min(ENOUGH_OFFERS, offers.max(initial=0))
        self._is_unlimited = not coverage.lowest and bool(self._is_covered.all())
        if coverage.lowest and (chosen := spaces.observation.chosen_set):
            margins = np.concatenate([np.full(leaf.size, 0.0 if leaf.choices else _MARGIN) for leaf in chosen.fields])
            margins *= np.subtract(coverage.highest, coverage.lowest)
            self._lowest = coverage.lowest - margins
            self._highest = coverage.highest + margins

    def narrowed_mask(self, frame: Sequence[np.ndarray]) -> np.ndarray | None:
        """Returns a decision's action mask without the choices that are not covered, or None if it allows none such."""
        if self._is_unlimited:
            return None
        is_covered = self._is_covered
        if self.coverage.lowest:
            items = _item_numbers(self._spaces, frame)
            is_covered = ((items >= self._lowest) & (items <= self._highest)).all(1)
        return frame[-1] & is_covered if (frame[-1] > is_covered).any() else None
