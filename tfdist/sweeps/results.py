"""What a sweep has found."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from tfdist.reporting.intervals import lower_bound, upper_bound


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One run of a sweep."""

    number: int
    settings: Mapping[str, Any]
    """Those in which it differs from the config, by their dotted keys."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    score: float | None = None
    """The mean return of its final evaluation."""
    directory: str
    """Inside the sweep's."""
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    directory: Path
    best_trial: int | None
    """Its position in `trials`."""
    trials: Sequence[Trial]
    seeds: Sequence[Trial]
    """The winner's runs on fresh seeds. With no space, these are the trials."""
    score: float | None
    """Their mean. The winner's own score is partly luck, and so is not counted."""
    low: float | None
    high: float | None
    """With `low`, a 95% interval for the mean over all seeds. It needs two, and stays within the returns seen."""


def best_of(trials: Sequence[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.state == "complete"), key=lambda t: t.score or 0.0, default=None)


def summed_up(
    directory: Path,
    trials: Sequence[Trial],
    seeds: Sequence[Trial],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> SweepResult:
    """`bounds` are the lowest and the highest that a score can be."""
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
