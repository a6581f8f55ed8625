"""The settings that a run directory holds, and the config of a run that resumes there."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from tfdist.config import inheriting, python_values
from tfdist.config.layers import merge_layers, validate
from tfdist.config.loading import Source, read_layers
from tfdist.config.python_values import PythonValue
from tfdist.config.reading import Layer
from tfdist.config.schema import Config
from tfdist.config.writing import plain, to_yaml
from tfdist.errors import ConfigError
from tfdist.run.checkpoints import latest_about, newest_first
from tfdist.run.files import replacing, write_json


@dataclass(frozen=True)
class StoredSettings:
    """config.yaml, and in settings.json what that cannot say."""

    values: dict[str, Any]
    python_values: list[PythonValue]
    derived: list[str]
    """The keys that nobody set, and that were worked out for the machine."""

    @classmethod
    def of(cls, config: Config, derived: Sequence[str]) -> StoredSettings:
        return cls(plain(config), list(python_values.find_python_values(config)), list(derived))

    def write(self, directory: Path) -> None:
        more = {"python_values": [asdict(value) for value in self.python_values], "derived": self.derived}
        write_json(directory / "settings.json", more)
        with replacing(directory / "config.yaml") as file:
            file.write(to_yaml(self.values).encode())

    @classmethod
    def read(cls, directory: Path) -> StoredSettings | None:
        """The latest checkpoint stands in for a file that is missing or damaged."""
        about = latest_about(directory / "checkpoints")
        values = read_config_file(directory) or about.get("settings")
        if not values:
            return None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            more = json.loads((directory / "settings.json").read_bytes())
            return cls(values, [PythonValue(**value) for value in more["python_values"]], more["derived"])
        return cls(values, list(python_values.guess_python_values(values, about.get("env"))), [])


def read_config_file(directory: Path) -> dict[str, Any] | None:
    """Without the limits on a user's config, since Python can pass larger env_kwargs than they allow."""
    try:
        values = YAML(typ="safe", pure=True).load((directory / "config.yaml").read_bytes())
    except (OSError, YAMLError):
        return None
    return values if isinstance(values, dict) and isinstance(values.get("algorithm"), dict) else None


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
    if inheriting.is_another_kind_of_run(given, inherited):
        inherited.pop("algorithm", None)
        if given.get("env") or given.get("action_space"):
            inherited = {}
    data = inheriting.fill_in(given, inherited)
    _refuse_missing_objects(data, directory)
    return validate(Config, data, [Layer(inherited, str(directory / "config.yaml")), *layers])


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
