"""Merges a config's sources, validates the result, and says where each problem was written."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import ValidationError

from tfdist.config import references, secrets
from tfdist.config.algorithms import BUILT_IN, AlgorithmSettings, settings_class
from tfdist.config.policies import PolicySettings, SelfPlaySettings
from tfdist.config.reading import KeyPath, Layer, inside_policy, keys_are_ours
from tfdist.config.sections import SECTIONS
from tfdist.config.sweep import Range
from tfdist.config.values import Schedule, Section, normal_key, suggestion
from tfdist.config.writing import given_in, is_space
from tfdist.core.errors import ConfigError

S = TypeVar("S", bound=Section)

OPTIMIZER = ("algorithm", "optimizer")
SHORT_FORMS = {("data",): "path", ("deployment",): "mode"}
"""The key that one word stands for, in place of the whole section."""

ENV_COUNTS = {"envs": "envs_per_worker", "envs_per_worker": "envs"}
"""Either one, as an override, replaces the other in the config. Together as overrides, they are an error."""


def merge_layers(layers: list[Layer]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for layer in [_without_replaced_env_count(layers[0], layers[1:]), *layers[1:]]:
        if len(layer.key) > 1 and layer.key[0] == "model" and isinstance(own := data.get("model"), str) and own:
            raise ConfigError(f"{layer.origin}: it sets the default network, but the model is {own}; change that model")
        data = _merge(data, layer.data, ())
    return data


def _without_replaced_env_count(first: Layer, overrides: list[Layer]) -> Layer:
    given = [normal_key(key) for layer in overrides for key, value in layer.data.items() if value is not None]
    replaced = [ENV_COUNTS[key] for key in given if key in ENV_COUNTS]
    return replace(first, data={key: value for key, value in first.data.items() if normal_key(key) not in replaced})


def validate(kind: type[S], data: dict[str, Any], layers: list[Layer], env_is_optional: bool = False) -> S:
    """Reads the references in `data`, and makes a config of it. `layers` tell where each problem was written."""
    secrets.refuse_withheld(data)
    data, written = references.resolve_settings(data)
    secrets.remember_secrets(data)
    try:
        config = kind.model_validate(data, context={"env_is_optional": env_is_optional})
    except ValidationError as error:
        raise ConfigError(secrets.mask("\n".join(_explain(error, kind.model_fields, data, layers)))) from None
    config._references = references.note_references(config, written)  # type: ignore[attr-defined]
    return config


def _merge(base: Any, update: Any, path: KeyPath) -> Any:
    base, update = given_in(base), given_in(update)
    if inside_policy(path) == ("algorithm",) and isinstance(update, str):
        update = {"name": update}
    if path in SHORT_FORMS and isinstance(update, str | os.PathLike) and str(update).strip():
        update = {SHORT_FORMS[path]: update}
    if inside_policy(path) == OPTIMIZER and isinstance(base, str):  # so that an override can add kwargs to a name
        base = {"name": base}
    if not isinstance(update, Mapping) or is_space(update) or not (keys_are_ours(path) or type(update) is dict):
        return update
    merged = dict(base) if isinstance(base, Mapping) and not is_space(base) else {}
    for key, value in update.items():
        key = normal_key(key) if keys_are_ours(path) else key
        if value is not None:  # a later interval replaces an earlier one of the other kind
            rival = RIVALS.get((*path, key))
            if rival not in update:
                merged.pop(rival, None)
        merged[key] = _merge(merged.get(key), value, (*path, key))
    return merged


RIVALS: dict[KeyPath, str] = {
    ("evaluation", "every_steps"): "every_episodes",
    ("evaluation", "every_episodes"): "every_steps",
}


def _explain(
    error: ValidationError, top_keys: Collection[str], data: dict[str, Any], layers: list[Layer]
) -> Iterator[str]:
    for problem in error.errors():
        path = tuple(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            text = f"unknown key; {_nearest_key(path, top_keys, data)}"
        elif problem["type"] == "missing":
            text = "this is required"
        elif problem["type"] == "value_error":
            text = problem["msg"].removeprefix("Value error, ")
        elif problem["type"] in ("model_type", "dict_type"):
            text = f"expected a mapping of settings, but got {problem['input']!r}"
        else:
            text = f"{problem['msg'].replace('Input should be', 'expected')}, but got {problem['input']!r}"
        # A check of the whole config has no path, but may start with the key that it is about.
        about = path or tuple(text.partition(": ")[0].split("."))
        yield ": ".join(part for part in (_origin(about, layers), ".".join(path), text) if part)


_ELSEWHERE_CALLED = {
    "lr": "algorithm.learning_rate",
    "gamma": "algorithm.discount",
    "ent_coef": "algorithm.entropy_weight",
    "vf_coef": "algorithm.value_weight",
    "her": "algorithm.hindsight",
    "total_timesteps": "steps",
    "n_envs": "envs",
    "num_envs": "envs",
}


def _nearest_key(path: KeyPath, top_keys: Collection[str], data: dict[str, Any]) -> str:
    if path[:2] == ("sweep", "space"):
        return suggestion(path[-1], Range.model_fields)
    if path[0] == "policies":
        if len(path) == 3:
            return suggestion(path[-1], PolicySettings.model_fields)
        own = {str(name): settings for name, settings in data["policies"].items()}[path[1]].get("algorithm")
        return _nearest_key(path[2:], (), {"algorithm": own} if isinstance(own, dict) and "name" in own else data)
    name = str((data.get("algorithm") or {}).get("name") or "ppo") if isinstance(data.get("algorithm"), dict) else "ppo"
    try:
        algorithm = settings_class(name if ":" in name else name.strip().lower())
    except ValueError:
        algorithm = AlgorithmSettings
    sections: dict[str, type[Section]] = {**SECTIONS, "algorithm": algorithm, "self_play": SelfPlaySettings}
    if path[-1] in _ELSEWHERE_CALLED:
        return f"did you mean {_ELSEWHERE_CALLED[path[-1]]!r}?"
    if len(path) > 1:
        section = Schedule if path[0] == "algorithm" and len(path) > 2 else sections[path[0]]
        if path[0] == "algorithm" and (
            others := [n for n, (kind, _) in BUILT_IN.items() if path[-1] in kind.model_fields]
        ):
            return f"{name} cannot use it, but these can: {', '.join(others)}"
        if path[-1] in top_keys and path[-1] not in section.model_fields:
            return f"{path[-1]} belongs at the top level"
        return suggestion(path[-1], section.model_fields)
    for key, section in sections.items():
        if path[0] in section.model_fields:
            return f"did you mean '{key}.{path[0]}'?"
    return suggestion(path[0], top_keys)


def _origin(path: KeyPath, layers: list[Layer]) -> str:
    """The last source to have set the longest part of `path`."""
    for length in range(len(path), 0, -1):
        for layer in reversed(layers):
            if path[:length] in layer.lines:
                return f"{layer.origin}, line {layer.lines[path[:length]]}"
            if _has(layer.data, path[:length]):
                return layer.origin
    is_only_source = layers[0].is_file and not any(layer.data for layer in layers[1:])
    return layers[0].origin if is_only_source else ""


def _has(data: Any, path: KeyPath) -> bool:
    for key in path:
        if not isinstance(data, Mapping) or key not in data:
            return False
        data = data[key]
    return True
