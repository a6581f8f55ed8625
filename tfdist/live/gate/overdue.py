"""Finds the policies on trial whose rewards are overdue, long before those rewards are given up as missing.

The gate judges a group only once each of its rewards has come or is given up, which can take many timeouts. Until then,
a candidate that picks a backend which hangs would keep its share of the traffic.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass

_PERIODS_PER_TIMEOUT = 8
# A policy counts as hanging once its excess of overdue rewards reaches all three of these.
_LEAST_EXCESS = 3
_LEAST_EXCESS_SHARE = 0.05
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
        excesses: defaultdict[str, _Excess] = defaultdict(_Excess)
        usual = None
        for end, tallies in self._periods:
            if now - end < self._timeout:
                break
            usual = tallies.get(incumbent, usual)  # of the same age, since older rewards have had longer to come
            for policy, tally in tallies.items():
                if usual and policy != incumbent:
                    excesses[policy].add(tally, usual)
        return frozenset(policy for policy, excess in excesses.items() if excess.is_clear)


@dataclass
class _Excess:
    """The number of a policy's overdue rewards beyond what the incumbent would have had, with its variance."""

    decisions: int = 0
    rewards: float = 0.0
    variance: float = 0.0

    def add(self, tally: RewardTally, usual: RewardTally) -> None:
        pooled = (tally.awaited + usual.awaited) / (tally.decisions + usual.decisions)
        self.decisions += tally.decisions
        self.rewards += tally.awaited - tally.decisions * usual.awaited / usual.decisions
        self.variance += pooled * (1 - pooled) * tally.decisions * (1 + tally.decisions / usual.decisions)

    @property
    def is_clear(self) -> bool:
        least = max(_LEAST_EXCESS, _LEAST_EXCESS_SHARE * self.decisions, _STANDARD_ERRORS * math.sqrt(self.variance))
        return self.rewards >= least
