"""What a sweep has found."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One run of a sweep."""

    number: int
    settings: Mapping[str, Any]
    """Those in which it differs from the config, by their dotted keys."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    score: float | None = None
    """Its last evaluation's mean return, or against opponents, its wins less its losses."""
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
    """With `low`, a 95% interval for the mean over all seeds. It needs two."""


def score_of(evaluation: Mapping[str, Any]) -> float:
    """Returns the score in an evaluation's fields, or in its row of evaluations.jsonl."""
    if evaluation.get("win_rate") is None or evaluation.get("loss_rate") is None:
        return evaluation["mean_return"]
    return evaluation["win_rate"] - evaluation["loss_rate"]


def best_of(trials: Sequence[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.state == "complete"), key=lambda t: t.score or 0.0, default=None)


def summed_up(directory: Path, trials: Sequence[Trial], seeds: Sequence[Trial]) -> SweepResult:
    best, scores = best_of(trials), [seed.score for seed in seeds if seed.score is not None]
    margin = t_quantile(0.975, len(scores) - 1) * stdev(scores) / math.sqrt(len(scores)) if len(scores) > 1 else None
    return SweepResult(
        directory=directory,
        best_trial=best.number if best else None,
        trials=trials,
        seeds=seeds,
        score=fmean(scores) if scores else None,
        low=None if margin is None else fmean(scores) - margin,
        high=None if margin is None else fmean(scores) + margin,
    )


def t_quantile(level: float, freedom: int) -> float:
    """Of Student's distribution. With t = sqrt(freedom) tan(x), the density of x is a power of its cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    masses = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(2 * level - 1, masses / masses[-1], edges[1:]))
