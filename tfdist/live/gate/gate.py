"""The trainer's side of live A/B tests: it promotes a policy that proves better, and withdraws one that turns worse."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tfdist.config.data import DeploymentSettings
from tfdist.core.gate_state import FALLBACK, Coverage, Evidence, GateState, both_readings
from tfdist.live.gate.messages import SILENT_SECONDS, Comparison, TrafficPlan
from tfdist.reporting.progress import amount

Verdict = Literal["promoted", "rejected", "withdrawn", "withdrawn in long runs"]

_LEAST_COMPARISONS = 10
_LEAST_COMPARISONS_OF_A_WARM_START = 200
"""A warm start is tried only once, and the versions that follow it may be worse for a long time."""
_LOG_WEALTH_TO_WITHDRAW = math.log(200)
_RUN_UNITS = (100, 400, 1600, 6400)
"""How many decisions, episodes or time blocks a policy serves in a row, in each successive test after promotion."""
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
_CROSSINGS_TO_SHARE = 0.05
_CROSSINGS_TO_UNSHARE = 0.01
_EPISODES_PER_BLOCK = 4
_SHORTEST_BLOCK_SECONDS = 0.25


@dataclass
class Check:
    """An A/B test of whether a promoted policy still beats the fallback rule, in which each gets half the traffic."""

    most_pairs: int
    run_units: int = 0
    run_seconds: float = 0.0
    """How many seconds each policy serves at a stretch in this test, or 0 for the usual length of a turn."""
    pairs: int = 0
    for_fallback: list[Evidence] = field(default_factory=both_readings)


class Gate:
    """Judges the agents' A/B test results, and decides which policy serves most traffic and which is tested next."""

    def __init__(self, settings: DeploymentSettings, state: GateState, has_warm_start: bool = False) -> None:
        """`has_warm_start` says that the first candidate was trained in an earlier run."""
        self.state = state
        self._has_warm_start = has_warm_start
        self._settings = settings
        self._checks = CheckSchedule()
        self._candidates_missing_rewards = 0
        self._stream_seconds = 0.0  # how long a stream keeps its policy, or 0 if streams stay with one agent
        self._lowest = deque[float](maxlen=_RECENT_GROUPS)
        self._highest = deque[float](maxlen=_RECENT_GROUPS)
        self._spreads = [deque[float](maxlen=_RECENT_GROUPS) for _ in both_readings()]

    @property
    def _block_seconds(self) -> float:
        """The seconds for which a policy serves at a stretch in an A/B test, or 0 if turns are not timed."""
        return self._settings.block_seconds or self.state.run_seconds or self._stream_seconds

    def note_crossings(self, share: float, episode_seconds: float) -> None:
        """Adapts the tests to streams that pass between agents, given the `share` of decisions after which they do."""
        current = self._stream_seconds
        wanted = max(_EPISODES_PER_BLOCK * episode_seconds, _SHORTEST_BLOCK_SECONDS)
        if self._settings.block_seconds or share < (_CROSSINGS_TO_UNSHARE if current else _CROSSINGS_TO_SHARE):
            self._stream_seconds = 0.0
        elif not current / 4 < wanted < 2 * current:  # each change loses the comparisons that are under way
            self._stream_seconds = wanted

    def plan(self, has_learner: bool, seed: int) -> TrafficPlan:
        """Returns how agents divide traffic between the serving policy, the one under test and the fallback."""
        state = self.state
        check = self._checks.current
        challengers = [state.candidate] if state.candidate and not check else []
        challengers += [FALLBACK] if state.incumbent != FALLBACK else []
        seconds = check.run_seconds if check and check.run_seconds else self._block_seconds
        return TrafficPlan(
            incumbent=state.incumbent,
            coverage=state.incumbent_coverage,
            challengers=tuple(challengers),
            has_learner=has_learner and not check,
            group_size=2 if check else math.ceil(2 / self._settings.share - 1e-9),
            block_seconds=seconds,
            settling_seconds=0.0 if seconds in (self._settings.block_seconds, self._stream_seconds) else seconds / 2,
            shares_streams=bool(self._stream_seconds),
            keeps_episodes=not self._settings.block_seconds,
            seed=seed,
        )

    def nominate(self, name: str) -> bool:
        """Starts a live A/B test of the named policy.

        Returns False if a test is under way, or this policy was just tried.
        """
        state = self.state
        if state.candidate or name in (state.last_candidate, state.incumbent):
            return False
        state.candidate = state.last_candidate = name
        state.candidates += 1
        state.for_candidate = both_readings()
        state.candidate_coverage = Coverage()
        self._candidates_missing_rewards = 0
        return True

    @property
    def is_checking(self) -> bool:
        """True while the fallback gets half of the traffic, to check that the promoted policy still beats it."""
        return self._checks.current is not None

    @property
    def progress(self) -> float:
        """The evidence that the policy under test is better, as a fraction of what its promotion needs."""
        # Candidate k may risk 1 / (k (k + 1)) of the error, and those shares add up to 1.
        k = self.state.candidates
        error = 1 - self._settings.confidence
        needed = math.log(max(k * (k + 1), 2) / error)
        return max(min(evidence.log_wealth for evidence in self.state.for_candidate) / needed, 0.0)

    def judge(self, comparison: Comparison) -> Verdict | None:
        """Adds one A/B result, unless it is outdated. Returns any verdict that follows, such as "promoted", or None."""
        if comparison.incumbent != self.state.incumbent:
            return None
        outcomes = self._outcomes(comparison)
        check = self._checks.current
        if check and self._is_part_of(check, comparison) and self._checks.note_pair(list(map(_gain, outcomes))):
            return self._withdraw(check.run_seconds)
        if not outcomes or comparison.block_seconds != self._block_seconds:
            return None
        for spreads, units in zip(self._spreads, outcomes, strict=True):
            spreads.append(float(np.ptp(units)))
        if len(comparison.totals) > 2:
            level = float(outcomes[0][1:].mean())
            is_promoted = self.state.incumbent != FALLBACK
            unit_seconds = self._settings.block_seconds or self.state.run_seconds
            self._checks.note_group(level, len(comparison.totals), comparison.began, unit_seconds, is_promoted)
        if comparison.challenger == self.state.candidate:
            self._candidates_missing_rewards += int(comparison.missing[0])
            self.state.candidate_coverage |= comparison.coverage
            return self._judge_candidate(outcomes)
        return self._judge_incumbent(outcomes) if comparison.challenger == FALLBACK else None

    def _is_part_of(self, check: Check, comparison: Comparison) -> bool:
        return len(comparison.totals) == 2 and comparison.block_seconds == (check.run_seconds or self._block_seconds)

    def _outcomes(self, comparison: Comparison) -> list[np.ndarray]:
        """Returns the mean reward of each turn (a decision, episode or time block) in an A/B comparison.

        It gives two arrays: one counts missing rewards as the worst, and one as the best. It gives [] if no rewards can
        be compared.
        """
        self._lowest.append(comparison.lowest)
        self._highest.append(comparison.highest)
        had_traffic = comparison.counts > 0
        lowest = min(self._lowest)
        highest = max(self._highest)
        if not (had_traffic[0] and had_traffic[1:].any() and math.isfinite(lowest)):
            return []
        totals = [comparison.totals + bound * comparison.missing for bound in (min(lowest, 0.0), highest)]
        return [total[had_traffic] / comparison.counts[had_traffic] for total in totals]

    def _bet(self, pair: list[Evidence], outcomes: list[np.ndarray]) -> None:
        for evidence, units, spreads in zip(pair, outcomes, self._spreads, strict=True):
            evidence.add(_gain(units), scale=max(spreads))

    def _judge_candidate(self, outcomes: list[np.ndarray]) -> Verdict | None:
        state = self.state
        self._bet(state.for_candidate, outcomes)
        # A bet counts one huge loss as no more than its stake. The plain mean counts it in full.
        score = min(evidence.standard_score for evidence in state.for_candidate)
        if self.progress >= 1 and score >= 2:
            assert state.candidate
            state.promotions += 1
            self._replace_incumbent(state.candidate)
            return "promoted"
        if score < -2 or (score < 1 and state.for_candidate[0].count >= self._least_comparisons):
            state.candidate = None
            return "rejected"
        return None

    @property
    def _least_comparisons(self) -> int:
        """The number of comparisons that the policy under test gets to take the lead, unless it is clearly worse."""
        if self._has_warm_start and self.state.candidates == 1:
            return _LEAST_COMPARISONS_OF_A_WARM_START
        return _LEAST_COMPARISONS + self.state.candidates  # what is left to gain becomes smaller

    def describe_rejection(self) -> str:
        """Returns a phrase for the log that says why the policy under test has just been rejected."""
        as_worst, as_best = self.state.for_candidate
        evidence = min(as_worst, as_best, key=lambda reading: reading.standard_score)
        gain = evidence.total / evidence.count
        side = "below the incumbent's" if gain < 0 else "above the incumbent's, which could be chance"
        reason = f"over {evidence.count:,} comparisons, its reward was {amount(abs(gain))} {side}"
        if as_worst.total != as_best.total:
            reason += f", with each missing reward taken as the {'worst' if evidence is as_worst else 'best'}"
        if self._candidates_missing_rewards:
            reason += f"; {self._candidates_missing_rewards:,} of its rewards never came"
        return reason

    def _judge_incumbent(self, outcomes: list[np.ndarray]) -> Verdict | None:
        """Adds one A/B result against the fallback rule, and withdraws the serving policy if it has proved worse.

        It is enough to prove worse with missing rewards counted as the worst, or with them counted as the best.
        """
        for_fallback = self.state.for_fallback
        self._bet(for_fallback, outcomes)
        for evidence in for_fallback:
            evidence.forgive_losses()
        is_worse = max(evidence.log_wealth for evidence in for_fallback) >= _LOG_WEALTH_TO_WITHDRAW
        return self._withdraw() if is_worse else None

    def _withdraw(self, run_seconds: float = 0.0) -> Verdict:
        self.state.withdrawals += 1
        self._replace_incumbent(FALLBACK)
        if not run_seconds:
            return "withdrawn"
        self.state.run_seconds = run_seconds
        for spreads in self._spreads:  # the means of long runs lie closer together than single rewards
            spreads.clear()
        return "withdrawn in long runs"

    def _replace_incumbent(self, name: str) -> None:
        self._checks.note_new_incumbent(replaces_fallback=self.state.incumbent == FALLBACK)
        self.state.incumbent = name
        self.state.incumbent_coverage = Coverage() if name == FALLBACK else self.state.candidate_coverage
        self.state.candidate = None
        self.state.for_fallback = both_readings()


