"""Visits each single value inside settings, whether those are a `Config` or plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfdist.config.values import Section
from tfdist.config.writing import is_space

Location = tuple[Any, ...]
"""The keys, and the positions in lists, that lead to a value."""


def dotted(path: Location) -> str:
    return ".".join(map(str, path))


def value_at(settings: Any, path: Location) -> Any:
    for key in path:
        settings = getattr(settings, key) if isinstance(settings, Section) else settings[key]
    return settings


def leaves(settings: Any, path: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Yields each value that holds no others, with its location."""
    parts = _parts(settings)
    if parts is None:
        yield path, settings
        return
    for key, part in parts.items():
        yield from leaves(part, (*path, key))


def map_leaves(settings: Any, change: Callable[[Any, Location], Any], path: Location = ()) -> Any:
    """Returns the settings with `change` applied to each leaf. A part with no changed leaf is not copied."""
    parts = _parts(settings)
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


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Section | Mapping) and not is_space(value) else None
