"""Builds a sweep's result from its trials and its runs on fresh seeds, and shows its progress to the user."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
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
from tfdist.sampling.evaluation import lower_bound, standard_error, upper_bound

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 60.0
_MOST_ROWS = 20
_RANKS = ("complete", "pruned", "running", "failed")

ShareOf = Callable[[int], float]
"""A function from the steps that a run has taken to the share of its whole trial that is done, from 0 to 1."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One combination of settings that a sweep tries, or one run on a fresh seed, with its state and its score."""

    number: int
    settings: Mapping[str, Any]
    """The settings in which the trial differs from the sweep's config, by their dotted keys."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    score: float | None = None
    """The mean return of the trial's final evaluation, averaged over its seeds, or None if it has none."""
    seed_scores: tuple[float, ...] = ()
    """The score of each seed that the trial has been trained on, if `sweep.seeds_per_trial` is above 1."""
    directory: str
    """The name of the trial's run directory inside the sweep's directory. With several seeds, it is the first's."""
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


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Returns trials from the best to the worst. Complete ones come first, since others' scores are not final."""
    return sorted(trials, key=lambda trial: (_RANKS.index(trial.state), -(trial.score or 0.0)))


def run_on_seed(trial: Trial, seed: int) -> Trial:
    """Returns a new, untrained run that repeats a trial's settings with another seed."""
    return Trial(
        number=trial.number, settings={**trial.settings, "seed": seed}, directory=f"{trial.directory}-seed-{seed}"
    )


def runs_of_trial(trial: Trial, first_seed: int, count: int) -> list[Trial]:
    """Returns a trial's runs, one for each of `count` seeds. The first has the trial's own directory."""
    return [trial, *(run_on_seed(trial, first_seed + number) for number in range(1, count))]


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


def describe_value(value: Any) -> str:
    """Returns a setting's value as it would be typed. A long fraction, as a search draws, is cut to four digits."""
    return f"{value:.4g}" if isinstance(value, float) and len(str(value)) > 10 else json.dumps(plain(value))


def describe_settings(trial: Trial) -> str:
    """Returns a trial's settings as they would be typed, but with no secret."""
    return " ".join(f"{key}={describe_value(value)}" for key, value in withhold(trial.settings).items())


def score_table(trials: Sequence[Trial]) -> str:
    """Returns a text table of each trial's score against its settings, with the best trial first and no secret."""
    keys = list(dict.fromkeys(key for trial in trials for key in trial.settings))
    has_seeds = any(trial.seed_scores for trial in trials)
    rows = [["directory", "state", "score", *["standard error"] * has_seeds, *keys]]
    for trial in ranked(trials):
        score = "" if trial.score is None else amount(trial.score)
        spread = standard_error(trial.seed_scores) if score else None
        error = "" if spread is None else amount(spread)
        settings = withhold(trial.settings)
        values = [describe_value(settings[key]) if key in settings else "" for key in keys]
        rows.append([trial.directory, trial.state, score, *[error] * has_seeds, *values])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_seeds(score: float, low: float | None, high: float | None, seeds: Sequence[Trial], fresh: bool) -> str:
    """Returns a sentence that gives the mean score of a sweep's runs on several seeds, with its interval."""
    scored = sum(seed.score is not None for seed in seeds)
    said = f"On {scored} {'fresh ' * fresh}seed{'s' * (scored > 1)}, the mean score is {amount(score)}"
    if low is not None and high is not None:
        said += f", with a 95% interval from {amount(low)} to {amount(high)}"
    if failed := sum(seed.state == "failed" for seed in seeds):
        said += f". That leaves out {failed} that failed"
    return f"{said}."


class SweepProgress(Callback):
    """Shows a line for each trial of a sweep that ends, and in a terminal a progress bar."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._started = time.monotonic()
        self.total = 0
        """The number of trials and of runs on fresh seeds that the whole sweep has."""
        self.done = 0
        """The number of trials and of runs on fresh seeds that have ended."""
        self.run = ""
        """The name of the directory of the run that is being trained, or "" between trials."""
        self._share_of: ShareOf = float
        self._score = ""
        self._shown_at = self._started

    def begin(self, run: Trial, share_of: ShareOf) -> None:
        """Starts showing the progress of one run of the current trial."""
        self.run = run.directory
        self._share_of = share_of
        self._score = ""
        self._shown_at = time.monotonic()
        if self._log.terminal.can_draw:
            self._show(share_of(0))

    def on_evaluation(self, evaluation: Evaluation) -> None:
        self._score = f" | evaluation {amount(evaluation.mean_return)}"

    def on_update(self, update: Update) -> None:
        if time.monotonic() - self._shown_at >= (_REDRAW_SECONDS if self._log.terminal.can_draw else _LINE_SECONDS):
            self._show(self._share_of(update.steps))

    def _show(self, share: float) -> None:
        self._shown_at = time.monotonic()
        line = f"{self._position()} {self.run}: {share:.0%}{self._score}"
        if self._log.terminal.can_draw:
            self._log.terminal.redraw(Group(Text(printable(line)), ProgressBar(self.total, self.done + share)))
        else:
            self._log.info(line)

    def _position(self) -> str:
        return f"[{clock_time(time.monotonic() - self._started)}] {self.done + 1}/{self.total}"

    def end(self, trial: Trial) -> None:
        """Shows the result of the current trial, and counts that trial as done."""
        self._shown_at = time.monotonic()
        name = f"{self._position()} {trial.directory}"
        if trial.score is None:
            cause = (trial.error or "").strip().splitlines() or [""]
            ends = cause[0] if len(cause) == 1 else f"{cause[0]} ... {cause[-1]}"
            self._log.warning(f"{name} has failed, with {describe_settings(trial)}: {ends:.500}")
        else:
            seeds = f" (the mean of {', '.join(map(amount, trial.seed_scores))})" * (len(trial.seed_scores) > 1)
            pruned = ", pruned" * (trial.state == "pruned")
            self._log.info(f"{name}: {amount(trial.score)}{seeds}{pruned} | {describe_settings(trial)}")
        self.run = ""
        self.done += 1

    def finish(self, result: SweepResult) -> None:
        self._log.terminal.stop_drawing()
        assert result.best_trial is not None
        assert result.score is not None
        is_search = result.seeds is not result.trials
        if is_search:
            self._log.info(score_table(ranked(result.trials)[:_MOST_ROWS]))
            if len(result.trials) > _MOST_ROWS:
                self._log.info(f"`tfdist status` on the sweep's directory lists all {len(result.trials):,} trials.")
            best = result.trials[result.best_trial]
            self._log.info(f"The best was {best.directory}: {describe_settings(best)}")
        self._log.info(describe_seeds(result.score, result.low, result.high, result.seeds, is_search))
        self._log.info(f"The settings are in {one_line(result.directory / 'best.yaml')}.")
