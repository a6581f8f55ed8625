"""Writes a run's metrics, evaluations, checkpoints and summary, and winds them back to a checkpoint on resuming."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tfdist.config import secrets, tagged
from tfdist.config.resuming import Change
from tfdist.config.schema import Config
from tfdist.core.events import Evaluation, Result
from tfdist.envs.factories import EnvFactory
from tfdist.store import checkpoints
from tfdist.store.checkpoints import BEST, Checkpoint, CheckpointWriter
from tfdist.store.directory import RunDirectory
from tfdist.store.files import Damaged, JsonLines, WriteError, explaining, make_folder, set_aside, write_json
from tfdist.store.replay_parts import Ring
from tfdist.store.settings import StoredSettings

_RATES = ("win_rate", "draw_rate", "loss_rate")


def _numbers(event: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(event).items() if isinstance(value, int | float | str | None)}


class ScalarWriter(Protocol):
    def scalars(self, step: int, numbers: Mapping[str, Any], prefix: str) -> None: ...


class Store:
    """Writes a run's metrics, evaluations, checkpoints and summary into its directory."""

    def __init__(
        self,
        directory: RunDirectory,
        config: Config,
        settings: StoredSettings,
        resumed: Checkpoint | None,
        revision: int,
        tensorboard: ScalarWriter,
    ) -> None:
        self._directory = directory
        self._keep = config.checkpoints.keep
        self._writer = CheckpointWriter(self._keep, resumed)
        self._is_resumed = resumed is not None
        self._tensorboard = tensorboard
        self.checkpoints = directory.checkpoints
        self.check_is_there = directory.check_is_there
        about = resumed.about if resumed else {}
        paths = {name: directory.path / f"{name}.jsonl" for name in ("metrics", "evaluations", "changes")}
        if resumed:
            _set_aside_damaged_checkpoints(self.checkpoints, about["counters"]["steps"])
        else:
            _set_aside_earlier_results([*paths.values(), self.checkpoints / BEST])
        self._logs = {name: JsonLines(path, about.get("log_bytes", {}).get(name, 0)) for name, path in paths.items()}
        env = EnvFactory.for_evaluation(secrets.withhold(config))
        # So that `tfdist evaluate` needs nothing but a checkpoint.
        self.about: dict[str, Any] = {
            "run_id": directory.run_id,
            "starts": directory.starts + 1,
            "identity": directory.identity,
            "network_revision": revision,
            "settings": secrets.withhold(about.get("settings")),
            "env": dataclasses.replace(env, baseline=None).to_text(),
            "baseline": config.baseline and EnvFactory("", baseline=config.rule).to_text(),
            "env_wrappers": EnvFactory("", wrappers=env.wrappers).to_text(),
            "env_timeout_seconds": config.timeouts.env,
            "close_timeout_seconds": config.timeouts.close,
            "max_episode_steps": config.evaluation.max_episode_steps if config.evaluation else None,
            "longest_episode": about.get("longest_episode", 0),
        }
        if config.opponents:
            self.about["opponents"] = config.opponents
        self.use_settings(settings)

    def use_settings(self, settings: StoredSettings) -> None:
        """Takes the settings of this start. A new run writes them now, and a resumed one at `adopt_settings`."""
        self._settings = settings
        if not self._is_resumed:
            self.adopt_settings((), 0)

    def note_data(self, hashes: Iterable[str]) -> None:
        """Records the hashes of the logged data that the policy trains on, so that it is not evaluated on that data."""
        if known := sorted({*self.about.get("data_hashes", ()), *hashes}):
            self.about["data_hashes"] = known

    def adopt_settings(self, changes: Sequence[Change], steps: int) -> None:
        """Writes the current settings to config.yaml, and logs the `changes` since the last launch in changes.jsonl."""
        if self.about["settings"] is self._settings.used:
            return
        self.check_is_there()
        for change in changes:
            self._logs["changes"].append({"steps": steps, **vars(change)})
        self._settings.write(self._directory.path)
        self.about["settings"] = self._settings.used

    def log_metrics(self, row: dict[str, Any]) -> None:
        self.check_is_there()
        self._logs["metrics"].append(row)
        self._tensorboard.scalars(row["steps"], row, "train")

    def try_to_log_metrics(self, row: dict[str, Any] | None) -> None:
        """Logs a row of metrics and ignores a write error, so that a failed run can still save its checkpoint."""
        if row:
            with contextlib.suppress(WriteError):
                self.log_metrics(row)

    def log_evaluation(self, evaluation: Evaluation, is_final: bool) -> None:
        self.check_is_there()
        row = {**_row_of(evaluation), "final": is_final}
        names = ("mean_return", "std_return", "standard_error", "baseline_return", "success_rate", *_RATES)
        shown = {key: value for key, value in row.items() if key in names or key.startswith("returns/")}
        self._tensorboard.scalars(evaluation.steps, shown, "evaluation")
        self._logs["evaluations"].append(row)

    def keep_best(self, evaluation: Evaluation, policy: Checkpoint) -> None:
        """Writes a policy, with its evaluation, as the run's best.zip."""
        self.check_is_there()
        dataclasses.replace(policy, about={**self.about, **_row_of(evaluation)}).write(self.checkpoints / BEST)

    def read_best(self) -> Checkpoint | None:
        """Returns the run's best policy as a checkpoint with its score, or None if best.zip is missing or damaged."""
        with contextlib.suppress(Damaged):
            best = Checkpoint.read(self.checkpoints / BEST, policy_only=True)
            return best if "mean_return" in best.about else None
        return None

    def prepare_save(self, checkpoint: Checkpoint, rings: Mapping[str, Ring]) -> Callable[[], Path]:
        """Returns a function that saves `checkpoint`, with the current contents of the large replay buffers `rings`."""
        self.check_is_there()
        return self._writer.prepare(self._completed(checkpoint), rings, self.checkpoints)

    def save_anywhere(self, checkpoint: Checkpoint, rings: Mapping[str, Ring]) -> Path:
        """Saves a checkpoint after an ordinary save has failed, and returns its path.

        It goes into the run's directory if that can be mended. Otherwise it goes into a new run directory, in the
        folder that TFDIST_RESCUE_DIRECTORY names, or else in the temporary folder.
        """
        checkpoint = self._completed(checkpoint)
        with contextlib.suppress(WriteError), explaining(self.checkpoints):
            if self._directory.make_again():
                self._settings.write(self._directory.path)
            self.check_is_there()
            for old in checkpoints.newest_first(self.checkpoints)[max(self._keep - 1, 1) :]:
                old.unlink()  # this save would delete them anyway, and it may need their room
            return self._writer.prepare(checkpoint, rings, self.checkpoints)()
        return self._save_in_rescue_directory(checkpoint, rings)

    def _save_in_rescue_directory(self, checkpoint: Checkpoint, rings: Mapping[str, Ring]) -> Path:
        parent = os.environ.get("TFDIST_RESCUE_DIRECTORY") or None
        with explaining(Path(parent or "a temporary folder")):
            rescue = Path(tempfile.mkdtemp(prefix=f"tfdist-{self._directory.path.name[:60]}-", dir=parent))
        try:
            self._directory.write_about(rescue)
            self._settings.write(rescue)
            with explaining(rescue):
                make_folder(rescue / "checkpoints")
            return CheckpointWriter(1, None).prepare(checkpoint, rings, rescue / "checkpoints")()
        except WriteError:
            shutil.rmtree(rescue, ignore_errors=True)
            raise

    def _completed(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint with the run's metadata and the sizes of its log files added, and secrets removed."""
        sizes = {name: log.size for name, log in self._logs.items()}
        about = {**self.about, **checkpoint.about, "log_bytes": sizes}
        if "env_state" in about:
            attributes = {name: tagged.loads(text) for name, text in about["env_state"].items()}
            kept = secrets.withhold({"set_env": attributes})["set_env"]
            about["env_state"] = {name: tagged.dumps(value) for name, value in kept.items()}
        return dataclasses.replace(checkpoint, about=about)

    def write_summary(self, result: Result, more: dict[str, Any]) -> None:
        self.check_is_there()
        numbers = {name: value for name, value in _numbers(result).items() if name not in ("directory", "evaluation")}
        best = self.read_best()
        final = vars(result.evaluation) if result.evaluation else {}
        for name, row in (("final", final), ("best", best.about if best else {})):
            numbers[f"{name}_return"] = row.get("mean_return")
            numbers[f"{name}_standard_error"] = row.get("standard_error")
        numbers["baseline_return"] = final.get("baseline_return")
        write_json(self._directory.path / "summary.json", {**numbers, **more})


def _row_of(evaluation: Evaluation) -> dict[str, Any]:
    row = {key: value for key, value in _numbers(evaluation).items() if key not in _RATES or value is not None}
    row |= {"min_return": min(evaluation.returns), "max_return": max(evaluation.returns)}
    row |= {f"returns/{name}": value for name, value in evaluation.policy_returns.items()}
    return {**row, "info": evaluation.info}


def _set_aside_damaged_checkpoints(folder: Path, resumed_steps: int) -> None:
    """Renames each checkpoint newer than the resumed one to `.damaged`, so that none displaces a good one."""
    for path in checkpoints.newest_first(folder):
        steps = path.stem.removeprefix("step-")
        if steps.isdecimal() and int(steps) > resumed_steps:
            with explaining(path):
                path.rename(path.with_suffix(".damaged"))


def _set_aside_earlier_results(paths: Iterable[Path]) -> None:
    """Renames the result files of a run to `NAME.old`, when it has no checkpoint left and so starts again."""
    for path in paths:
        if path.is_file() and path.stat().st_size:
            set_aside(path, "old")
