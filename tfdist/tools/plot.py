"""Plots the learning curves and the throughput of stored runs. Runs that differ only in their seed share a line."""

from __future__ import annotations

import json
import math
import os
import re
import textwrap
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.config.resuming import MACHINE_KEYS
from tfdist.config.sources import learns_from_agents
from tfdist.config.values import suggestion
from tfdist.core.errors import ConfigError, import_extra, one_line
from tfdist.reporting.log import printable
from tfdist.store.checkpoints import latest_about
from tfdist.store.directory import runs_of_sweep
from tfdist.store.files import explaining, iterate_rows
from tfdist.store.settings import read_config_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Panel = Mapping[str, str]
"""The metrics that one panel of a plot may show, each with its title. Each run shows the first metric that it has."""

DrawPanel = Callable[["Axes"], None]

_SCORE = "evaluation/mean_return"
_STANDARD_ERROR = "evaluation/standard_error"
_BASELINE = "evaluation/baseline_return"
_TRAINING = {"rating": "Rating", "mean_return": "Training return (last 100 episodes)", "policy_loss": "Policy loss"}
_EVALUATION = {"evaluation/win_rate": "Win rate", _SCORE: "Evaluation return"}
_PANELS = (_TRAINING, _EVALUATION, {"steps_per_second": "Steps per second"})
_LIVE_PANELS = ({"info/reward": "Mean reward of a decision"}, _EVALUATION, {"steps_per_second": "Decisions per second"})
_COLUMNS = 3
_LONGEST_LEGEND = 12
_LETTERS_PER_INCH = 11
_FAINT = "lightgray"
_BASELINE_COLOR = "gray"
_MOST_POINTS_OF_A_GROUP = 500
_MOST_POINTS_OF_A_RUN = 4096
"""The most points that a run's curve keeps. A longer curve is averaged down to this many or fewer."""


def plot_groups(
    groups: Sequence[SeedGroup], output: Path, metrics: Sequence[str] = (), more_panels: Sequence[DrawPanel] = ()
) -> None:
    """Writes an image with a panel for each of `metrics`, or else returns and throughput, and then `more_panels`."""
    figures = import_extra("matplotlib.figure", "plot", "A plot")
    known = {name for group in groups for name in group.metrics}
    for metric in metrics:
        if metric not in known:
            raise ConfigError(f"--metric: no run has {metric!r}; {suggestion(metric, sorted(known))}")
    is_live = bool(groups) and all(run.is_live for group in groups for run in group.runs)
    usual = _LIVE_PANELS if is_live else _PANELS
    panels: Sequence[Panel] = [{name: name} for name in metrics] or [p for p in usual if known & p.keys()] or usual[:1]
    columns = min(len(panels) + len(more_panels), _COLUMNS)
    rows = math.ceil((len(panels) + len(more_panels)) / _COLUMNS)
    figure = figures.Figure(figsize=(max(4.3 * columns, 7), 4 * rows), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="Decisions" if is_live else "Steps")
        _draw_panel(axes, panel, groups)
    for number, draw in enumerate(more_panels, len(panels) + 1):
        draw(figure.add_subplot(rows, columns, number))
    _add_legend(figure)
    try:
        with explaining(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(output, dpi=110)
    except ValueError as error:
        raise ConfigError(f"--output: {error}") from None


def _add_legend(figure: Figure) -> None:
    """Names the lines of a figure's first panel, in a legend that makes the figure taller and covers no curve."""
    lines = [line for line in figure.axes[0].get_lines() if line.get_color() not in (_FAINT, _BASELINE_COLOR)]
    if 0 < len(lines) <= _LONGEST_LEGEND:
        width = int(_LETTERS_PER_INCH * figure.get_figwidth())
        labels = [textwrap.fill(str(line.get_label()), width, max_lines=3) for line in lines]
        figure.set_figheight(figure.get_figheight() + 0.22 * sum(label.count("\n") + 1 for label in labels))
        for text in figure.legend(lines, labels, loc="outside upper left", frameon=False).get_texts():
            text.set_parse_math(False)  # a name with dollar signs is still a name


def _draw_panel(axes: Axes, panel: Panel, groups: Sequence[SeedGroup]) -> None:
    titles = []
    for group in groups:
        if metric := next((name for name in panel if name in group.metrics), None):
            titles.append(panel[metric])
            for name, label in _line_labels(group, metric).items():
                steps, values = group.curve(name)
                if group.is_faint:
                    axes.plot(steps, np.nanmean(values, 0), color=_FAINT, linewidth=1, zorder=1)
                else:
                    _draw_curve(axes, steps, values, label, _standard_errors(group, name))
    if titles and set(titles) == {panel.get(_SCORE)}:
        _draw_baselines(axes, groups)
    axes.set_title(printable(", or ".join(dict.fromkeys(titles))), parse_math=False)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5)
    axes.grid(alpha=0.3)
    if "steps_per_second" in panel:
        axes.set_ylim(bottom=0)


