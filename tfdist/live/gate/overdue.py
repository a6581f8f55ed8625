"""Finds the policies on trial whose rewards are overdue, long before those rewards are given up as missing.

The gate judges a group only once each of its rewards has come or is given up, which can take many timeouts. Until then,
a candidate that picks a backend which hangs would keep its share of the traffic.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass

_PERIODS_PER_TIMEOUT = 8
_LEAST_OVERDUE = 3
_LEAST_EXCESS = 0.05
"""The least amount by which a policy's fraction of overdue rewards must exceed the incumbent's to count as hanging."""
_STANDARD_ERRORS = 3.0


@dataclass(slots=True)
class RewardTally:
    """The number of decisions that one policy has made, and the number of those whose rewards are still awaited."""

    decisions: int = 0
    awaited: int = 0


class OverdueWatch:
    """Counts each policy's awaited rewards, among the decisions that are from `timeout` to `longest_wait` old."""

    def __init__(self, timeout: float, longest_wait: float) -> None:
        self._timeout = timeout
        self._longest_wait = longest_wait
        self._periods: deque[tuple[float, defaultdict[str, RewardTally]]] = deque()  # (end, tallies by policy)

    def add(self, policy: str, now: float) -> RewardTally:
        """Counts a new decision. The caller lowers `awaited` in the returned tally when the decision is finished."""
        if not self._periods or now >= self._periods[-1][0]:
            self._periods.append((now + self._timeout / _PERIODS_PER_TIMEOUT, defaultdict(RewardTally)))
        tally = self._periods[-1][1][policy]
        tally.decisions += 1
        tally.awaited += 1
        return tally

    def hanging_policies(self, incumbent: str, now: float) -> frozenset[str]:
        """Returns the names of the policies whose rewards are overdue clearly more often than the incumbent's."""
        while self._periods and now - self._periods[0][0] > self._longest_wait:
            self._periods.popleft()
        totals: defaultdict[str, RewardTally] = defaultdict(RewardTally)
        for end, tallies in self._periods:
            if now - end < self._timeout:
                break
            for policy, tally in tallies.items():
                totals[policy].decisions += tally.decisions
                totals[policy].awaited += tally.awaited
        usual = totals.pop(incumbent, None)
        return frozenset(policy for policy, tally in totals.items() if usual and _is_clearly_worse(tally, usual))


def _is_clearly_worse(tally: RewardTally, usual: RewardTally) -> bool:
    """Compares two fractions of overdue rewards, by a two-proportion z-test."""
    excess = tally.awaited / tally.decisions - usual.awaited / usual.decisions
    pooled = (tally.awaited + usual.awaited) / (tally.decisions + usual.decisions)
    error = math.sqrt(pooled * (1 - pooled) * (1 / tally.decisions + 1 / usual.decisions))
    return tally.awaited >= _LEAST_OVERDUE and excess > max(_LEAST_EXCESS, _STANDARD_ERRORS * error)
