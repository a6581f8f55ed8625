"""Learning curves and throughput, from run directories."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfdist.errors import ConfigError
from tfdist.run.files import explaining, read_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = Sequence[Mapping[str, Any]]

_PANELS = (
    ("metrics", {"rating": "Rating", "mean_return": "Training return (last 100 episodes)", "info/reward": "Reward"}),
    ("evaluations", {"win_rate": "Win rate", "mean_return": "Evaluation return"}),
    ("metrics", {"steps_per_second": "Steps per second"}),
)
"""Each one's log, and the titles of the numbers that it may show. It shows the first that a run has."""


def plot(runs: Sequence[Path], output: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("plots need matplotlib; install it with `pip install matplotlib`") from None
    for run in runs:
        if not (run / "metrics.jsonl").exists():
            raise ConfigError(f"{run} has no metrics.jsonl; give the `directory` of a run")
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for axes, (log, titles) in zip(panels, _PANELS, strict=True):
        shown = [_draw(axes, str(run), read_rows(run / f"{log}.jsonl"), list(titles)) for run in runs]
        axes.set(title=", or ".join(titles[key] for key in dict.fromkeys(shown)), xlabel="Steps")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    panels[-1].set_ylim(bottom=0)
    lines = panels[0].get_lines()
    for label in panels[0].legend(lines, [line.get_label() for line in lines]).get_texts():
        label.set_parse_math(False)  # a name with dollar signs is still a name
    try:
        with explaining(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(output, dpi=110)
    except ValueError as error:
        raise ConfigError(f"--output: {error}") from None


def _draw(axes: Axes, run: str, rows: Rows, keys: Sequence[str]) -> str:
    """Returns the key that it chose. In place of the mean return of several policies, it draws each one's."""
    known = {key for row in rows for key, value in row.items() if value is not None}
    chosen = next((key for key in keys if key in known), "mean_return" if "mean_return" in keys else keys[0])
    policies = sorted(key for key in known if key.startswith("returns/") and chosen == "mean_return")
    curves = {key: f"{run}: {key.partition('/')[2]}" for key in policies} if len(policies) > 1 else {chosen: run}
    for key, label in curves.items():
        points = [row for row in rows if row.get(key) is not None and "steps" in row]
        marker = "." * (len(points) < 50)
        axes.plot([row["steps"] for row in points], [row[key] for row in points], marker=marker, label=label)
    return chosen