def _line_labels(group: SeedGroup, metric: str) -> dict[str, str]:
    """Returns the label of each line to draw, by metric. With several policies, each one's return gets a line."""
    stem = metric.replace("mean_return", "returns/")
    policies = sorted(name for name in group.metrics if name.startswith(stem) and stem != metric)
    if len(policies) < 2:
        return {metric: group.label}
    return {name: f"{group.label}: {name.removeprefix(stem)}" for name in policies}


def _standard_errors(group: SeedGroup, metric: str) -> np.ndarray | None:
    """Returns the standard error at each point of a single run's evaluation score, or None for any other curve."""
    if metric != _SCORE or len(group.runs) > 1 or _STANDARD_ERROR not in group.metrics:
        return None
    return np.interp(group.curve(metric)[0], *group.runs[0].curves[_STANDARD_ERROR].points())


def _draw_curve(axes: Axes, steps: np.ndarray, values: np.ndarray, label: str, errors: np.ndarray | None) -> None:
    """Draws the mean of `[seeds, points]` values, in a band of two standard `errors`, or else of the seeds' range."""
    mean = np.nanmean(values, 0)
    (line,) = axes.plot(steps, mean, marker="." * (len(steps) < 50), label=printable(label))
    if errors is not None:
        axes.fill_between(steps, mean - 2 * errors, mean + 2 * errors, color=line.get_color(), alpha=0.2, lw=0)
    elif len(values) > 1:
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=line.get_color(), alpha=0.2, lw=0)


def _draw_baselines(axes: Axes, groups: Sequence[SeedGroup]) -> None:
    """Draws a dashed line at each distinct score that the runs' baselines got on their fixed scenarios."""
    curves = [group.curve(_BASELINE)[1] for group in groups if _BASELINE in group.metrics and not group.is_faint]
    levels = {np.nanmedian(values) for values in curves}
    for level in levels:
        axes.axhline(level, color=_BASELINE_COLOR, linestyle="--")
    if levels:
        axes.annotate("baseline", (0.99, max(levels)), xycoords=("axes fraction", "data"), ha="right", va="bottom")


