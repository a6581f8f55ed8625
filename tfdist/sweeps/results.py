"""Builds a sweep's result from its trials and its runs on fresh seeds, and shows its progress to the user."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from rich.console import Group
from rich.progress_bar import ProgressBar
from rich.text import Text

from tfdist.config.secrets import withhold
from tfdist.config.writing import plain
from tfdist.core.errors import one_line
from tfdist.core.events import Callback, Evaluation, Update
from tfdist.reporting.log import RunLog, printable
from tfdist.reporting.progress import amount, clock_time
from tfdist.sampling.evaluation import lower_bound, upper_bound

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 60.0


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
    directory: Path, trials: Sequence[Trial], seeds: Sequence[Trial], bounds: Sequence[float] = (-math.inf, math.inf)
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


def describe_settings(trial: Trial) -> str:
    """Returns a trial's settings as they would be typed, but with no secret."""
    settings = withhold(trial.settings)
    shown = {key: f"{x:.4g}" if isinstance(x, float) else json.dumps(plain(x)) for key, x in settings.items()}
    return " ".join(f"{key}={value}" for key, value in shown.items())


class SweepProgress(Callback):
    """Shows a line for each run of a sweep that ends, and in a terminal a progress bar."""

    def __init__(self, log: RunLog, runs: int) -> None:
        self._log = log
        self._runs = runs
        self._started = time.monotonic()
        self._done = 0
        self._name = ""
        self._steps = 1
        self._score = ""
        self._shown_at = self._started

    def begin(self, trial: Trial, done: int, steps: int) -> None:
        """Starts showing the progress of a trial, after `done` earlier runs."""
        self._done = done
        self._name = trial.directory
        self._steps = steps
        self._score = ""
        self._show(0)

    def on_evaluation(self, evaluation: Evaluation) -> None:
        self._score = f" | evaluation {amount(evaluation.mean_return)}"

    def on_update(self, update: Update) -> None:
        if time.monotonic() - self._shown_at >= (_REDRAW_SECONDS if self._log.terminal.can_draw else _LINE_SECONDS):
            self._show(min(update.steps / self._steps, 1))

    def _show(self, share: float) -> None:
        self._shown_at = time.monotonic()
        line = f"{self._position()} {self._name}: {share:.0%}{self._score}"
        if self._log.terminal.can_draw:
            self._log.terminal.redraw(Group(Text(printable(line)), ProgressBar(self._runs, self._done + share)))
        elif share:
            self._log.info(line)

    def _position(self) -> str:
        return f"[{clock_time(time.monotonic() - self._started)}] {self._done + 1}/{self._runs}"

    def end(self, trial: Trial) -> None:
        self._shown_at = time.monotonic()
        if trial.score is None:
            cause = (trial.error or "").strip().splitlines() or [""]
            ends = cause[0] if len(cause) == 1 else f"{cause[0]} ... {cause[-1]}"
            self._log.warning(f"{trial.directory} has failed, with {describe_settings(trial)}: {ends:.500}")
        else:
            pruned = ", pruned" * (trial.state == "pruned")
            self._log.info(
                f"{self._position()} {trial.directory}: {amount(trial.score)}{pruned} | {describe_settings(trial)}"
            )

    def finish(self, result: SweepResult) -> None:
        self._log.terminal.stop_drawing()
        assert result.best_trial is not None
        assert result.score is not None
        if result.seeds is not result.trials:
            best = result.trials[result.best_trial]
            self._log.info(f"The best was {best.directory}: {describe_settings(best)}")
        scored = sum(seed.score is not None for seed in result.seeds)
        said = f"On {scored} {'fresh ' * (result.seeds is not result.trials)}seed{'s' * (scored > 1)}"
        said += f", the mean score is {amount(result.score)}"
        if result.low is not None and result.high is not None:
            said += f", with a 95% interval from {amount(result.low)} to {amount(result.high)}"
        if scored < len(result.seeds):
            said += f". That leaves out {len(result.seeds) - scored} that failed"
        self._log.info(f"{said}.\nThe settings are in {one_line(result.directory / 'best.yaml')}.")