def _gain(units: np.ndarray) -> float:
    """Returns the tested policy's reward minus the serving policy's mean, or 0 if they differ only by rounding."""
    is_rounding = np.ptp(units) <= 1e-9 * np.abs(units).max()
    return 0.0 if is_rounding else float((units[0] - units[1:]).mean())


class BlockMerger:
    """Merges the A/B results that several agents report for the same period, since those count as only one sample."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[float, float, str, str, int], Comparison] = {}
        self._agents: dict[str, tuple[float, float]] = {}  # (last heard, reported until), by agent
        self._released_until = -math.inf

    def add(self, agent: str, comparisons: list[Comparison], reported_until: float, now: float) -> list[Comparison]:
        """Adds one agent's A/B results. Returns, in order, the merged results that every active agent has reported."""
        whole = [comparison for comparison in comparisons if not comparison.block_seconds]
        for new in comparisons:
            if new.block_seconds and new.ended > self._released_until:
                key = (new.ended, new.block_seconds, new.incumbent, new.challenger, len(new.totals))
                self._waiting[key] = _joined(self._waiting[key], new) if key in self._waiting else new
        self._agents[agent] = (now, reported_until)
        if self._waiting or len(self._agents) > 4096:
            self._agents = {name: heard for name, heard in self._agents.items() if now - heard[0] < SILENT_SECONDS}
            until = min(reported for _, reported in self._agents.values())
            for key in sorted(key for key in self._waiting if key[0] <= until):
                whole.append(self._waiting.pop(key))
                self._released_until = max(self._released_until, key[0])
        return whole


