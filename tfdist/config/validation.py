"""Validates merged settings, and explains each problem with the file and line, or the argument, that caused it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from tfdist.config import references, secrets
from tfdist.config.algorithms import BUILT_IN, AlgorithmSettings, settings_class
from tfdist.config.merging import Layer
from tfdist.config.policies import PolicySettings, SelfPlaySettings
from tfdist.config.sections import SECTIONS, Range
from tfdist.config.values import Schedule, Section, suggestion
from tfdist.config.walking import KeyPath
from tfdist.core.errors import ConfigError, one_line

S = TypeVar("S", bound=Section)


def validate(
    kind: type[S], data: dict[str, Any], layers: list[Layer], env_is_optional: bool = False, own_loop: bool = False
) -> S:
    """Returns merged settings as a config of the class `kind`, with each `${env:NAME}` read from the environment.

    Raises a `ConfigError` that lists every problem. `layers` are the unmerged sources, such as a file and its
    overrides, from which the error tells where each setting was written. `own_loop` is true for a `Chief`'s config.
    """
    secrets.refuse_withheld(data)
    data, written = references.resolve_settings(data)
    secrets.remember_secrets(data)
    try:
        config = kind.model_validate(data, context={"env_is_optional": env_is_optional, "own_loop": own_loop})
    except ValidationError as error:
        raise ConfigError(secrets.mask("\n".join(_explain(error, kind, data, layers)))) from None
    config._references = references.note_references(config, written)  # type: ignore[attr-defined]
    return config


def _explain(error: ValidationError, kind: type[Section], data: dict[str, Any], layers: list[Layer]) -> Iterator[str]:
    """Yields one line for each validation error: where the setting was written, its key, and what is wrong."""
    for problem in error.errors():
        path = tuple(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            text = f"unknown key; {_hint_for_unknown_key(path, kind.model_fields, data)}"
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
        yield ": ".join(part for part in (one_line(_origin(about, layers)), one_line(".".join(path)), text) if part)


_KEYS_OF_OTHER_LIBRARIES = {
    "lr": "algorithm.learning_rate",
    "gamma": "algorithm.discount",
    "ent_coef": "algorithm.entropy_weight",
    "vf_coef": "algorithm.value_weight",
    "her": "algorithm.hindsight",
    "total_timesteps": "steps",
    "n_envs": "envs",
    "num_envs": "envs",
}


def _hint_for_unknown_key(path: KeyPath, top_keys: Collection[str], data: dict[str, Any]) -> str:
    """Returns advice on which setting the user probably meant by an unknown key."""
    if path[:2] == ("sweep", "space"):
        return suggestion(path[-1], Range.model_fields)
    if path[0] == "policies":
        if len(path) == 3:
            return suggestion(path[-1], PolicySettings.model_fields)
        own = {str(name): settings for name, settings in data["policies"].items()}[path[1]].get("algorithm")
        names_its_own = isinstance(own, dict) and "name" in own
        return _hint_for_unknown_key(path[2:], (), {"algorithm": own} if names_its_own else data)
    name = str(data["algorithm"].get("name") or "ppo") if isinstance(data.get("algorithm"), dict) else "ppo"
    try:
        algorithm = settings_class(name if ":" in name else name.strip().lower())
    except ValueError:
        algorithm = AlgorithmSettings
    sections: dict[str, type[Section]] = {**SECTIONS, "algorithm": algorithm, "self_play": SelfPlaySettings}
    if path[-1] in _KEYS_OF_OTHER_LIBRARIES:
        return f"did you mean {_KEYS_OF_OTHER_LIBRARIES[path[-1]]!r}?"
    if len(path) > 1:
        section = Schedule if path[0] == "algorithm" and len(path) > 2 else sections[path[0]]
        others = [other for other, (kind, _) in BUILT_IN.items() if path[-1] in kind.model_fields]
        if path[0] == "algorithm" and others:
            return f"{name} cannot use it, but these can: {', '.join(others)}"
        if path[-1] in top_keys and path[-1] not in section.model_fields:
            return f"{path[-1]} belongs at the top level"
        return suggestion(path[-1], section.model_fields)
    for key, section in sections.items():
        if path[0] in section.model_fields:
            return f"did you mean '{key}.{path[0]}'?"
    return suggestion(path[0], top_keys)


def _origin(path: KeyPath, layers: list[Layer]) -> str:
    """Returns where a setting was last written, as a file and line or an argument, for an error message.

    `path` is the setting's keys. If the setting was never written, its nearest enclosing section is used.
    """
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
