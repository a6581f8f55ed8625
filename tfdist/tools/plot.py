"""Learning curves and throughput, from run directories."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tfdist.errors import ConfigError
from tfdist.run.files import explaining, read_rows

_PANELS = (
    ("Training return (last 100 episodes)", "metrics", "mean_return"),
    ("Evaluation return", "evaluations", "mean_return"),
    ("Steps per second", "metrics", "steps_per_second"),
)


def plot(runs: Sequence[Path], output: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("plots need matplotlib; install it with `pip install matplotlib`") from None
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    lines = []
    for run in runs:
        if not (run / "metrics.jsonl").exists():
            raise ConfigError(f"{run} has no metrics.jsonl; give the `directory` of a run")
        logs = {name: read_rows(run / f"{name}.jsonl") for name in ("metrics", "evaluations")}
        for axes, (_, log, key) in zip(panels, _PANELS, strict=True):
            if log == "metrics" and all(row.get(key) is None for row in logs[log]):
                key = "info/reward"  # live agents have rewards, but may have no episodes
            rows = [row for row in logs[log] if row.get(key) is not None and "steps" in row]
            (line,) = axes.plot(
                [row["steps"] for row in rows], [row[key] for row in rows], marker="." * (len(rows) < 50)
            )
        lines.append(line)
    for axes, (title, _, _) in zip(panels, _PANELS, strict=True):
        axes.set(title=title, xlabel="Steps")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.3)
    panels[-1].set_ylim(bottom=0)
    for label in panels[0].legend(lines, [str(run) for run in runs]).get_texts():
        label.set_parse_math(False)  # a name with dollar signs is still a name
    try:
        with explaining(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(output, dpi=110)
    except ValueError as error:
        raise ConfigError(f"--output: {error}") from None
