"""Merges a config's sources, validates the result, and says where each problem was written."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from tfdist.config import schema
from tfdist.config.algorithms import AlgorithmSettings, settings_class
from tfdist.config.reading import KeyPath, Layer, keys_are_ours, read_file, read_override
from tfdist.config.schema import Config
from tfdist.config.values import Schedule, Section, describe, normal_key, suggestion
from tfdist.errors import ConfigError

Source = str | os.PathLike[str] | Mapping[str, Any] | Config | None

SECTIONS: dict[str, type[Section]] = {
    "model": schema.ModelSettings,
    "evaluation": schema.EvaluationSettings,
    "checkpoints": schema.CheckpointSettings,
    "timeouts": schema.TimeoutSettings,
    "security": schema.SecuritySettings,
    "cluster": schema.ClusterSettings,
    "env_wrappers": schema.WrapperSettings,
}


def load_config(
    source: Source = None,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
    env_is_optional: bool = False,
) -> Config:
    """Applies `key=value` overrides, then Python keywords, to a file, mapping or `Config`."""
    if isinstance(source, str | os.PathLike):
        first = read_file(Path(source))
    elif isinstance(source, Mapping | Config | None):
        first = Layer(dict(_given(source or {})), "config")
    else:
        raise ConfigError(f"a config is a path, a mapping or a tfdist.Config; pass {source!r} as env=...")
    layers = [first, *map(read_override, overrides), Layer(dict(keywords or {}), "keyword")]
    data: dict[str, Any] = {}
    for layer in layers:
        data = _merge(data, layer.data, ())
    if env_is_optional and not any(data.get(key) for key in ("env", "action_space")):
        data["env"] = "the chief's"
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(error, data, layers))) from None


def _given(value: Any) -> Any:
    """A section as the mapping of what was set in it, so that overrides merge into it."""
    if not isinstance(value, Section):
        return value
    keys = value.model_fields_set | ({"name"} if isinstance(value, AlgorithmSettings) else set())
    return {key: getattr(value, key) for key in keys}


def _is_space(value: Any) -> bool:
    return any(kind.__module__ == "gymnasium.spaces.space" for kind in type(value).__mro__)


def _merge(base: Any, update: Any, path: KeyPath) -> Any:
    base, update = _given(base), _given(update)
    if path == ("algorithm",) and isinstance(update, str):
        update = {"name": update}
    if not isinstance(update, Mapping) or _is_space(update) or not (keys_are_ours(path) or type(update) is dict):
        return update
    merged = dict(base) if isinstance(base, Mapping) and not _is_space(base) else {}
    for key, value in update.items():
        key = normal_key(key) if keys_are_ours(path) else key
        if value is not None:  # a later interval replaces an earlier one of the other kind
            rival = _RIVALS.get((*path, key))
            if rival not in update:
                merged.pop(rival, None)
        merged[key] = _merge(merged.get(key), value, (*path, key))
    return merged


_RIVALS: dict[KeyPath, str] = {
    ("evaluation", "every_steps"): "every_episodes",
    ("evaluation", "every_episodes"): "every_steps",
}


def _explain(error: ValidationError, data: dict[str, Any], layers: list[Layer]) -> Iterator[str]:
    for problem in error.errors():
        path = tuple(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            text = f"unknown key; {_nearest_key(path, data)}"
        elif problem["type"] == "missing":
            text = "this is required"
        elif problem["type"] == "value_error":
            text = problem["msg"].removeprefix("Value error, ")
        elif problem["type"] in ("model_type", "dict_type"):
            text = f"expected a mapping of settings, but got {problem['input']!r}"
        else:
            text = f"{problem['msg'].replace('Input should be', 'expected')}, but got {problem['input']!r}"
        yield ": ".join(part for part in (_origin(path, layers), ".".join(path), text) if part)


def _nearest_key(path: KeyPath, data: dict[str, Any]) -> str:
    name = str((data.get("algorithm") or {}).get("name") or "ppo") if isinstance(data.get("algorithm"), dict) else "ppo"
    try:
        algorithm = settings_class(name if ":" in name else name.strip().lower())
    except ValueError:
        algorithm = AlgorithmSettings
    sections = {**SECTIONS, "algorithm": algorithm}
    if len(path) > 1:
        section = Schedule if path[0] == "algorithm" and len(path) > 2 else sections[path[0]]
        if path[-1] in Config.model_fields and path[-1] not in section.model_fields:
            return f"{path[-1]} belongs at the top level"
        return suggestion(path[-1], section.model_fields)
    for key, section in sections.items():
        if path[0] in section.model_fields:
            return f"did you mean '{key}.{path[0]}'?"
    return suggestion(path[0], Config.model_fields)


def _origin(path: KeyPath, layers: list[Layer]) -> str:
    """The last source to have set the longest part of `path`."""
    for length in range(len(path), 0, -1):
        for layer in reversed(layers):
            if path[:length] in layer.lines:
                return f"{layer.origin}, line {layer.lines[path[:length]]}"
            if _has(layer.data, path[:length]):
                return layer.origin
    return layers[0].origin if layers[0].lines else ""


def _has(data: Any, path: KeyPath) -> bool:
    for key in path:
        if not isinstance(data, Mapping) or key not in data:
            return False
        data = data[key]
    return True


def plain(value: Any, given_only: bool = False) -> Any:
    """Settings as JSON data, with their defaults unless `given_only`. A Python object becomes its name."""
    if isinstance(value, Schedule):
        return value.model_dump()
    if _is_space(value):
        from tfdist.config.spaces import space_to_json

        with contextlib.suppress(AttributeError):  # a kind that tfdist has no use for, among the env's arguments
            return space_to_json(value)
    if isinstance(value, Section | Mapping):
        kept = dict(_given(value) if given_only else value)
        items = ((key, item) for key, item in dict(value).items() if key in kept)
        return {key if isinstance(key, int) else str(key): plain(item, given_only) for key, item in items}
    if isinstance(value, list | tuple):
        return [plain(item, given_only) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool | int | float | str | None):
        return getattr(value, "item", lambda: value)()
    return describe(value)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        """Quotes all but plain words, since Kubernetes reads YAML 1.1, where `no` and `1:30` are not text."""
        is_word = re.fullmatch(r"[A-Za-z/][\w./-]*", data, re.ASCII) and data.lower() not in _YAML_1_1_WORDS
        is_block = re.fullmatch(r"\w[ -~\n]*\n", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_word else "|" if is_block else '"')


_YAML_1_1_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_Representer.add_representer(str, _Representer.represent_str)


def to_yaml(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()
