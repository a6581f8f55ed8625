"""The trainer's side of the gate: it promotes a candidate that proves better, and withdraws one that turns worse."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from tfdist.config.data import DeploymentSettings
from tfdist.live.gate.checks import Check, CheckSchedule
from tfdist.live.gate.evidence import Evidence, both_readings
from tfdist.live.gate.plan import FALLBACK, Comparison, Plan

Verdict = Literal["promoted", "rejected", "withdrawn", "withdrawn in long runs"]

_RECENT_GROUPS = 100
_LEAST_COMPARISONS = 10
_LOG_WEALTH_TO_WITHDRAW = math.log(200)


@dataclass
class GateState:
    incumbent: str = FALLBACK
    candidate: str | None = None
    last_candidate: str | None = None
    candidates: int = 0
    promotions: int = 0
    withdrawals: int = 0
    for_candidate: list[Evidence] = field(default_factory=both_readings)
    for_fallback: list[Evidence] = field(default_factory=both_readings)
    run_seconds: float = 0.0
    """The length of the runs in which a promoted policy last proved worse. Later candidates are tried in such runs."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> GateState:
        pairs: dict[str, Any] = {
            key: [Evidence(**one) for one in data[key]] for key in ("for_candidate", "for_fallback")
        }
        return cls(**data | pairs)

    @property
    def counters(self) -> dict[str, int]:
        return {"candidates": self.candidates, "promotions": self.promotions, "withdrawals": self.withdrawals}


class Gate:
    def __init__(self, settings: DeploymentSettings, state: GateState) -> None:
        self.state = state
        self._settings = settings
        self._checks = CheckSchedule()
        self._lowest = deque[float](maxlen=_RECENT_GROUPS)
        self._highest = deque[float](maxlen=_RECENT_GROUPS)
        self._spreads = [deque[float](maxlen=_RECENT_GROUPS) for _ in both_readings()]

    @property
    def _block_seconds(self) -> float:
        """The length of a trial's units, or 0 if they are single decisions or episodes."""
        return self._settings.block_seconds or self.state.run_seconds

    def plan(self, has_learner: bool, seed: int) -> Plan:
        """A promoted policy is always compared with the fallback too. During a check, that gets half of the traffic."""
        state, check = self.state, self._checks.current
        challengers = [state.candidate] if state.candidate and not check else []
        challengers += [FALLBACK] if state.incumbent != FALLBACK else []
        seconds = check.run_seconds if check and check.run_seconds else self._block_seconds
        return Plan(
            incumbent=state.incumbent,
            challengers=tuple(challengers),
            has_learner=has_learner and not check,
            group_size=2 if check else math.ceil(2 / self._settings.share - 1e-9),
            block_seconds=seconds,
            settling_seconds=0.0 if seconds == self._settings.block_seconds else seconds / 2,
            keeps_episodes=not self._settings.block_seconds,
            seed=seed,
        )

    def nominate(self, name: str) -> bool:
        """Makes a policy the candidate. Returns False if there is one already, or if that policy has had its trial."""
        state = self.state
        if state.candidate or name in (state.last_candidate, state.incumbent):
            return False
        state.candidate = state.last_candidate = name
        state.candidates += 1
        state.for_candidate = both_readings()
        return True

    @property
    def progress(self) -> float:
        """The candidate's evidence, as a share of what it needs."""
        # Candidate k may risk 1 / (k (k + 1)) of the error, and those shares add up to 1.
        k, error = self.state.candidates, 1 - self._settings.confidence
        needed = math.log(max(k * (k + 1), 2) / error)
        return max(min(evidence.log_wealth for evidence in self.state.for_candidate) / needed, 0.0)

    def judge(self, comparison: Comparison) -> Verdict | None:
        """Takes one group's result. A group from a plan that no longer holds is left out."""
        if comparison.incumbent != self.state.incumbent:
            return None
        outcomes, check = self._outcomes(comparison), self._checks.current
        if check and self._is_part_of(check, comparison) and self._checks.note_pair(list(map(_gain, outcomes))):
            return self._withdraw(check.run_seconds)
        if not outcomes or comparison.block_seconds != self._block_seconds:
            return None
        for spreads, units in zip(self._spreads, outcomes, strict=True):
            spreads.append(float(np.ptp(units)))
        if len(comparison.totals) > 2:
            level, is_promoted = float(outcomes[0][1:].mean()), self.state.incumbent != FALLBACK
            self._checks.note_group(level, len(comparison.totals), comparison.began, self._block_seconds, is_promoted)
        if comparison.challenger == self.state.candidate:
            return self._judge_candidate(outcomes)
        return self._judge_incumbent(outcomes) if comparison.challenger == FALLBACK else None

    def _is_part_of(self, check: Check, comparison: Comparison) -> bool:
        return len(comparison.totals) == 2 and comparison.block_seconds == (check.run_seconds or self._block_seconds)

    def _outcomes(self, comparison: Comparison) -> list[np.ndarray]:
        """Returns the outcome of each unit that had traffic, with the missing rewards at their worst and their best."""
        self._lowest.append(comparison.lowest)
        self._highest.append(comparison.highest)
        had_traffic, lowest, highest = comparison.counts > 0, min(self._lowest), max(self._highest)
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
        # Later candidates get longer, since what is left to gain is smaller.
        if score < -2 or (score < 1 and state.for_candidate[0].count >= _LEAST_COMPARISONS + state.candidates):
            state.candidate = None
            return "rejected"
        return None

    def _judge_incumbent(self, outcomes: list[np.ndarray]) -> Verdict | None:
        """The promoted policy is withdrawn if either reading of the missing rewards makes it worse."""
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
        self.state.candidate = None
        self.state.for_fallback = both_readings()


def _gain(units: np.ndarray) -> float:
    """Returns how far the challenger's unit lies above the mean of the others, or 0 if they differ only by rounding."""
    is_rounding = np.ptp(units) <= 1e-9 * np.abs(units).max()
    return 0.0 if is_rounding else float((units[0] - units[1:]).mean())
