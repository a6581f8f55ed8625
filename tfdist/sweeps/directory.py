"""Keeps a sweep's directory: its lock, sweep.json and best.yaml. Each trial has an ordinary run directory in it."""

import contextlib
import json
import re
import uuid
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tfdist.config.policies import with_whole_algorithms
from tfdist.config.references import as_written
from tfdist.config.resuming import Change, find_changes, listed
from tfdist.config.schema import Config
from tfdist.config.secrets import withhold
from tfdist.config.writing import plain, to_yaml
from tfdist.core.errors import ConfigError, Warn, one_line
from tfdist.core.formats import SWEEP_FORMAT, LaterFormat, check_format
from tfdist.store.checkpoints import latest_about
from tfdist.store.directory import DirectoryLock, LogScrubber, make_directory, runs_of_sweep
from tfdist.store.files import replacing, set_aside, strict_json, write_json
from tfdist.store.migrations import is_sweep_of_0_2, migrate_settings, migrate_sweep_settings, with_defaults_of_0_2
from tfdist.store.settings import read_config_file
from tfdist.sweeps.results import SweepResult, Trial
from tfdist.sweeps.search import JOURNAL

PROGRESS = "progress.json"

_REVISION = 2
"""The `revision` in a new sweep.json, which says which defaults and which score the sweep uses."""

_MAY_CHANGE = re.compile(r"sweep\.(trials|seeds|sampler|pruner)\b")

UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)
"""The errors that reading a missing or damaged JSON file may raise."""


class StoredSweep(BaseModel):
    """The fields of sweep.json that are needed to resume a sweep, or to show it."""

    id: str
    trials: list[Trial]
    seeds: list[Trial]
    config: dict[str, Any]
    best_trial: int | None = None
    score: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def read(cls, file: Path) -> "StoredSweep":
        """Reads a sweep.json. Raises `LaterFormat` if a newer tfdist wrote it, and one of `UNREADABLE` for damage."""
        stored = json.loads(file.read_bytes())
        check_format(stored["format"], file, SWEEP_FORMAT)
        return cls.model_validate({**stored, "config": migrate_sweep_settings(stored["config"])})

    @property
    def settings(self) -> dict[str, Any]:
        """The `sweep` section of the sweep's config."""
        return self.config["sweep"]


def read_sweep(path: Path) -> StoredSweep:
    """Reads the sweep.json in a directory, with no lock. Raises `ConfigError` if that file cannot be read."""
    file = path / "sweep.json"
    try:
        return StoredSweep.read(file)
    except LaterFormat:
        raise
    except OSError as error:
        raise ConfigError(f"cannot read {one_line(file)}: {error.strerror}") from None
    except UNREADABLE:
        raise ConfigError(f"{one_line(file)} is damaged; the sweep's own command makes it again") from None


def was_begun_by_0_2(path: Path) -> bool:
    """Returns whether release 0.2 began the sweep in a directory."""
    stored = None
    with contextlib.suppress(OSError, ValueError, TypeError):
        stored = {**json.loads((path / "sweep.json").read_bytes())}
    return is_sweep_of_0_2(stored, map(latest_about, path.glob("*/checkpoints")))


