"""The trainer's side of the gate: it promotes a candidate that proves better, and withdraws one that turns worse."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from tfdist.config.data import DeploymentSettings
from tfdist.gate.evidence import Evidence
from tfdist.gate.plan import FALLBACK, Comparison, Plan

Verdict = Literal["promoted", "rejected", "withdrawn"]

_RECENT_GROUPS = 100
_LEAST_COMPARISONS = 10
_LOG_WEALTH_TO_WITHDRAW = math.log(200)
_ALARM_DEVIATIONS, _GROUPS_FOR_AN_ALARM, _URGENT_GROUPS = 4.0, 5, 40


def _pair() -> list[Evidence]:
    """A missing reward might be as bad as the worst one, or as good as the best. There is one for each."""
    return [Evidence(), Evidence()]


@dataclass
class GateState:
    incumbent: str = FALLBACK
    candidate: str | None = None
    last_candidate: str | None = None
    candidates: int = 0
    promotions: int = 0
    withdrawals: int = 0
    for_candidate: list[Evidence] = field(default_factory=_pair)
    for_fallback: list[Evidence] = field(default_factory=_pair)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> GateState:
        pairs: dict[str, Any] = {
            key: [Evidence(**one) for one in data[key]] for key in ("for_candidate", "for_fallback")
        }
        return cls(**data | pairs)


class Gate:
    def __init__(self, settings: DeploymentSettings, state: GateState) -> None:
        self._settings, self.state = settings, state
        self._lowest, self._highest = deque[float](maxlen=_RECENT_GROUPS), deque[float](maxlen=_RECENT_GROUPS)
        self._spreads = [deque[float](maxlen=_RECENT_GROUPS) for _ in range(2)]
        self._usual = deque[float](maxlen=_RECENT_GROUPS)  # what the incumbent got in each group
        self._urgent_groups, self._since_alarm = 0, _pair()

    def plan(self, has_learner: bool, seed: int) -> Plan:
        """A promoted policy is always compared with the fallback too. After an alarm, that gets half of the traffic."""
        state, seconds = self.state, self._settings.block_seconds or 0.0
        if self._urgent_groups:
            return Plan(
                incumbent=state.incumbent, challengers=(FALLBACK,), group_size=2, block_seconds=seconds, seed=seed
            )
        challengers = [state.candidate] if state.candidate else []
        challengers += [FALLBACK] if state.incumbent != FALLBACK else []
        return Plan(
            incumbent=state.incumbent,
            challengers=tuple(challengers),
            has_learner=has_learner,
            group_size=math.ceil(2 / self._settings.share - 1e-9),
            block_seconds=seconds,
            seed=seed,
        )

    def nominate(self, name: str) -> bool:
        """False if there is a candidate, or if that policy has had its trial."""
        state = self.state
        if state.candidate or name in (state.last_candidate, state.incumbent):
            return False
        state.candidate = state.last_candidate = name
        state.candidates, state.for_candidate = state.candidates + 1, _pair()
        return True

    @property
    def progress(self) -> float:
        """The candidate's evidence, as a share of what it needs."""
        # Candidate k may risk 1 / (k (k + 1)) of the error, and those shares add up to 1.
        k, error = self.state.candidates, 1 - self._settings.confidence
        needed = math.log(max(k * (k + 1), 2) / error)
        return max(min(evidence.log_wealth for evidence in self.state.for_candidate) / needed, 0.0)

    def judge(self, comparison: Comparison) -> Verdict | None:
        state = self.state
        outcomes = self._outcomes(comparison) if comparison.incumbent == state.incumbent else []
        if not outcomes:
            return None
        if state.incumbent != FALLBACK and len(comparison.totals) > 2:
            self._watch_for_a_drop(float(outcomes[0][1:].mean()))
        if comparison.challenger == state.candidate:
            self._bet(state.for_candidate, outcomes)
            return self._judge_candidate()
        if comparison.challenger == FALLBACK:
            self._bet(state.for_fallback, outcomes)
            if self._urgent_groups:
                self._bet(self._since_alarm, outcomes)
            return self._judge_incumbent()
        return None

    def _outcomes(self, comparison: Comparison) -> list[np.ndarray]:
        """Of each unit that had traffic, with the missing rewards at their worst and at their best."""
        self._lowest.append(comparison.lowest)
        self._highest.append(comparison.highest)
        had_traffic, bounds = comparison.decisions > 0, (min(self._lowest), max(self._highest))
        if not (had_traffic[0] and had_traffic[1:].any() and math.isfinite(bounds[0])):
            return []
        counts = comparison.decisions[had_traffic] if comparison.span else 1
        outcomes = [(comparison.totals + bound * comparison.missing)[had_traffic] / counts for bound in bounds]
        for spreads, units in zip(self._spreads, outcomes, strict=True):
            spreads.append(float(np.ptp(units)))
        return outcomes

    def _bet(self, pair: list[Evidence], outcomes: list[np.ndarray]) -> None:
        for evidence, units, spreads in zip(pair, outcomes, self._spreads, strict=True):
            gain, scale = float((units[0] - units[1:]).mean()), max(spreads)
            is_rounding = scale <= 1e-9 * np.abs(units).max()
            evidence.add(0.0 if is_rounding else gain, scale)

    def _judge_candidate(self) -> Verdict | None:
        state = self.state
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

    def _judge_incumbent(self) -> Verdict | None:
        """It is withdrawn if either reading of the missing rewards makes it worse. After an alarm, less will do."""
        state, score = self.state, max(one.standard_score for one in self._since_alarm) if self._urgent_groups else 0
        self._urgent_groups = 0 if score <= -2 else max(self._urgent_groups - 1, 0)
        for evidence in state.for_fallback:
            evidence.forgive_losses()
        if max(evidence.log_wealth for evidence in state.for_fallback) < _LOG_WEALTH_TO_WITHDRAW and score < 2:
            return None
        state.withdrawals += 1
        self._replace_incumbent(FALLBACK)
        return "withdrawn"

    def _watch_for_a_drop(self, outcome: float) -> None:
        """A drop proves nothing, as the fallback might suffer as much. It only makes the comparison quicker."""
        usual, may_alarm = self._usual, len(self._usual) >= _GROUPS_FOR_AN_ALARM and not self._urgent_groups
        if may_alarm and outcome < np.mean(usual) - _ALARM_DEVIATIONS * np.std(usual, ddof=1):
            self._urgent_groups, self._since_alarm = _URGENT_GROUPS, _pair()
        usual.append(outcome)

    def _replace_incumbent(self, name: str) -> None:
        self.state.incumbent, self.state.candidate, self.state.for_fallback = name, None, _pair()
        self._urgent_groups = 0
        self._usual.clear()
