"""Schedules the checks in which a promoted policy and the fallback each get half of the traffic.

A trial gives a candidate one unit among twenty, so it cannot see a cost that the candidate leaves to later decisions. A
check in long runs can. Its runs are blocks of time, so that agents which share a system switch policies together.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tfdist.core.gate_state import Evidence, both_readings

_RUN_UNITS = (100, 400, 1600, 6400)
"""The lengths of the long runs, in units of traffic. After each check that a policy passes, the next length is used."""
_SHORTEST_RUN_SECONDS = 0.05
_UNITS_BEFORE_FIRST_CHECK = 2000
_UNITS_PER_CHECKED_UNIT = 20
_SHORT_PAIRS = 40
_LONG_PAIRS = 10
_STANDARD_ERRORS = 2.0
_RECENT_GROUPS = 100
_LEAST_GROUPS = 5
_SHARP_DROP_DEVIATIONS = 4.0
_LASTING_DROP_ERRORS = 3.0


@dataclass
class Check:
    """A comparison in pairs of units, where the fallback gets one at random and the promoted policy the other."""

    most_pairs: int
    run_units: int = 0
    run_seconds: float = 0.0
    """The duration of one long run of `run_units` units. Both are 0 in a check that uses a trial's short units."""
    pairs: int = 0
    for_fallback: list[Evidence] = field(default_factory=both_readings)


class CheckSchedule:
    """Decides when a promoted policy is checked against the fallback, and judges the check that is under way."""

    def __init__(self) -> None:
        self._checks: deque[Check] = deque()
        self._levels: deque[float] = deque(maxlen=_RECENT_GROUPS)  # the incumbent's mean outcome in each group
        self._groups: deque[tuple[float, int]] = deque(maxlen=_RECENT_GROUPS)  # when each began, and its units
        self._fallback_level: tuple[float, float] | None = None
        self._groups_since_check = 0
        self._long_checks = 0
        self._units_until_check = _UNITS_BEFORE_FIRST_CHECK

    @property
    def current(self) -> Check | None:
        return self._checks[0] if self._checks else None

    def note_new_incumbent(self, replaces_fallback: bool) -> None:
        if replaces_fallback:
            self._fallback_level = _mean_and_error(self._levels) if len(self._levels) >= _LEAST_GROUPS else None
            self._units_until_check = _UNITS_BEFORE_FIRST_CHECK
        self._units_until_check = min(self._units_until_check, _UNITS_BEFORE_FIRST_CHECK)
        self._groups_since_check = 0
        self._long_checks = 0
        self._checks.clear()
        self._levels.clear()

    def note_group(self, level: float, units: int, began: float, block_seconds: float, is_promoted: bool) -> None:
        """Records the incumbent's mean outcome in one group of a trial, and starts any checks that are then due.

        A drop in the outcome only brings a check forward, since the fallback might have suffered as much.
        """
        is_sharp_drop = self._is_sharp_drop(level)
        self._levels.append(level)
        self._groups.append((began, units))
        if not is_promoted or self._checks:
            return
        self._groups_since_check += 1
        self._units_until_check -= units
        needs_long_runs = self._units_until_check <= 0 or self._is_below_fallback()
        if is_sharp_drop or needs_long_runs:  # first, so that a policy which is simply worse is not blamed on the runs
            self._checks.append(Check(_SHORT_PAIRS))
        if needs_long_runs:
            run_units = _RUN_UNITS[min(self._long_checks, len(_RUN_UNITS) - 1)]
            run_seconds = run_units * (block_seconds or self._seconds_per_unit())
            self._checks.append(Check(_LONG_PAIRS, run_units, run_seconds))

    def _is_sharp_drop(self, level: float) -> bool:
        if len(self._levels) < _LEAST_GROUPS:
            return False
        return bool(level < np.mean(self._levels) - _SHARP_DROP_DEVIATIONS * np.std(self._levels, ddof=1))

    def _is_below_fallback(self) -> bool:
        """Checks whether the promoted policy gets clearly less than the fallback got before the promotion."""
        if not self._fallback_level or self._groups_since_check < _LEAST_GROUPS:
            return False
        before, error_before = self._fallback_level
        now, error_now = _mean_and_error(list(self._levels)[-self._groups_since_check :])
        return now < before - _LASTING_DROP_ERRORS * math.hypot(error_before, error_now)

    def _seconds_per_unit(self) -> float:
        """Returns the mean duration of a unit in the recent traffic, leaving out the longest pauses."""
        times, units = np.transpose(self._groups)
        gaps = np.sort(np.diff(np.sort(times)))
        usual_gap = gaps[: math.ceil(0.95 * len(gaps))].mean() if len(gaps) else 0.0
        return max(float(usual_gap / units.mean()), _SHORTEST_RUN_SECONDS / _RUN_UNITS[0])

    def note_pair(self, gains: Sequence[float]) -> bool:
        """Records the fallback's gain in one pair of the current check. Returns True if it has proved better.

        `gains` has a value for each reading of the missing rewards, or is empty if one of the two units had no traffic.
        """
        check = self._checks[0]
        check.pairs += 1
        for evidence, gain in zip(check.for_fallback, gains, strict=False):
            evidence.add(gain, scale=0.0)
        score = max(evidence.standard_score for evidence in check.for_fallback)
        if score <= -_STANDARD_ERRORS or check.pairs >= check.most_pairs:
            self._finish()
        return score >= _STANDARD_ERRORS

    def _finish(self) -> None:
        check = self._checks.popleft()
        if not check.run_units:
            return
        self._long_checks += 1
        self._groups_since_check = 0
        self._units_until_check = _UNITS_PER_CHECKED_UNIT * 2 * check.pairs * check.run_units
        if self._long_checks >= len(_RUN_UNITS):
            self._fallback_level = None  # the longest runs found no harm, so it is the traffic that has changed


def _mean_and_error(levels: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(levels)), float(np.std(levels, ddof=1)) / math.sqrt(len(levels))
