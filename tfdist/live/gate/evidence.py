"""Tests by betting (Waudby-Smith and Ramdas, 2024), which stay valid however often they are looked at.

A gambler bets that the challenger's unit beats the mean of the others. Which unit is the challenger's was drawn at
random, so if it is no better, the bet is fair whatever the rewards do over time. A fair gambler's wealth ever reaches
1 / a with a chance of at most a (Ville's inequality).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

_STAKES = 0.9 / 2.0 ** np.arange(7)
"""Shares of the wealth. The best is not known, so one gambler plays each."""


@dataclass
class Evidence:
    """That a challenger is better."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    log_wealths: list[float] = field(default_factory=lambda: [0.0] * len(_STAKES))

    def add(self, gain: float, scale: float) -> None:
        """`gain` is within `scale` of 0."""
        self.count, self.total, self.squares = self.count + 1, self.total + gain, self.squares + gain * gain
        if scale:
            self.log_wealths = (self.log_wealths + np.log1p(_STAKES * gain / scale)).tolist()

    def forgive_losses(self) -> None:
        """Makes it a detector of change (CUSUM), which a long good past cannot slow down."""
        self.log_wealths = [max(wealth, 0.0) for wealth in self.log_wealths]

    @property
    def log_wealth(self) -> float:
        return float(np.logaddexp.reduce(self.log_wealths)) - math.log(len(_STAKES))

    @property
    def standard_score(self) -> float:
        """The mean gain, in standard errors if the true one is 0."""
        return self.total / math.sqrt(self.squares) if self.squares else 0.0


def both_readings() -> list[Evidence]:
    """Makes one `Evidence` for missing rewards at their worst, and one for them at their best."""
    return [Evidence(), Evidence()]
