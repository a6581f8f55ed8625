"""The settings that a run directory holds, and the config of a run that resumes there."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tfdist.config import inheriting, python_values, references, secrets
from tfdist.config.layers import merge_layers, validate
from tfdist.config.loading import Source, read_layers
from tfdist.config.python_values import PythonValue
from tfdist.config.reading import Layer
from tfdist.config.schema import Config
from tfdist.config.writing import plain, to_yaml
from tfdist.core.errors import ConfigError
from tfdist.store.checkpoints import latest_about, newest_first
from tfdist.store.config_file import read_config_file
from tfdist.store.files import replacing, write_json

_LOCATIONS = ("directory", "security", "cluster")
"""These settings say nothing about the weights, so even a checkpoint holds them as references."""


@dataclass(frozen=True)
class StoredSettings:
    """A run's settings as config.yaml holds them, and what settings.json adds. They hold no literal secret."""

    values: dict[str, Any]
    """The settings as they were written, with each `${env:NAME}` in place."""
    python_values: list[PythonValue]
    derived: list[str]
    """The keys that nobody set, and that were worked out for the machine."""
    used: dict[str, Any] | None = None
    """The settings for a checkpoint, which must say what trained it whatever the environment holds later."""

    @classmethod
    def of(cls, config: Config, derived: Sequence[str]) -> StoredSettings:
        values = secrets.withhold(references.as_written(config))
        config = secrets.withhold(config)
        used = {**plain(config), **{key: values[key] for key in _LOCATIONS}}
        return cls(values, list(python_values.find_python_values(config)), list(derived), used)

    def write(self, directory: Path) -> None:
        more = {"python_values": [asdict(value) for value in self.python_values], "derived": self.derived}
        write_json(directory / "settings.json", more)
        with replacing(directory / "config.yaml") as file:
            file.write(to_yaml(self.values).encode())

    @classmethod
    def read(cls, directory: Path) -> StoredSettings | None:
        """Reads a run's settings. The latest checkpoint gives those that a damaged config.yaml has lost."""
        about = latest_about(directory / "checkpoints")
        file = read_config_file(directory, about.get("settings"))
        if file.mistake:
            raise ConfigError(file.mistake)
        if not (values := file.values):
            return None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            more = json.loads((directory / "settings.json").read_bytes())
            return cls(values, [PythonValue(**value) for value in more["python_values"]], more["derived"])
        return cls(values, list(python_values.guess_python_values(values, about.get("env"))), [])


def is_run(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))


def load_run_config(
    source: Source, overrides: Sequence[str] = (), keywords: Mapping[str, Any] | None = None, own_loop: bool = False
) -> Config:
    """`load_config`, where `source` may be a run directory, and a run that resumes keeps the settings not given."""
    run = Path(str(source)).expanduser() if is_run(source) else None
    layers = read_layers(None if run else source, overrides, keywords)
    given = merge_layers(layers)
    named = given.get("directory")
    named = references.resolve_text(named, ("directory",)) if isinstance(named, str) else named
    directory = Path(named).expanduser() if isinstance(named, str | os.PathLike) and str(named).strip() else None
    if run:
        if directory and directory.resolve() != run.resolve():
            raise ConfigError(
                f"directory: {run} resumes where it is. For a new run with its settings, give {run / 'config.yaml'}."
            )
        given["directory"] = directory = run
        inherited = _settings_of_run(run)
    elif directory and newest_first(directory / "checkpoints") and (stored := StoredSettings.read(directory)):
        inherited = inheriting.learning_settings(_restored(stored))
    else:
        return validate(Config, given, layers)

    if own_loop:
        inherited = inheriting.used_by_own_loop(inherited)
    if inheriting.is_another_kind_of_run(_with_algorithm_named(given), inherited):
        inherited.pop("algorithm", None)
        if given.get("env") or given.get("action_space"):
            inherited = {}
    data = inheriting.fill_in(given, inherited)
    _refuse_missing_objects(data, directory)
    return validate(Config, data, [Layer(inherited, str(directory / "config.yaml")), *layers])


def _with_algorithm_named(given: dict[str, Any]) -> dict[str, Any]:
    name = given["algorithm"].get("name") if isinstance(given.get("algorithm"), Mapping) else None
    if not isinstance(name, str):
        return given
    return {**given, "algorithm": {"name": references.resolve_text(name, ("algorithm", "name"))}}


def _settings_of_run(run: Path) -> dict[str, Any]:
    has_checkpoint = bool(newest_first(run / "checkpoints"))
    stored = StoredSettings.read(run) if has_checkpoint or (run / "run.json").exists() else None
    if not stored:
        raise ConfigError(f"{run} holds no run's settings; give a config file, or the `directory` of a run")
    settings = inheriting.portable_settings(_restored(stored), stored.derived)
    if has_checkpoint:
        settings.pop("warm_start", None)
    return settings


def _restored(stored: StoredSettings) -> dict[str, Any]:
    python_values.put_back(stored.values, stored.python_values)
    return inheriting.as_it_ran(stored.values)


def _refuse_missing_objects(data: Mapping[str, Any], directory: Path) -> None:
    missing = list(python_values.missing_objects(data))
    if missing:
        names = ", ".join(f"{'.'.join(map(str, value.path))} ({json.loads(value.written)})" for value in missing)
        of_algorithm = dict.fromkeys(f"{value.path[1]!r}: ..." for value in missing if value.path[0] == "algorithm")
        examples = {"algorithm": f"{{{', '.join(of_algorithm)}}}"}
        keys = dict.fromkeys(str(value.path[0]) for value in missing)
        keywords = ", ".join(f"{key}={examples.get(key, '...')}" for key in keys)
        raise ConfigError(
            f"{directory} stores only the names of these Python objects: {names}. Pass them again, as in "
            f"tfdist.train({str(directory)!r}, {keywords}), or give each as module:callable."
        )
