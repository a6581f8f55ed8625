"""Finds the policies whose rewards hang, long before the gate can judge them.

A reward is *overdue* if it is still missing one `reward_timeout` after its decision. The gate waits until each reward
has come or is given up, which takes many timeouts. A policy that picks a hanging backend must not keep its traffic for
that long.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass

from tfdist.core.gate_state import FALLBACK

_PERIODS_PER_TIMEOUT = 8
_LEAST_EXCESS = 3
_LEAST_EXCESS_SHARE = 0.05
_STANDARD_ERRORS = 3.0
_LOG_LIKELIHOOD_RATIO = 10.0


@dataclass(slots=True)
class RewardTally:
    """The number of one policy's decisions, how many of them still wait for a reward, and the sums of the others'."""

    decisions: int = 0
    awaited: int = 0
    total: float = 0.0
    squares: float = 0.0

    def settle(self, reward: float) -> None:
        self.awaited -= 1
        self.total += reward
        self.squares += reward * reward

    def __add__(self, other: RewardTally) -> RewardTally:
        return RewardTally(
            self.decisions + other.decisions,
            self.awaited + other.awaited,
            self.total + other.total,
            self.squares + other.squares,
        )


class OverdueWatch:
    """Counts each policy's overdue rewards. Decisions older than `longest_wait` seconds are forgotten."""

    def __init__(self, timeout: float, longest_wait: float) -> None:
        self._timeout = timeout
        self._longest_wait = longest_wait
        self._periods: deque[tuple[float, defaultdict[str, RewardTally]]] = deque()  # (end, tallies by policy)

    def add(self, policy: str, now: float) -> RewardTally:
        """Counts a new decision of `policy`. Returns the tally to `settle` once the decision has stopped waiting."""
        if not self._periods or now >= self._periods[-1][0]:
            self._periods.append((now + self._timeout / _PERIODS_PER_TIMEOUT, defaultdict(RewardTally)))
        tally = self._periods[-1][1][policy]
        tally.decisions += 1
        tally.awaited += 1
        return tally

    def _due_periods(self, now: float) -> list[defaultdict[str, RewardTally]]:
        """Returns the tallies of each period whose rewards should all have come, with the oldest first."""
        while self._periods and now - self._periods[0][0] > self._longest_wait:
            self._periods.popleft()
        return [tallies for _, tallies in itertools.takewhile(lambda one: now - one[0] >= self._timeout, self._periods)]

    def hanging_trials(self, incumbent: str, now: float) -> frozenset[str]:
        """Returns the policies on trial whose rewards are overdue clearly more often than the incumbent's."""
        excesses: defaultdict[str, _Excess] = defaultdict(_Excess)
        usual = None
        for tallies in self._due_periods(now):
            usual = tallies.get(incumbent, usual)  # of the same age, since older rewards have had longer to come
            for policy, tally in tallies.items():
                if usual and policy not in (incumbent, FALLBACK):
                    excesses[policy].add(tally, usual)
        return frozenset(policy for policy, excess in excesses.items() if excess.is_clear)

    def promoted_policy_hangs(self, promoted: str, now: float, missing_reward: float) -> bool:
        """Checks whether, since some moment, a policy has had more overdue rewards than the fallback and earned less.

        The first alone is no fault: a policy that sets higher prices may have been promoted with fewer sales.
        """
        own = usual = nothing = RewardTally()
        for tallies in reversed(self._due_periods(now)):
            own += tallies.get(promoted, nothing)
            usual += tallies.get(FALLBACK, nothing)
            if _has_more_overdue(own, usual) and _earns_less(own, usual, missing_reward):
                return True
        return False


@dataclass
class _Excess:
    """How many more overdue rewards a policy on trial has than the incumbent would have had, with the variance."""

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


def _has_more_overdue(own: RewardTally, usual: RewardTally) -> bool:
    """Checks for clearly more overdue rewards than usual, by a G-test. The fallback has too few for standard errors."""
    if not (own.awaited and usual.decisions):
        return False
    if own.awaited / own.decisions - usual.awaited / usual.decisions < _LEAST_EXCESS_SHARE:
        return False
    return _log_likelihood(own) + _log_likelihood(usual) - _log_likelihood(own + usual) >= _LOG_LIKELIHOOD_RATIO


def _log_likelihood(tally: RewardTally) -> float:
    counts = (tally.awaited, tally.decisions - tally.awaited)
    return sum(count * math.log(count / tally.decisions) for count in counts if count)


def _earns_less(own: RewardTally, usual: RewardTally, missing_reward: float) -> bool:
    """Checks for a clearly lower mean reward than usual, if each overdue reward is taken as `missing_reward`."""

    def mean(tally: RewardTally) -> float:
        return (tally.total + tally.awaited * missing_reward) / tally.decisions

    both = own + usual
    variance = max((both.squares + both.awaited * missing_reward**2) / both.decisions - mean(both) ** 2, 0.0)
    return mean(usual) - mean(own) > _STANDARD_ERRORS * math.sqrt(variance / own.decisions + variance / usual.decisions)
