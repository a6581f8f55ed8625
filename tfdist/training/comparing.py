"""Plays a run's baseline and its first policy on the episodes of its evaluations, to show what the run has learned."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tfdist.config.schema import Config
from tfdist.reporting.verdict import Comparison, Comparisons
from tfdist.sampling.evaluation import Played, lower_bound
from tfdist.sampling.sampler import EpisodeRequest
from tfdist.training.evaluation_schedule import DueEvaluation
from tfdist.training.scoring import Assessment, Candidate, Playing, Scorer, final_request

_RISK_OF_A_SHORTCUT = 0.001
"""The accepted chance that luck on the few fixed scenarios is taken for a gain, so that no more episodes are played."""


class Comparer:
    """Compares policies with the run's baseline and its start. Like a `Scorer`, it yields requests for episodes."""

    def __init__(self, config: Config, scorer: Scorer, stored: Mapping[str, Any]) -> None:
        """Makes a comparer. `stored` is the `state` from before a resume, or is empty."""
        self._config = config
        self._scorer = scorer
        self._start: Candidate | None = None  # a checkpoint keeps only its returns
        self._start_returns = tuple(stored.get("start", ()))
        self._baseline_returns = tuple(stored.get("baseline", ()))
        self._has_played_baseline = False
        self.final = Comparisons()
        """How the final policy compares with the others. It is empty until that policy has been scored."""

    def state(self) -> dict[str, Any]:
        """Returns the returns of the first policy and of the baseline on the fixed scenarios, for a checkpoint."""
        return {"start": self._start_returns, "baseline": self._baseline_returns}

    def compare(self, due: DueEvaluation, assessment: Assessment) -> Playing[tuple[float, ...]]:
        """Returns the baseline's returns to report with an evaluation. For the final one, it also sets `final`."""
        candidate = assessment.candidate
        if not self._has_played_baseline:
            yield from self._play_baseline_on_scenarios(candidate)
        if due.training.steps == 0:
            self._start = candidate
            is_whole = self._scorer.is_whole(candidate.on_scenarios)  # later episodes may be cut off later
            self._start_returns = candidate.on_scenarios.returns if is_whole else ()
        if not due.is_final:
            return self._baseline_returns
        fresh = assessment.played.returns
        usual = candidate.on_scenarios.returns
        baseline = Comparison(usual, self._baseline_returns) if self._baseline_returns else None
        start = Comparison(usual, self._start_returns) if len(self._start_returns) == len(usual) else None
        if not due.training.env_is_slow:
            if baseline:
                played = yield from self._play_baseline(self._fresh_request(candidate, len(fresh), due))
                baseline = Comparison(fresh, played.returns)
            if self._start and not (start and lower_bound(start.gains, _RISK_OF_A_SHORTCUT) > 0):
                played = yield from self._scorer.counting(self._fresh_request(self._start, len(fresh), due))
                start = Comparison(fresh, played.returns)
        best = None
        best_steps = 0
        if assessment.best:
            best = Comparison(fresh, assessment.best[1].returns)
            best_steps = assessment.best[0].training.steps
        has_crashed = assessment.played.crashed_episodes > 0
        self.final = Comparisons(
            start=start, baseline=baseline, best=best, best_steps=best_steps, has_crashed=has_crashed
        )
        return baseline.theirs if baseline else ()

    def _play_baseline_on_scenarios(self, candidate: Candidate) -> Playing[None]:
        returns: tuple[float, ...] = ()
        if self._config.baseline:
            returns = (yield from self._play_baseline(self._scorer.scenario_request(candidate))).returns
        if not returns or returns != self._baseline_returns:  # the env may have changed since the run began
            self._start_returns = ()
        self._baseline_returns = returns
        self._has_played_baseline = True

    def _fresh_request(self, candidate: Candidate, count: int, due: DueEvaluation) -> EpisodeRequest:
        return final_request(self._config, candidate, count, due.number, due.training.longest_episode)

    def _play_baseline(self, request: EpisodeRequest) -> Playing[Played]:
        return self._scorer.counting(dataclasses.replace(request, is_baseline=True))
