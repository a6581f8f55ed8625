"""Writes a run's results into its directory, and winds them back to a checkpoint on resuming."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any

from tfdist.config.schema import Config
from tfdist.config.writing import plain, to_yaml
from tfdist.envs.factories import EnvFactory
from tfdist.errors import TfdistError
from tfdist.run import checkpoints
from tfdist.run.board import Board
from tfdist.run.checkpoints import BEST, Checkpoint, Damaged
from tfdist.run.directory import RunDirectory
from tfdist.run.events import Evaluation, Result
from tfdist.run.files import JsonLines, replacing, write_json


def _numbers(event: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(event).items() if isinstance(value, int | float | str | None)}


class Store:
    def __init__(self, directory: RunDirectory, config: Config, resumed: Checkpoint | None, revision: int) -> None:
        self._directory, self._settings = directory, config.checkpoints
        path, about = directory.path, resumed.about if resumed else {}
        directory.claim()
        with replacing(path / "config.yaml") as file:
            file.write(to_yaml(plain(config)).encode())
        sizes = about.get("log_bytes", {})
        self._logs = {
            name: JsonLines(path / f"{name}.jsonl", sizes.get(name, 0)) for name in ("metrics", "evaluations")
        }
        self._saved_steps = about["counters"]["steps"] if resumed else 0
        self._saved_at = time.monotonic()
        self._board = Board(path / "tensorboard", directory.starts, self._saved_steps + bool(resumed))
        # So that `tfdist evaluate` needs nothing but a checkpoint.
        self.about = {
            "run_id": directory.run_id,
            "network_revision": revision,
            "env": EnvFactory.for_evaluation(config).to_text(),
            "env_wrappers": EnvFactory("", wrappers=EnvFactory.for_evaluation(config).wrappers).to_text(),
            "env_timeout_seconds": config.timeouts.env,
            "max_episode_steps": config.evaluation.max_episode_steps if config.evaluation else None,
        }
        self._best: float | None = None
        with contextlib.suppress(Damaged):
            self._best = Checkpoint.read(directory.checkpoints / BEST, policy_only=True).about["mean_return"]

    def log_metrics(self, row: dict[str, Any]) -> None:
        self._logs["metrics"].append(row)
        self._board.scalars(row["steps"], row, "train")

    def log_evaluation(self, evaluation: Evaluation, evaluated: Checkpoint) -> None:
        row = _numbers(evaluation)
        self._logs["evaluations"].append(row)
        self._board.scalars(evaluation.steps, {key: row[key] for key in ("mean_return", "std_return")}, "evaluation")
        if self._best is None or evaluation.mean_return >= self._best:
            self._best = evaluation.mean_return
            dataclasses.replace(evaluated, about={**self.about, **row}).write(self._directory.checkpoints / BEST)

    def save_is_due(self, steps: int) -> bool:
        every = self._settings.every_steps
        passed = every and steps // every > self._saved_steps // every
        return bool(passed) or time.monotonic() - self._saved_at >= self._settings.every_seconds

    def save(self, checkpoint: Checkpoint) -> Path:
        sizes = {name: log.size for name, log in self._logs.items()}
        whole = dataclasses.replace(checkpoint, about={**self.about, **checkpoint.about, "log_bytes": sizes})
        path = checkpoints.save(whole, self._directory.checkpoints, self._settings.keep)
        self._saved_steps, self._saved_at = checkpoint.about["counters"]["steps"], time.monotonic()
        return path

    def write_summary(self, result: Result, more: dict[str, Any]) -> None:
        numbers = {name: value for name, value in _numbers(result).items() if name not in ("directory", "evaluation")}
        write_json(self._directory.path / "summary.json", {**numbers, "best_return": self._best, **more})

    def write_status(self, status: dict[str, Any]) -> None:
        with contextlib.suppress(TfdistError):  # the next row or checkpoint will tell of a full disk
            write_json(self._directory.path / "status.json", status, durable=False)
