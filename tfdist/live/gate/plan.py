"""What a trainer and its agents tell each other about the gate."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

FALLBACK = ""
LEARNER = "learner"
"""With `FALLBACK`, the two names in a plan that are not those of frozen policies."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Traffic is cut into units: decisions, episodes of a stream, or blocks of time. Consecutive units make a group.

    In each group, one unit at random goes to the learner, one to a challenger, and the rest to the incumbent. So no
    stretch of traffic gets more than its share of trials, and a slow drift in the rewards cancels out.
    """

    incumbent: str
    challengers: tuple[str, ...] = ()
    """The challengers take turns, a group each."""
    has_learner: bool = False
    group_size: int = 0
    """With 0, the incumbent decides everything."""
    block_seconds: float = 0.0
    settling_seconds: float = 0.0
    """The start of each block, which is not counted, because the block before still affects its rewards."""
    keeps_episodes: bool = True
    """Whether an episode stays with the block of time in which it began."""
    seed: int = 0
    """The seed makes all agents give a block of time to the same policy."""

    @property
    def frozen_policies(self) -> list[str]:
        """The names of the snapshots that an agent needs for this plan, the incumbent's first."""
        return [name for name in (self.incumbent, *self.challengers) if name not in (FALLBACK, LEARNER)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """How one group went. The arrays hold the challenger's unit, and then the incumbent's."""

    incumbent: str
    challenger: str
    totals: np.ndarray
    """The sum of the rewards that came."""
    counts: np.ndarray
    """How many episodes or single decisions each unit had. A unit is judged by its total divided by this."""
    missing: np.ndarray
    """How many rewards did not come."""
    lowest: float
    highest: float
    """With `lowest`, the range of the single rewards. With no reward, the two are inf and -inf."""
    began: float
    """When the group began, by the agent's clock."""
    ended: float
    """When its last block ended. It equals `began` unless the units are blocks of time."""
    block_seconds: float
