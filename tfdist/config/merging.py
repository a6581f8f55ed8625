"""Merges settings from several places, such as command-line overrides into a config file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tfdist.config.optimizers import has_own_learning_rate
from tfdist.config.values import normal_key, read_switch
from tfdist.config.walking import KeyPath, dotted, given_in, inside_policy, is_space, keys_are_ours
from tfdist.core.errors import ConfigError

SPACE_KEYS = ("observation_space", "action_space")

_ALGORITHM = ("algorithm",)
_OPTIMIZER = ("algorithm", "optimizer")
_SWITCHES = (("evaluation",), ("self_play",))

_SHORT_FORMS: dict[KeyPath, str] = {("data",): "path", ("deployment",): "mode"}
"""For each section that may be one value, the key that the value sets: `data: x` means `data: {path: x}`."""

_OTHER_INTERVAL = {"every_steps": "every_episodes", "every_episodes": "every_steps"}
_OTHER_ENV_COUNT = {"envs": "envs_per_worker", "envs_per_worker": "envs"}


@dataclass
class Layer:
    """The settings from one source, such as a file or a `key=value` word, and where each setting was written."""

    data: dict[str, Any]
    origin: str
    lines: dict[KeyPath, int] = field(default_factory=dict)
    key: KeyPath = ()
    """The key of the `key=value` argument that gave these settings. It is empty if they came from elsewhere."""
    is_file: bool = False


def key_path(key: str) -> KeyPath:
    """Splits a dotted key, such as `algorithm.epochs`, into its normalised parts."""
    path: KeyPath = ()
    for part in key.split("."):
        if path == ("sweep", "space"):  # the rest is one of the space's keys
            return (*path, key.split(".", 2)[2])
        path += (normal_key(part) if keys_are_ours(path) else part,)
    return path


def layer_at(key: str, value: Any, origin: str) -> Layer:
    """Returns a `Layer`, the settings from one source, that only sets one dotted key to a value."""
    path = key_path(key)
    for part in reversed(path):
        value = {part: value}
    return Layer(value, origin, key=path)


def merge_layers(layers: list[Layer]) -> dict[str, Any]:
    """Merges a config with its overrides, and returns the result. Later sources of settings win over earlier ones."""
    first, *overrides = layers
    data = merge({}, first.data)
    # An override of either env count replaces the config's. Two overrides are both kept, and so are refused.
    for layer in overrides:
        for key, value in layer.data.items():
            if value is not None:
                data.pop(_OTHER_ENV_COUNT.get(normal_key(key)), None)
    for layer in overrides:
        _refuse_key_inside_value(layer, data)
        data = merge(data, layer.data)
    return data


def _refuse_key_inside_value(layer: Layer, data: Any) -> None:
    """Raises ConfigError if a dotted key leads into a list or a user's model, which it would replace whole."""
    for length in range(1, len(layer.key)):
        path = layer.key[:length]
        data = data.get(path[-1]) if _is_mapping(data) else None
        if isinstance(data, list | tuple):
            raise ConfigError(f"{layer.origin}: {dotted(path)} is a list; give all of it, as in {dotted(path)}=[...]")
        if inside_policy(path) == ("model",) and isinstance(data, str) and data:
            raise ConfigError(
                f"{layer.origin}: it sets the default network, but the model is {data}; change that model"
            )


def merge(base: Any, update: Any, path: KeyPath = (), *, inherited: bool = False) -> Any:
    """Returns the settings `base` with `update` put over them. Mappings are merged, and other values are replaced.

    `path` is the keys that lead to both from the root of the config. Neither is changed. A key that `update` gives as
    None stays None. Switching a section on, as `evaluation: true` does, keeps that section's settings.

    `inherited` says that `base` only supplies defaults, as a stored run does when it is resumed. Then a whole schedule,
    optimizer or space replaces the inherited one, and an inherited setting that conflicts with a given one is dropped.
    """
    base = given_in(base)
    update = _long_form(given_in(update), path)
    if path in _SWITCHES and isinstance(base, dict) and read_switch(update):
        return base
    if not _is_mapping(update) or not (keys_are_ours(path) or type(update) is dict):
        return update
    if inside_policy(path) == _OPTIMIZER and isinstance(base, str):  # so that an override can add kwargs to a name
        base = {"name": base}

    is_replaced = not _is_mapping(base) or (inherited and is_one_value(update, path))
    merged = {} if is_replaced else dict(base)
    items = [(normal_key(key) if keys_are_ours(path) else key, value) for key, value in update.items()]
    for key in _conflicting_keys(dict(items), path, inherited):
        merged.pop(key, None)
    for key, value in items:
        merged[key] = merge(merged.get(key), value, (*path, key), inherited=inherited)
    return merged


def is_one_value(settings: Mapping[str, Any], path: KeyPath) -> bool:
    """Returns whether a mapping is one setting, such as a space or a schedule, to be replaced whole and not merged.

    `path` is the keys that lead to the mapping from the root of the config.
    """
    path = inside_policy(path)
    is_schedule = len(path) == 2 and path[0] == "algorithm" and "start" in settings and "end" in settings
    is_optimizer = path == _OPTIMIZER and "name" in settings
    return is_schedule or is_optimizer or (len(path) == 1 and path[0] in SPACE_KEYS)


def _long_form(value: Any, path: KeyPath) -> Any:
    if inside_policy(path) == _ALGORITHM and isinstance(value, str):
        return {"name": value}
    if path in _SHORT_FORMS and isinstance(value, str | os.PathLike) and str(value).strip():
        return {_SHORT_FORMS[path]: value}
    return value


def _conflicting_keys(update: dict[str, Any], path: KeyPath, inherited: bool) -> Iterator[str]:
    """Yields the keys of earlier settings that a merge must drop, because they conflict with those in `update`."""
    others = _OTHER_INTERVAL if path == ("evaluation",) else _OTHER_ENV_COUNT if inherited and not path else {}
    for key, other in others.items():
        if update.get(key) is not None and other not in update:
            yield other
    is_algorithm = inherited and inside_policy(path) == _ALGORITHM
    if is_algorithm and "learning_rate" not in update and has_own_learning_rate(update.get("optimizer")):
        yield "learning_rate"


def _is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) and not is_space(value)