def _joined(one: Comparison, other: Comparison) -> Comparison:
    return replace(
        one,
        totals=one.totals + other.totals,
        counts=one.counts + other.counts,
        missing=one.missing + other.missing,
        lowest=min(one.lowest, other.lowest),
        highest=max(one.highest, other.highest),
        coverage=one.coverage | other.coverage,
    )


class CheckSchedule:
    """Schedules and judges the tests that check whether a promoted policy is still better than the fallback rule.

    The usual A/B test gives a policy about one decision in twenty, so it misses costs that the policy pushes onto later
    decisions. These tests let each policy serve for a long period. Agents that share a system switch at the same time.
    """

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
        """Records the serving policy's latest mean reward, and starts any tests against the fallback that are due.

        A drop in reward only makes such a test come sooner, since the fallback might have suffered as much.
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
        """Returns the mean time between recent decisions or episodes, leaving out the longest pauses."""
        times, units = np.transpose(self._groups)
        gaps = np.sort(np.diff(np.sort(times)))
        usual_gap = gaps[: math.ceil(0.95 * len(gaps))].mean() if len(gaps) else 0.0
        return max(float(usual_gap / units.mean()), _SHORTEST_RUN_SECONDS / _RUN_UNITS[0])

    def note_pair(self, gains: Sequence[float]) -> bool:
        """Records how much more reward the fallback rule got than the promoted policy, in one turn of each.

        It returns True if the fallback has now proved better. `gains` holds that difference twice, with missing rewards
        counted as the worst and as the best. It is empty if either policy had no traffic.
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
