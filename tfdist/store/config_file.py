"""Reads a run's config.yaml, and tells a file that was cut short or damaged from one that its owner has edited."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from tfdist.config.writing import to_yaml

_LAST_KEY = "cluster"
"""Every release writes all the top-level settings into config.yaml, and this one last."""


@dataclass(frozen=True)
class ConfigFile:
    values: dict[str, Any]
    """The best that is known of the run's settings. It is empty if nothing is."""
    is_damaged: bool = False
    mistake: str = ""
    """Why a run must not resume from `values`, if it must not."""


def read_config_file(directory: Path, trained: Mapping[str, Any] | None) -> ConfigFile:
    """Reads config.yaml, where `trained` are the settings in the run's latest checkpoint, if that has any.

    An edit is believed over the checkpoint. Whatever a cut or other damage has lost comes from the checkpoint.
    """
    path = directory / "config.yaml"
    stand_in = ConfigFile(dict(trained or {}), is_damaged=True)
    try:
        # After a power cut, the end of a file may read as zeros.
        text = path.read_bytes().rstrip(b"\0").decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError):
        return stand_in
    if "\0" in text or (trained and _is_start_of(text, to_yaml(dict(trained)))):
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
        mistake = f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}. Mend it"
        way_out = ", or delete the file to resume with the latest checkpoint's settings." if trained else "."
        return ConfigFile(stand_in.values, mistake=mistake + way_out)
    if not isinstance(values, dict):
        return stand_in

    algorithm = values.get("algorithm") or stand_in.values.get("algorithm") or {}
    values["algorithm"] = algorithm if isinstance(algorithm, dict) else {"name": str(algorithm)}
    if not trained and _LAST_KEY not in values:
        mistake = (
            f"{path} is cut short, and no checkpoint holds the run's settings. Restore the file, or delete it and "
            "give all the settings again."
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


def _is_start_of(text: str, whole: str) -> bool:
    return whole.startswith(text) and text.rstrip() != whole.rstrip()


def _lacks_its_end(values: Mapping[str, Any], trained: Mapping[str, Any]) -> bool:
    """Tells whether the settings begin as tfdist writes them, and stop before the last one."""
    order = [key for key in trained if key in values]
    return _LAST_KEY not in values and order == [key for key in values if key in trained] and order[:1] == ["env"]


def _completed(value: Any, trained: Any) -> Any:
    """Adds what a cut has taken from the end of a value, and keeps the edits above the cut."""
    if isinstance(value, dict) and value and isinstance(trained, Mapping):
        if not all(isinstance(key, str) for key in value):  # a checkpoint holds every key as text
            return trained
        last = next(reversed(value))
        return {**trained, **value, last: _completed(value[last], trained.get(last))}
    if isinstance(value, list) and value and isinstance(trained, list):
        return trained if len(value) <= len(trained) and value[:-1] == trained[: len(value) - 1] else value
    is_cut_block = isinstance(value, str) and isinstance(trained, str) and "\n" in trained and trained.startswith(value)
    return trained if value is None or is_cut_block else value
