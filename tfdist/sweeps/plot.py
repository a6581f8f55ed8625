"""Plots sweeps: learning curves that are named by their settings, and the trials' scores against each setting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfdist.core.errors import one_line
from tfdist.reporting.log import printable
from tfdist.sampling.evaluation import standard_error
from tfdist.sweeps.directory import UNREADABLE, StoredSweep
from tfdist.sweeps.results import Trial, describe_settings, describe_value, ranked, runs_of_trial
from tfdist.tools.plot import DrawPanel, RunCurves, SeedGroup, find_groups, plot_groups

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_TRIALS = 8
_RATIO_FOR_A_LOG_SCALE = 30
_LONGEST_TICK = 24


def plot(paths: Sequence[Path], output: Path, metrics: Sequence[str] = ()) -> None:
    """Writes an image of the learning curves of runs and sweeps. A search also gets a panel for each setting."""
    searches = {path: sweep for path in paths if (sweep := _search_in(path))}
    groups = find_groups([path for path in paths if path not in searches])
    panels: list[DrawPanel] = []
    for path, sweep in searches.items():
        prefix = f"{one_line(path)}: " * (len(paths) > 1)
        groups += _groups_of(path, sweep, prefix, _MOST_NAMED_TRIALS // len(searches) or 1)
        for key, given in sweep.settings["space"].items():
            panels.append(partial(_draw_scores, sweep.trials, key, given, f"{prefix}Score of each trial"))
    plot_groups(groups, output, metrics, () if metrics else panels)


def _search_in(path: Path) -> StoredSweep | None:
    """Returns the sweep in a directory if it has a space and has trials, or None if its runs are drawn like others."""
    try:
        sweep = StoredSweep.read(path / "sweep.json")
    except UNREADABLE:
        return None
    return sweep if sweep.settings["space"] and sweep.trials else None


def _groups_of(path: Path, sweep: StoredSweep, prefix: str, most_named: int) -> list[SeedGroup]:
    """Returns a line for each trial of a search, of which the best have names, and one for the fresh seeds."""

    def curves_of(runs: Sequence[Trial]) -> list[RunCurves]:
        return [RunCurves(path / run.directory) for run in runs if (path / run.directory / "metrics.jsonl").exists()]

    groups: list[SeedGroup] = []
    for trial in ranked(sweep.trials):
        if runs := curves_of(runs_of_trial(trial, sweep.config["seed"], sweep.settings["seeds_per_trial"])):
            name = f"{prefix}{trial.directory}: {describe_settings(trial)}"
            groups.append(SeedGroup(runs, name, is_faint=len(groups) >= most_named))
    if runs := curves_of(sweep.seeds):
        groups.append(SeedGroup(runs, f"{prefix}The best settings, on fresh seeds"))
    return groups


def _draw_scores(trials: Sequence[Trial], key: str, given: Any, title: str, axes: Axes) -> None:
    """Draws each trial's score against its value of the setting `key`, whose searched list or range is `given`."""
    drawn = [trial for trial in ranked(trials) if key in trial.settings and trial.state != "running"]
    positions = _lay_out_axis(axes, [trial.settings[key] for trial in drawn], given)
    for rank, (trial, x) in enumerate(zip(drawn, positions, strict=True)):
        if trial.score is None:
            axes.plot(x, 0.03, "x", color="C3", label="failed", transform=axes.get_xaxis_transform())
        elif trial.state == "pruned":
            axes.plot(x, trial.score, "o", color="gray", fillstyle="none", label="pruned")
        else:
            color = "C0" if rank else "C1"
            axes.plot(x, trial.score, "o", color=color, label="complete" if rank else "best")
            if len(trial.seed_scores) > 1:
                axes.errorbar(x, trial.score, standard_error(trial.seed_scores), color=color, capsize=3)
                axes.plot([x] * len(trial.seed_scores), trial.seed_scores, ".", color=color, alpha=0.3)
    if kinds := {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}:
        axes.legend(kinds.values(), kinds.keys(), fontsize="small")
    axes.set_title(printable(title), parse_math=False)
    axes.set_xlabel(printable(key), parse_math=False)
    axes.grid(alpha=0.3)


def _lay_out_axis(axes: Axes, values: Sequence[Any], given: Any) -> Sequence[float]:
    """Gives the x axis a scale and ticks that suit a setting's list or range, and returns each value's position."""
    if isinstance(given, Mapping):
        axes.set_xscale("log" if given["log"] else "linear")
        return values
    if all(type(value) in (int, float) for value in (*given, *values)):
        axes.set_xscale("log" if 0 < _RATIO_FOR_A_LOG_SCALE * min(given) <= max(given) else "linear")
        axes.set_xticks(given, map(describe_value, given))
        axes.minorticks_off()
        return values
    names = list(dict.fromkeys(map(describe_value, (*given, *values))))
    ticks = [printable(name if len(name) <= _LONGEST_TICK else f"...{name[3 - _LONGEST_TICK :]}") for name in names]
    axes.set_xticks(range(len(names)), ticks, parse_math=False, rotation=20, ha="right")
    axes.set_xlim(-0.5, len(names) - 0.5)
    return [names.index(describe_value(value)) for value in values]
