"""The results of a sweep: its trials, the best of them, and the mean score over seeds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from tfdist.sampling.evaluation import lower_bound, upper_bound


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A single training run of a sweep, with its settings, its state and its score."""

    number: int
    settings: Mapping[str, Any]
    """The settings in which the trial differs from the sweep's config, by their dotted keys."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    score: float | None = None
    """The mean return of the trial's final evaluation, or None if it has none."""
    directory: str
    """The name of the trial's run directory, which lies inside the sweep's directory."""
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """The result of `tfdist.sweep`: every trial, the best trial, and the score of its settings on fresh seeds."""

    directory: Path
    best_trial: int | None
    """The index in `trials` of the complete trial with the highest score."""
    trials: Sequence[Trial]
    seeds: Sequence[Trial]
    """The runs of the best settings on fresh seeds. With no search space, these are the trials."""
    score: float | None
    """The mean score of the runs in `seeds`. The best trial's own score is partly luck, and so is not counted."""
    low: float | None
    """The lower end of a 95% confidence interval for `score`, or None with fewer than two seeds."""
    high: float | None
    """The upper end of a 95% confidence interval for `score`. Both ends stay within the returns that were seen."""


def best_of(trials: Sequence[Trial]) -> Trial | None:
    """Returns the complete trial with the highest score, or None if no trial is complete."""
    return max((trial for trial in trials if trial.state == "complete"), key=lambda t: t.score or 0.0, default=None)


def summed_up(
    directory: Path,
    trials: Sequence[Trial],
    seeds: Sequence[Trial],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> SweepResult:
    """Returns the result of a sweep's trials and seeds, with its confidence interval kept within `bounds`."""
    best = best_of(trials)
    scores = [seed.score for seed in seeds if seed.score is not None]
    has_interval = len(scores) > 1
    return SweepResult(
        directory=directory,
        best_trial=best.number if best else None,
        trials=trials,
        seeds=seeds,
        score=fmean(scores) if scores else None,
        low=max(lower_bound(scores, 0.025), bounds[0]) if has_interval else None,
        high=min(upper_bound(scores, 0.025), bounds[1]) if has_interval else None,
    )
