"""Plots the learning curves and the throughput of stored runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfdist.config.values import suggestion
from tfdist.core.errors import ConfigError, import_extra
from tfdist.store.files import explaining
from tfdist.tools.curves import SeedGroup, find_groups

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Panel = Mapping[str, str]
"""Maps the metrics that one panel of a plot may show to their titles. Each run shows the first one that it has."""

_TRAINING = {"rating": "Rating", "mean_return": "Training return (last 100 episodes)", "policy_loss": "Policy loss"}
_EVALUATION = {"evaluation/win_rate": "Win rate", "evaluation/mean_return": "Evaluation return"}
_PANELS = (_TRAINING, _EVALUATION, {"steps_per_second": "Steps per second"})
_LIVE_PANELS = ({"info/reward": "Mean reward of a decision"}, _EVALUATION, {"steps_per_second": "Decisions per second"})
_COLUMNS = 3
_LONGEST_LEGEND = 12


def plot(runs: Sequence[Path], output: Path, metrics: Sequence[str] = ()) -> None:
    """Writes an image with one panel for each of `metrics`, or by default for returns and throughput."""
    figures = import_extra("matplotlib.figure", "plot", "A plot")
    groups = find_groups(runs)
    known = {name for group in groups for name in group.metrics}
    for metric in metrics:
        if metric not in known:
            raise ConfigError(f"--metric: no run has {metric!r}; {suggestion(metric, sorted(known))}")
    is_live = all(run.is_live for group in groups for run in group.runs)
    usual = _LIVE_PANELS if is_live else _PANELS
    panels: Sequence[Panel] = [{name: name} for name in metrics] or [p for p in usual if known & p.keys()] or usual[:1]
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = figures.Figure(figsize=(max(4.3 * columns, 7), 4 * rows), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="Decisions" if is_live else "Steps")
        _draw_panel(axes, panel, groups)
        lines = axes.get_lines()
        if number == 1 and 0 < len(lines) <= _LONGEST_LEGEND:
            for label in axes.legend(lines, [line.get_label() for line in lines]).get_texts():
                label.set_parse_math(False)  # a name with dollar signs is still a name
    try:
        with explaining(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(output, dpi=110)
    except ValueError as error:
        raise ConfigError(f"--output: {error}") from None


def _draw_panel(axes: Axes, panel: Panel, groups: Sequence[SeedGroup]) -> None:
    titles = []
    for group in groups:
        if metric := next((name for name in panel if name in group.metrics), None):
            titles.append(panel[metric])
            for name, label in _line_labels(group, metric).items():
                _draw_curve(axes, *group.curve(name), label)
    axes.set_title(", or ".join(dict.fromkeys(titles)), parse_math=False)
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


def _draw_curve(axes: Axes, steps: np.ndarray, values: np.ndarray, label: str) -> None:
    """Draws the mean of several seeds' values, in a band from the lowest value to the highest."""
    (line,) = axes.plot(steps, np.nanmean(values, 0), marker="." * (len(steps) < 50), label=label)
    if len(values) > 1:
        axes.fill_between(steps, np.nanmin(values, 0), np.nanmax(values, 0), color=line.get_color(), alpha=0.2, lw=0)
