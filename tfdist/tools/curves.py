"""The runs that a plot shows, with those that differ only in their seed as one group."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.config.inheriting import MACHINE_KEYS
from tfdist.errors import ConfigError
from tfdist.run.files import read_rows
from tfdist.run.settings import read_config_file

EVALUATION = "evaluation/"
"""What the name of a number in evaluations.jsonl begins with."""
_MOST_POINTS = 500


class Run:
    def __init__(self, path: Path) -> None:
        self.path, self.settings = path, read_config_file(path) or {}

    @property
    def is_live(self) -> bool:
        return bool(self.settings.get("action_space")) and self.settings["algorithm"].get("name") not in ("bc", "iql")

    @cached_property
    def curves(self) -> dict[str, np.ndarray]:
        """Each metric's steps and values, `[2, points]`."""
        found: dict[str, dict[float, float]] = {}
        for prefix, log in (("", "metrics.jsonl"), (EVALUATION, "evaluations.jsonl")):
            for row in read_rows(self.path / log):
                info = row.get("info") or {}
                for key, value in {**info, **row}.items() if "steps" in row else ():
                    if isinstance(value, int | float):
                        found.setdefault(prefix + key, {})[row["steps"]] = value
        return {name: np.array(sorted(points.items())).T for name, points in found.items()}


@dataclass
class Group:
    runs: list[Run]

    @property
    def label(self) -> str:
        if len(self.runs) == 1:
            return str(self.runs[0].path)
        stem = os.path.commonprefix([str(run.path) for run in self.runs])  # noqa: RUF071
        return f"{stem}* ({len(self.runs)} seeds)"

    @property
    def metrics(self) -> set[str]:
        return {name for run in self.runs for name in run.curves}

    def curve(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Common steps, and each run's values at those, `[runs, points]`. Outside its own steps, a run has NaN."""
        curves = [run.curves[metric] for run in self.runs if metric in run.curves]
        steps = np.unique(np.concatenate([own_steps for own_steps, _ in curves]))
        if len(curves) > 1 and len(steps) > _MOST_POINTS:
            steps = steps[np.linspace(0, len(steps) - 1, _MOST_POINTS).astype(int)]
        return steps, np.array([np.interp(steps, own[0], own[1], np.nan, np.nan) for own in curves])


def find_groups(paths: Sequence[Path]) -> list[Group]:
    """A sweep's directory stands for all of its runs."""
    groups: dict[str, list[Group]] = {}
    for run in (Run(found) for path in paths for found in _runs_in(path)):
        is_searched = re.fullmatch(r"trial-\d+", run.path.name)  # the winner's own seed is not a fresh one
        alike = groups.setdefault(("" if is_searched else _without_seed(run.settings)) or str(run.path), [])
        seed = run.settings.get("seed")
        # The same seed twice is a comparison of something else, such as the code or the machine.
        group = next(
            (group for group in alike if all(other.settings.get("seed") != seed for other in group.runs)), None
        )
        if group:
            group.runs.append(run)
        else:
            alike.append(Group([run]))
    return [group for alike in groups.values() for group in alike]


def _runs_in(path: Path) -> list[Path]:
    is_sweep = (path / "sweep.json").exists()
    runs = [log.parent for log in sorted(path.glob("*/metrics.jsonl" if is_sweep else "metrics.jsonl"))]
    if not runs:
        raise ConfigError(f"{path} has no metrics.jsonl; give the `directory` of a run or of a sweep")
    return runs


def _without_seed(settings: Mapping[str, Any]) -> str:
    kept = {key: value for key, value in settings.items() if key not in (*MACHINE_KEYS, "seed")}
    return json.dumps(kept, default=str) if kept else ""
