"""Finds and visits the values inside nested settings, which may be a `Config` or plain data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tfdist.config.algorithms import AlgorithmSettings
from tfdist.config.values import Section

Location = tuple[Any, ...]
"""The keys and list positions that lead to one value inside nested settings."""
KeyPath = tuple[str, ...]
"""The keys and list positions that lead to one value inside nested settings, all as strings."""

_USER_KEYS = {"env_kwargs", "kwargs", "spaces", "space"}


def keys_are_ours(path: KeyPath) -> bool:
    """Returns whether tfdist defines the keys of the config's mapping at `path`. In `env_kwargs`, the user does."""
    return path != ("policies",) and not _USER_KEYS.intersection(inside_policy(path))


def inside_policy(path: KeyPath) -> KeyPath:
    """Removes a leading `policies.NAME` from a setting's keys, so `policies.red.model` becomes `model`."""
    return path[2:] if path[:1] == ("policies",) and len(path) > 2 else path


def given_in(value: Any) -> Any:
    """Returns a section as a dict of only the settings that were given. Any other value is returned as it is."""
    if not isinstance(value, Section):
        return value
    keys = value.model_fields_set | ({"name"} if isinstance(value, AlgorithmSettings) else set())
    return {key: getattr(value, key) for key in keys}


def is_space(value: Any) -> bool:
    """Returns whether a value is a Gymnasium space, without importing Gymnasium."""
    return any(kind.__module__ == "gymnasium.spaces.space" for kind in type(value).__mro__)


def dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


def value_at(settings: Any, path: Sequence[Any]) -> Any:
    for key in path:
        settings = getattr(settings, key) if isinstance(settings, Section) else settings[key]
    return settings


def leaves(settings: Any, path: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Yields the location and the value of each setting that is not itself a mapping or a list."""
    parts = parts_of(settings)
    if parts is None:
        yield path, settings
        return
    for key, part in parts.items():
        yield from leaves(part, (*path, key))


def map_leaves(settings: Any, change: Callable[[Any, Location], Any], path: Location = ()) -> Any:
    """Returns nested settings with each innermost value replaced by `change(value, location)`."""
    parts = parts_of(settings)
    if parts is None:
        return change(settings, path)
    mapped = {key: map_leaves(part, change, (*path, key)) for key, part in parts.items()}
    changed = {key: part for key, part in mapped.items() if part is not parts[key]}
    if not changed:
        return settings
    if isinstance(settings, Section):
        return settings.model_copy(update=changed)
    if isinstance(settings, Mapping):
        return mapped
    if hasattr(settings, "_make"):  # a named tuple
        return settings._make(mapped.values())
    return (tuple if isinstance(settings, tuple) else list)(mapped.values())


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Returns the items of a section, a mapping or a list by key or position, and None for any other value."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Section | Mapping) and not is_space(value) else None