class SweepDirectory:
    """A sweep's locked directory, which reads and writes sweep.json and best.yaml."""

    def __init__(self, path: Path, config: Config, wait_seconds: float, warn: Warn) -> None:
        """Makes and locks a sweep's directory. Raises `ConfigError` if its earlier trials had other settings."""
        self.path = path
        self.logs = path / "logs"
        self._file = path / "sweep.json"
        self.is_of_0_2 = was_begun_by_0_2(path)
        if self.is_of_0_2:
            config = with_defaults_of_0_2(config, is_trial=False)
        self._settings = _comparable(config)
        self._format = SWEEP_FORMAT if self._settings["sweep"]["seeds_per_trial"] > 1 else 1
        self._scrubber = LogScrubber(self.logs.absolute())
        self._file_is_damaged = False
        make_directory(path, exist_ok=True)
        self._lock = DirectoryLock(path)
        self._lock.acquire(wait_seconds, warn)
        try:
            self.stored = self._read(warn)
            """The contents of sweep.json, or None for a new sweep and for one that has lost that file."""
            if self.stored:
                self._check_settings(self.stored, config)
        except BaseException:
            self.close()
            raise
        self.id = self.stored.id if self.stored else uuid.uuid4().hex

    @property
    def has_trials(self) -> bool:
        return bool(runs_of_sweep(self.path)) or (self.path / JOURNAL).exists()

    def _read(self, warn: Warn) -> StoredSweep | None:
        try:
            return StoredSweep.read(self._file)
        except LaterFormat:
            raise
        except PermissionError as error:
            raise ConfigError(f"directory: cannot read {one_line(self._file)}: {error.strerror}") from None
        except UNREADABLE:
            self._file_is_damaged = self._file.exists()
        names = ("run.json", "sweep.json", PROGRESS, "best.yaml", JOURNAL)
        foreign = [name for name in names if (self.path / name).exists()]
        if "run.json" in foreign or (foreign and not runs_of_sweep(self.path)):
            raise ConfigError(
                f"directory: {one_line(self.path)} is not a sweep's, and its {foreign[0]} is not tfdist's or is "
                "damaged; name another"
            )
        if self.has_trials:
            warn(f"{one_line(self._file)} is missing or damaged, so it is made again from the trials.")
        return None

    def _check_settings(self, stored: StoredSweep, config: Config) -> None:
        changes = _changes_that_matter(stored.config, config)
        if not changes:
            return
        has_scores = any(trial.score is not None or trial.seed_scores for trial in (*stored.trials, *stored.seeds))
        if has_scores or any(self.path.glob("*/checkpoints/*.zip")):
            raise ConfigError(
                f"directory: the trials in {one_line(self.path)} could not be compared with new ones after changing "
                f"{listed(changes)}. Set the earlier value, or name another directory."
            )
        if (self.path / JOURNAL).exists():  # nothing has been trained, so a mended config starts afresh
            set_aside(self.path / JOURNAL, "old")
        self.stored = None

    def refuse_other_settings(self, run: str, config: Config) -> None:
        """Raises a `ConfigError` if the folder `run` holds a checkpoint that was trained with other settings."""
        trained = latest_about(self.path / run / "checkpoints").get("settings")
        if trained and (changes := _changes_that_matter(migrate_settings(trained), config)):
            raise ConfigError(
                f"directory: {one_line(self.path / run)} was trained with other settings than this sweep gives it, "
                f"which would change {listed(changes)}. Set the earlier values, move that folder away, or "
                "name another directory."
            )

    def write(self, result: SweepResult) -> None:
        """Writes a sweep's result so far to sweep.json. Its trials' settings must have passed `Space.stored`."""
        self._lock.restore_file()
        self._scrubber.scrub()
        if self._file_is_damaged and self._file.exists():
            set_aside(self._file, "damaged")
        self._file_is_damaged = False
        fields = {key: value for key, value in vars(result).items() if key != "directory"}
        fields |= {key: [trial_as_json(trial) for trial in fields[key]] for key in ("trials", "seeds")}
        versions = {"format": self._format, "revision": 1 if self.is_of_0_2 else _REVISION}
        write_json(self._file, {**versions, "id": self.id, **fields, "config": self._settings})

    def write_best(self, run: str, config: Config) -> None:
        """Writes the settings of `run`, or `config` if those are lost, to best.yaml, without directory and cluster."""
        trained = latest_about(self.path / run / "checkpoints").get("settings")
        stored = read_config_file(self.path / run, trained)
        is_lost = stored.mistake or not stored.values
        settings = withhold(as_written(config) if is_lost else migrate_settings(stored.values))
        kept = {key: value for key, value in settings.items() if key not in ("directory", "cluster", "progress")}
        with replacing(self.path / "best.yaml") as file:
            file.write(to_yaml(kept).encode())

    def close(self) -> None:
        self._scrubber.scrub_all()
        self._lock.release()


def trial_as_json(trial: Trial) -> dict[str, Any]:
    """Returns a trial as sweep.json holds it. Only a trial with several seeds has `seed_scores` there."""
    return {key: value for key, value in plain(vars(trial)).items() if key != "seed_scores" or value}


def _comparable(config: Config) -> dict[str, Any]:
    """Returns a config as plain JSON data with no secret, so that it can be compared with stored settings."""
    return json.loads(strict_json(plain(withhold(with_whole_algorithms(config)))))


def _changes_that_matter(stored: dict[str, Any], config: Config) -> list[Change]:
    """Returns the changed settings that would make new trials' scores incomparable with the earlier ones."""
    changes = find_changes(stored, _comparable(config), plain(config, given_only=True))
    about_learning = [change for change in changes if change.affects_learning or change.setting == "steps"]
    return [change for change in about_learning if not _MAY_CHANGE.match(change.setting)]
