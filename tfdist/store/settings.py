"""Writes and reads the settings in a run directory, and builds the config of a run that resumes there."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from tfdist.config import references, resuming, secrets, tagged
from tfdist.config.loading import Source, read_layers
from tfdist.config.merging import SPACE_KEYS, Layer, merge, merge_layers
from tfdist.config.schema import Config
from tfdist.config.validation import validate
from tfdist.config.walking import dotted, leaves, value_at
from tfdist.config.writing import PythonValue, find_python_values, plain, to_yaml
from tfdist.core.errors import ConfigError, one_line
from tfdist.store import migrations
from tfdist.store.checkpoints import latest_about, newest_first
from tfdist.store.directory import holds_own_loop
from tfdist.store.files import replacing, write_json
from tfdist.store.finding import encoded_spaces

_LAST_KEY = "cluster"
"""The top-level setting that every release writes last in config.yaml. A file without it was cut short."""

_LOCATIONS = ("directory", "security", "cluster")
"""The settings that do not affect the weights, so that a checkpoint keeps `${env:NAME}` in them, and not its value."""


@dataclass(frozen=True)
class StoredSettings:
    """A run's settings in the form that config.yaml and settings.json store, with all secrets removed."""

    values: dict[str, Any]
    """The settings as they were written, with each `${env:NAME}` in place."""
    python_values: list[PythonValue]
    derived: list[str]
    """The keys of the settings that the user did not set, and that were worked out for the machine."""
    used: dict[str, Any] | None = None
    """The settings with each `${env:NAME}` replaced by its value, so that a checkpoint records what trained it."""

    @classmethod
    def of(cls, config: Config, derived: Sequence[str]) -> StoredSettings:
        values = secrets.withhold(references.as_written(config))
        config = secrets.withhold(config)
        used = {**plain(config), **{key: values[key] for key in _LOCATIONS}}
        return cls(values, list(find_python_values(config)), list(derived), used)

    def write(self, directory: Path) -> None:
        more = {"python_values": [asdict(value) for value in self.python_values], "derived": self.derived}
        write_json(directory / "settings.json", more)
        with replacing(directory / "config.yaml") as file:
            file.write(to_yaml(self.values).encode())

    @classmethod
    def read(cls, directory: Path) -> StoredSettings | None:
        """Reads a run's settings, or returns None. If config.yaml is damaged, the latest checkpoint fills the gaps."""
        about = latest_about(directory / "checkpoints")
        file = read_config_file(directory, about.get("settings"))
        if file.mistake:
            raise ConfigError(file.mistake)
        if not file.values:
            return None
        values = migrations.migrate_settings(file.values)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            more = json.loads((directory / "settings.json").read_bytes())
            return cls(values, [PythonValue(**value) for value in more["python_values"]], more["derived"])
        return cls.guessed(values, about)

    @classmethod
    def guessed(cls, values: dict[str, Any], about: Mapping[str, Any]) -> StoredSettings:
        """Builds the stored settings of a run that has no settings.json, by guessing which were Python objects."""
        return cls(values, list(migrations.guess_python_values(values, about.get("env"))), [])

    def restored(self) -> dict[str, Any]:
        """Returns the stored settings with tuples and arrays put back, and a `PythonValue` marker for each object."""
        for value in self.python_values:
            with contextlib.suppress(LookupError, TypeError):  # config.yaml may have been edited since
                parent = value_at(self.values, value.path[:-1])
                if json.dumps(parent[value.path[-1]]) == value.written:
                    parent[value.path[-1]] = value if value.exact is None else tagged.loads(value.exact)
        return self.values


def is_run(source: Source) -> bool:
    """Returns whether a source of settings is a run directory, and not a config file or a mapping."""
    return isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))


def load_run_config(
    source: Source, overrides: Sequence[str] = (), keywords: Mapping[str, Any] | None = None, own_loop: bool = False
) -> Config:
    """Returns the config for a run that may resume. A resumed run keeps each stored setting that is not given.

    The arguments are those of `load_config`, but `source` may also be a run directory.
    """
    run = Path(str(source)).expanduser() if is_run(source) else None
    layers = read_layers(None if run else source, overrides, keywords)
    given = merge_layers(layers)
    named = given.get("directory")
    named = references.resolve_text(named, ("directory",)) if isinstance(named, str) else named
    directory = Path(named).expanduser() if isinstance(named, str | os.PathLike) and str(named).strip() else None
    if run:
        if directory and directory.resolve() != run.resolve():
            raise ConfigError(
                f"directory: {one_line(run)} resumes where it is. For a new run with its settings, give "
                f"{one_line(run / 'config.yaml')}."
            )
        given["directory"] = directory = run
        inherited = _settings_of_run(run)
    elif directory and newest_first(directory / "checkpoints") and (stored := StoredSettings.read(directory)):
        inherited = resuming.learning_settings(stored.restored())
    else:
        return validate(Config, given | _encoded_spaces_of_warm_start(given), layers, own_loop=own_loop)

    if own_loop:
        inherited = resuming.used_by_own_loop(inherited)
    if resuming.is_another_kind_of_run(given, inherited):
        inherited.pop("algorithm", None)
        if given.get("env") or given.get("action_space"):
            inherited = {}
    data = merge(inherited, given, inherited=True)
    _refuse_missing_objects(data, directory)
    layers = [Layer(inherited, str(directory / "config.yaml")), *layers]
    return validate(Config, data, layers, own_loop=own_loop or holds_own_loop(directory))


