"""The stored state (gate.json) of the gate, which tests a new policy on live traffic before it replaces the old one."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

FALLBACK = ""
"""The name that stands for a live agent's fallback rule wherever the name of a policy's snapshot is expected."""

_STAKES = 0.9 / 2.0 ** np.arange(7)
"""The fractions of wealth that the statistical test by betting stakes. The best is not known, so it tries several."""


@dataclass
class Evidence:
    """The evidence that a new policy (the challenger) beats the one in use, by betting (Waudby-Smith and Ramdas, 2024).

    A gambler bets that the challenger's unit of traffic beats the mean of the others. That unit was drawn at random, so
    if the challenger is no better, the bet is fair whatever the rewards do over time. A fair gambler's wealth ever
    reaches 1 / a with a chance of at most a (Ville's inequality), however often the test is looked at.
    """

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    log_wealths: list[float] = field(default_factory=lambda: [0.0] * len(_STAKES))

    def add(self, gain: float, scale: float) -> None:
        """Records one comparison, in which the tested policy earned `gain` more reward. `scale` bounds `abs(gain)`."""
        self.count += 1
        self.total += gain
        self.squares += gain * gain
        if scale:
            self.log_wealths = (self.log_wealths + np.log1p(_STAKES * gain / scale)).tolist()

    def forgive_losses(self) -> None:
        """Discards a statistical test's negative evidence, so that it finds a later change quickly (as in CUSUM)."""
        self.log_wealths = [max(wealth, 0.0) for wealth in self.log_wealths]

    @property
    def log_wealth(self) -> float:
        return float(np.logaddexp.reduce(self.log_wealths)) - math.log(len(_STAKES))

    @property
    def standard_score(self) -> float:
        """The z-score of the tested policy's gain in reward: its mean, divided by its standard error at a true 0."""
        return self.total / math.sqrt(self.squares) if self.squares else 0.0


def both_readings() -> list[Evidence]:
    """Returns two new `Evidence`s: one that takes each missing reward as the worst, and one as the best."""
    return [Evidence(), Evidence()]


@dataclass
class GateState:
    """The state of a live test of policies: the one in use, the one on trial, counters, and the evidence so far."""

    incumbent: str = FALLBACK
    candidate: str | None = None
    last_candidate: str | None = None
    candidates: int = 0
    promotions: int = 0
    withdrawals: int = 0
    for_candidate: list[Evidence] = field(default_factory=both_readings)
    for_fallback: list[Evidence] = field(default_factory=both_readings)
    run_seconds: float = 0.0
    """The seconds per block of traffic in later policy trials, set if a promoted policy did worse in long blocks."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> GateState:
        for key in ("for_candidate", "for_fallback"):
            data = {**data, key: [Evidence(**reading) for reading in data[key]]}
        return cls(**data)

    @property
    def counters(self) -> dict[str, int]:
        return {"candidates": self.candidates, "promotions": self.promotions, "withdrawals": self.withdrawals}
