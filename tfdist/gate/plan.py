"""What a trainer and its agents tell each other about the gate."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

FALLBACK, LEARNER = "", "learner"
"""Who decides. Any other name is that of a frozen policy."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Traffic is cut into units: decisions, episodes of a stream, or blocks of time. Consecutive units make a group.

    In each group, one unit at random goes to the learner, one to a challenger, and the rest to the incumbent. So no
    stretch of traffic gets more than its share of trials, and a slow drift in the rewards cancels out.
    """

    incumbent: str
    challengers: tuple[str, ...] = ()
    """They take turns, a group each."""
    has_learner: bool = False
    group_size: int = 0
    """With 0, the incumbent decides everything."""
    block_seconds: float = 0.0
    seed: int = 0
    """So that all agents give a block of time to the same policy."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """How one group went. The arrays hold the challenger's unit, and then the incumbent's."""

    incumbent: str
    challenger: str
    totals: np.ndarray
    """Of the rewards that came."""
    decisions: np.ndarray
    missing: np.ndarray
    """How many rewards did not come."""
    lowest: float
    highest: float
    """Of the single rewards. With none, these are inf and -inf."""
    span: tuple[float, float] | None = None
    """For blocks of time, when the group began and ended. A unit is then judged by its mean, and not by its total."""
