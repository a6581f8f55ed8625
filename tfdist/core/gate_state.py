"""The stored state (gate.json) of the gate, which tests a new policy on live traffic before it replaces the old one."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

FALLBACK = ""
"""The name that stands for a live agent's fallback rule wherever the name of a policy's snapshot is expected."""

ENOUGH_OFFERS = 3
"""The number of decisions of a trial in which a choice must be legal, for the trial to cover that choice."""

_STAKES = 0.9 / 2.0 ** np.arange(7)
"""The fractions of its wealth that the A/B test bets on each comparison. It averages over all of these bets."""


@dataclass
class Evidence:
    """A sequential test, by betting, of whether a new policy beats the one in use (Waudby-Smith and Ramdas, 2024).

    The test bets that a random sample of traffic, given to the new policy, earns more than the rest. If the new policy
    is no better, the bet is fair whatever the rewards do over time. The bettor's wealth then reaches 1 / a with a
    chance of at most a (Ville's inequality), however often the test is looked at.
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
        """The z-score of the tested policy's mean gain in reward, under the hypothesis that the true gain is 0."""
        return self.total / math.sqrt(self.squares) if self.squares else 0.0


def both_readings() -> list[Evidence]:
    """Returns two new tests of a policy's gain: one will count missing rewards as the worst, and one as the best."""
    return [Evidence(), Evidence()]


@dataclass(frozen=True)
class Coverage:
    """The choices that a policy was offered during its trial. An empty one says nothing, and so rules out nothing."""

    offers: tuple[int, ...] = ()
    """For each entry of the action mask, in how many decisions it was legal, up to `ENOUGH_OFFERS`."""
    lowest: tuple[float, ...] = ()
    """With `choose`, the lowest value of each number of the items that could be chosen."""
    highest: tuple[float, ...] = ()

    def __or__(self, other: Coverage) -> Coverage:
        """Returns the choices that were offered in either."""
        if not (self and other):
            return self or other
        return Coverage(
            tuple(min(sum(pair), ENOUGH_OFFERS) for pair in zip(self.offers, other.offers, strict=True)),
            tuple(map(min, self.lowest, other.lowest)),
            tuple(map(max, self.highest, other.highest)),
        )

    def __bool__(self) -> bool:
        return bool(self.offers or self.lowest)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Coverage:
        return cls(**{key: tuple(values) for key, values in data.items()})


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
    """How many seconds at a time later A/B tests give all traffic to one policy, or 0 for no such rule.

    It is set after a promoted policy has done worse when it made many decisions in a row.
    """
    candidate_coverage: Coverage = Coverage()
    incumbent_coverage: Coverage = Coverage()

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> GateState:
        for key in ("for_candidate", "for_fallback"):
            data = {**data, key: [Evidence(**reading) for reading in data[key]]}
        for key in data.keys() & {"candidate_coverage", "incumbent_coverage"}:
            data = {**data, key: Coverage.from_json(data[key])}
        return cls(**data)

    @property
    def counters(self) -> dict[str, int]:
        return {"candidates": self.candidates, "promotions": self.promotions, "withdrawals": self.withdrawals}