class RunCurves:
    """The curves of one stored run's metrics, read from its metrics.jsonl and evaluations.jsonl."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = read_config_file(path, latest_about(path / "checkpoints").get("settings")).values

    @property
    def is_live(self) -> bool:
        return learns_from_agents(self.settings)

    @cached_property
    def curves(self) -> dict[str, _Curve]:
        curves: dict[str, _Curve] = defaultdict(_Curve)
        for prefix, log in (("", "metrics.jsonl"), ("evaluation/", "evaluations.jsonl")):
            for row in iterate_rows(self.path / log):
                if not isinstance(steps := row.get("steps"), int | float):
                    continue
                info = row["info"] if isinstance(row.get("info"), dict) else {}
                for key, value in {**info, **row}.items():
                    if isinstance(value, int | float):
                        curves[prefix + key].add(steps, value)
        return dict(curves)


class _Curve:
    """Collects one metric's points in bounded memory. For a long log, each point is the mean of several rows."""

    def __init__(self) -> None:
        self._steps = array("d")
        self._values = array("d")
        self._rows_per_point = 1
        self._rows_in_last_point = 1

    def add(self, steps: float, value: float) -> None:
        if self._rows_in_last_point == self._rows_per_point and len(self._steps) == _MOST_POINTS_OF_A_RUN:
            for numbers in (self._steps, self._values):
                numbers[:] = array("d", np.array(numbers).reshape(-1, 2).mean(axis=1))
            self._rows_per_point *= 2
            self._rows_in_last_point = self._rows_per_point
        if self._rows_in_last_point == self._rows_per_point:
            self._steps.append(steps)
            self._values.append(value)
            self._rows_in_last_point = 1
        else:
            self._rows_in_last_point += 1
            self._steps[-1] += (steps - self._steps[-1]) / self._rows_in_last_point
            self._values[-1] += (value - self._values[-1]) / self._rows_in_last_point

    def points(self) -> np.ndarray:
        """Returns the points as a `[2, points]` array, sorted by step. If two share a step, the later one is kept."""
        return np.array(sorted(dict(zip(self._steps, self._values, strict=True)).items())).T


@dataclass
class SeedGroup:
    """Runs that differ only in their seed, which a plot draws as one line in a band."""

    runs: list[RunCurves]
    name: str = ""
    """The line's name in the legend. Unless it is set, the runs' paths name the line."""
    is_faint: bool = False
    """True if the line is drawn in grey, with no band and no name."""

    @property
    def label(self) -> str:
        if self.name:
            return self.name + f" ({len(self.runs)} seeds)" * (len(self.runs) > 1)
        if len(self.runs) == 1:
            return str(self.runs[0].path)
        stem = os.path.commonprefix([str(run.path) for run in self.runs])  # noqa: RUF071
        return f"{stem}* ({len(self.runs)} seeds)"

    @property
    def metrics(self) -> set[str]:
        return {name for run in self.runs for name in run.curves}

    def curve(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a common array of steps, and each run's values of a metric at those steps, as `[runs, points]`.

        A run's value is NaN before its first step and after its last.
        """
        curves = [run.curves[metric].points() for run in self.runs if metric in run.curves]
        steps = np.unique(np.concatenate([own_steps for own_steps, _ in curves]))
        if len(curves) > 1 and len(steps) > _MOST_POINTS_OF_A_GROUP:
            steps = steps[np.linspace(0, len(steps) - 1, _MOST_POINTS_OF_A_GROUP).astype(int)]
        return steps, np.array([np.interp(steps, own[0], own[1], np.nan, np.nan) for own in curves])


def find_groups(paths: Sequence[Path]) -> list[SeedGroup]:
    """Reads the runs in the given run or sweep directories, and groups those that differ only in their seed."""
    groups: dict[str, list[SeedGroup]] = {}
    for run in (RunCurves(found) for path in paths for found in _runs_in(path)):
        is_searched = re.fullmatch(r"trial-\d+", run.path.name)  # a winner's score is biased, so it is not grouped
        alike = groups.setdefault(("" if is_searched else _without_seed(run.settings)) or str(run.path), [])
        seed = run.settings.get("seed")
        # Two runs with the same seed compare something else, such as the code or the machine, so they stay apart.
        if free := [group for group in alike if all(other.settings.get("seed") != seed for other in group.runs)]:
            free[0].runs.append(run)
        else:
            alike.append(SeedGroup([run]))
    return [group for alike in groups.values() for group in alike]


def _runs_in(path: Path) -> list[Path]:
    is_sweep = (path / "sweep.json").exists() or bool(runs_of_sweep(path))
    runs = [log.parent for log in sorted(path.glob("*/metrics.jsonl" if is_sweep else "metrics.jsonl"))]
    if not runs:
        raise ConfigError(f"{one_line(path)} has no metrics.jsonl; give the `directory` of a run or of a sweep")
    return runs


def _without_seed(settings: Mapping[str, Any]) -> str:
    kept = {key: value for key, value in settings.items() if key not in (*MACHINE_KEYS, "seed")}
    return json.dumps(kept, default=str) if kept else ""
