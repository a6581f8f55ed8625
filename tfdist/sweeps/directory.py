"""A sweep's directory: its lock, sweep.json and best.yaml. Each trial has an ordinary run directory inside it."""

from __future__ import annotations

import json
import uuid
from pathlib import Path
from typing import Any

import filelock

from tfdist.config.changes import find_changes, listed
from tfdist.config.schema import Config
from tfdist.config.writing import plain, to_yaml
from tfdist.errors import ConfigError
from tfdist.formats import SWEEP_FORMAT, check_format
from tfdist.run.files import explaining, replacing, strict_json, write_json
from tfdist.run.settings import read_config_file
from tfdist.sweeps.results import SweepResult

_MAY_CHANGE = ("sweep.trials", "sweep.seeds", "sweep.sampler", "sweep.pruner")


class SweepDirectory:
    def __init__(self, path: Path, config: Config, wait_seconds: float) -> None:
        """Refuses to go on with other settings than the earlier trials had."""
        self.path, self._settings = path, json.loads(strict_json(plain(config)))
        with explaining(path):
            path.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(path / ".lock", thread_local=False)
        try:
            self._lock.acquire(timeout=wait_seconds)
        except filelock.Timeout:
            raise ConfigError(f"directory: {path} is in use by another run; stop that, or name another") from None
        try:
            self.stored = self._read(plain(config, given_only=True))
        except BaseException:
            self.close()
            raise
        self.id: str = self.stored.get("id") or uuid.uuid4().hex

    def _read(self, given: dict[str, Any]) -> dict[str, Any]:
        file = self.path / "sweep.json"
        if not file.exists():
            if foreign := [name for name in ("run.json", "best.yaml", "optuna.log") if (self.path / name).exists()]:
                raise ConfigError(f"directory: {self.path} is not a sweep's, and holds a {foreign[0]}; name another")
            return {}
        try:
            stored: dict[str, Any] = json.loads(file.read_bytes())
            changes = list(find_changes(stored["config"], self._settings, given))
        except (OSError, ValueError, KeyError, TypeError):
            raise ConfigError(f"directory: {file} is not tfdist's, or is damaged; name another directory") from None
        check_format(stored.get("format"), file, SWEEP_FORMAT)
        changes = [change for change in changes if change.affects_learning or change.setting == "steps"]
        changes = [change for change in changes if not change.setting.startswith(_MAY_CHANGE)]
        if changes and any(self.path.glob("*/checkpoints/*.zip")):
            raise ConfigError(
                f"directory: the trials in {self.path} could not be compared with new ones after changing "
                f"{listed(changes)}. Set the earlier value, or name another directory."
            )
        if changes:  # nothing has been trained, so a mended config starts afresh
            (self.path / "optuna.log").unlink(missing_ok=True)
            return {}
        return stored

    def write(self, result: SweepResult) -> None:
        fields = {key: value for key, value in vars(result).items() if key != "directory"}
        fields |= {key: [plain(vars(trial)) for trial in fields[key]] for key in ("trials", "seeds")}
        write_json(
            self.path / "sweep.json", {"format": SWEEP_FORMAT, "id": self.id, **fields, "config": self._settings}
        )

    def write_best(self, run: str) -> None:
        """That run's settings, without where it ran."""
        settings = read_config_file(self.path / run) or {}
        kept = {key: value for key, value in settings.items() if key not in ("directory", "cluster", "progress")}
        with replacing(self.path / "best.yaml") as file:
            file.write(to_yaml(kept).encode())

    def close(self) -> None:
        self._lock.release()
