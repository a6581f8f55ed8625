"""Reads the learning curves of stored runs, and groups the runs that differ only in their seed."""

from __future__ import annotations

import json
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tfdist.config.resuming import MACHINE_KEYS
from tfdist.core.errors import ConfigError, one_line
from tfdist.store.checkpoints import latest_about
from tfdist.store.directory import runs_of_sweep
from tfdist.store.files import iterate_rows
from tfdist.store.settings import read_config_file

_EVALUATION_PREFIX = "evaluation/"
_MOST_POINTS_OF_A_GROUP = 500
_MOST_POINTS_OF_A_RUN = 4096
"""A run's curve is averaged down to at most this many points, which is several times a panel's width in pixels."""


class RunCurves:
    """The curves of one stored run's metrics, read from its metrics.jsonl and evaluations.jsonl."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = read_config_file(path, latest_about(path / "checkpoints").get("settings")).values

    @property
    def is_live(self) -> bool:
        return bool(self.settings.get("action_space")) and self.settings["algorithm"].get("name") not in ("bc", "iql")

    @cached_property
    def _curves(self) -> dict[str, _Curve]:
        curves: dict[str, _Curve] = defaultdict(_Curve)
        for prefix, log in (("", "metrics.jsonl"), (_EVALUATION_PREFIX, "evaluations.jsonl")):
            for row in iterate_rows(self.path / log):
                if not isinstance(steps := row.get("steps"), int | float):
                    continue
                info = row["info"] if isinstance(row.get("info"), dict) else {}
                for key, value in {**info, **row}.items():
                    if isinstance(value, int | float):
                        curves[prefix + key].add(steps, value)
        return dict(curves)

    @property
    def metrics(self) -> Collection[str]:
        return self._curves.keys()

    def curve(self, metric: str) -> np.ndarray:
        """Returns one metric's curve as a `[2, points]` array of steps and values."""
        return self._curves[metric].points()


class _Curve:
    """Collects one metric's points in bounded memory. For a long log, each point is the mean of several rows."""

    def __init__(self) -> None:
        self._steps = array("d")
        self._values = array("d")
        self._rows_per_point = 1
        self._rows_in_last_point = 1

    def add(self, steps: float, value: float) -> None:
        if self._rows_in_last_point == self._rows_per_point and len(self._steps) == _MOST_POINTS_OF_A_RUN:
            self._steps = _means_of_pairs(self._steps)
            self._values = _means_of_pairs(self._values)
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


def _means_of_pairs(numbers: array[float]) -> array[float]:
    return array("d", np.reshape(numbers, (-1, 2)).mean(axis=1))


@dataclass
class SeedGroup:
    """Runs that differ only in their seed, which a plot draws as one line in a band."""

    runs: list[RunCurves]

    @property
    def label(self) -> str:
        if len(self.runs) == 1:
            return str(self.runs[0].path)
        stem = os.path.commonprefix([str(run.path) for run in self.runs])  # noqa: RUF071
        return f"{stem}* ({len(self.runs)} seeds)"

    @property
    def metrics(self) -> set[str]:
        return {name for run in self.runs for name in run.metrics}

    def curve(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a common array of steps, and each run's values of a metric at those steps, as `[runs, points]`.

        A run's value is NaN before its first step and after its last.
        """
        curves = [run.curve(metric) for run in self.runs if metric in run.metrics]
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
        group = next(
            (group for group in alike if all(other.settings.get("seed") != seed for other in group.runs)), None
        )
        if group:
            group.runs.append(run)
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