def _encoded_spaces_of_warm_start(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the observation and action spaces that a new run copies from the earlier run that `warm_start` names.

    The result is empty unless that run learned from a table with text or dates, and the new run has no spaces or env.
    """
    has_spaces = any(given.get(key) is not None for key in ("env", *SPACE_KEYS))
    if has_spaces or not given.get("warm_start") or resuming.algorithm_named_in(given) in ("bc", "iql"):
        return {}
    spaces = encoded_spaces(Path(references.resolve_text(str(given["warm_start"]), ("warm_start",))))
    return {"observation_space": spaces.observation.space, "action_space": spaces.action.space} if spaces else {}


def _settings_of_run(run: Path) -> dict[str, Any]:
    has_checkpoint = bool(newest_first(run / "checkpoints"))
    stored = StoredSettings.read(run) if has_checkpoint or (run / "run.json").exists() else None
    if not stored:
        raise ConfigError(f"{one_line(run)} holds no run's settings; give a config file, or the `directory` of a run")
    settings = resuming.portable_settings(stored.restored(), stored.derived)
    if has_checkpoint:
        settings.pop("warm_start", None)
    return settings


def _refuse_missing_objects(data: Mapping[str, Any], directory: Path) -> None:
    if missing := [value for _, value in leaves(data) if isinstance(value, PythonValue)]:
        names = ", ".join(f"{dotted(value.path)} ({json.loads(value.written)})" for value in missing)
        of_algorithm = dict.fromkeys(f"{value.path[1]!r}: ..." for value in missing if value.path[0] == "algorithm")
        examples = {"algorithm": f"{{{', '.join(of_algorithm)}}}"}
        keys = dict.fromkeys(str(value.path[0]) for value in missing)
        keywords = ", ".join(f"{key}={examples.get(key, '...')}" for key in keys)
        raise ConfigError(
            f"{one_line(directory)} stores only the names of these Python objects: {names}. Pass them again, as in "
            f"tfdist.train({str(directory)!r}, {keywords}), or give each as module:callable."
        )


@dataclass(frozen=True)
class ConfigFile:
    """The settings read from a run's config.yaml, and whether that file was damaged."""

    values: dict[str, Any]
    """The run's settings, as far as they could be recovered. The dict is empty if none could be."""
    is_damaged: bool = False
    mistake: str = ""
    """An error message if the run must not resume from these settings, and otherwise empty."""


def read_config_file(directory: Path, trained: Mapping[str, Any] | None) -> ConfigFile:
    """Reads a run's config.yaml, and fills in any damaged part from `trained`, the latest checkpoint's settings.

    A setting that the user has edited in the file takes priority over the checkpoint's.
    """
    path = directory / "config.yaml"
    stand_in = ConfigFile(dict(trained or {}), is_damaged=True)
    try:
        # After a power cut, the end of a file may read as zeros.
        text = path.read_bytes().rstrip(b"\0").decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError):
        return stand_in
    whole = to_yaml(dict(trained)) if trained else ""
    if "\0" in text or (whole.startswith(text) and text.rstrip() != whole.rstrip()):
        return stand_in

    whole_lines = _mapping_in(text[: text.rfind("\n") + 1])
    if trained and whole_lines and _lacks_its_end(whole_lines, trained):
        return ConfigFile(_completed(whole_lines, trained), is_damaged=True)
    try:
        values = _load(text)
    except (YAMLError, ValueError) as error:
        if whole_lines is not None and trained:  # only the last line is torn
            return ConfigFile({**trained, **whole_lines}, is_damaged=True)
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        mistake = f"{one_line(path)}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}. Mend it"
        way_out = ", or delete the file to resume with the latest checkpoint's settings." if trained else "."
        return ConfigFile(stand_in.values, mistake=mistake + way_out)
    if not isinstance(values, dict):
        return stand_in

    algorithm = values.get("algorithm") or stand_in.values.get("algorithm") or {}
    values["algorithm"] = algorithm if isinstance(algorithm, dict) else {"name": str(algorithm)}
    if not trained and _LAST_KEY not in values:
        mistake = (
            f"{one_line(path)} is cut short, and no checkpoint holds the run's settings. Restore the file, or "
            "delete it and give all the settings again."
        )
        return ConfigFile(values, is_damaged=True, mistake=mistake)
    return ConfigFile(values)


def _load(text: str) -> Any:
    """Reads YAML without the limits on a user's config, since Python can pass larger env_kwargs than they allow."""
    return YAML(typ="safe", pure=True).load(text)


def _mapping_in(text: str) -> dict[str, Any] | None:
    try:
        values = _load(text) or {}
    except (YAMLError, ValueError):
        return None
    return values if isinstance(values, dict) else None


def _lacks_its_end(values: Mapping[str, Any], trained: Mapping[str, Any]) -> bool:
    """Returns whether config.yaml was cut short: its keys are in the order that tfdist writes, but the last is gone."""
    order = [key for key in trained if key in values]
    return _LAST_KEY not in values and order == [key for key in values if key in trained] and order[:1] == ["env"]


def _completed(value: Any, trained: Any) -> Any:
    """Returns a value from a truncated config.yaml, with its lost end taken from the checkpoint's settings."""
    if isinstance(value, dict) and value and isinstance(trained, Mapping):
        if not all(isinstance(key, str) for key in value):  # a checkpoint holds every key as text
            return trained
        last = next(reversed(value))
        return {**trained, **value, last: _completed(value[last], trained.get(last))}
    if isinstance(value, list) and value and isinstance(trained, list):
        return trained if len(value) <= len(trained) and value[:-1] == trained[: len(value) - 1] else value
    is_cut_block = isinstance(value, str) and isinstance(trained, str) and "\n" in trained and trained.startswith(value)
    return trained if value is None or is_cut_block else value
