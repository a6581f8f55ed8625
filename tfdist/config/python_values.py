"""Stores and restores the settings that YAML cannot hold, such as tuples, arrays and Python objects."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfdist.config import tagged
from tfdist.config.values import Section
from tfdist.config.walking import is_space, keys_are_ours
from tfdist.config.writing import plain


@dataclass(frozen=True)
class PythonValue:
    """A setting whose Python value config.yaml cannot hold exactly, such as a tuple, an array or a lambda."""

    path: Sequence[str | int]
    written: str
    """The JSON of what config.yaml holds in place of the value."""
    exact: str | None
    """The value as tagged JSON, or None for an object, which the user must pass again."""


def find_python_values(value: Any, path: Sequence[str | int] = ()) -> Iterator[PythonValue]:
    """Yields each setting in a `Config` that config.yaml cannot hold exactly."""
    parent = tuple(map(str, path[:-1]))
    if not keys_are_ours(parent) and parent != ("policies",):  # an argument of the user's must come back as it was
        exact = None
        with contextlib.suppress(TypeError):
            exact = tagged.dumps(value)
        if exact != tagged.dumps(json.loads(json.dumps(plain(value)))):  # a checkpoint's JSON has only text keys
            yield PythonValue(path, json.dumps(plain(value)), exact)
    elif is_space(value) or isinstance(value, bool | int | float | str | os.PathLike | None):
        return
    elif isinstance(value, Section | Mapping | list | tuple):
        for key, item in _items(value):
            yield from find_python_values(item, (*path, key))
    elif not (inspect.isclass(value) or inspect.isfunction(value)) or is_local_name(plain(value)):
        yield PythonValue(path, json.dumps(plain(value)), None)


def put_back(settings: dict[str, Any], values: Sequence[PythonValue]) -> None:
    """Restores tuples and arrays in settings read from config.yaml. Each object is replaced by its `PythonValue`."""
    for value in values:
        with contextlib.suppress(LookupError, TypeError):  # config.yaml may have been edited since
            parent: Any = settings
            for key in value.path[:-1]:
                parent = parent[key]
            if json.dumps(parent[value.path[-1]]) == value.written:
                parent[value.path[-1]] = value if value.exact is None else tagged.loads(value.exact)


def missing_objects(settings: Any) -> Iterator[PythonValue]:
    """Yields the Python objects that a stored run needs, and that the user has not passed again."""
    if isinstance(settings, PythonValue):
        yield settings
    elif type(settings) in (dict, list):
        for _, item in _items(settings):
            yield from missing_objects(item)


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(enumerate(value) if isinstance(value, list | tuple) else dict(value).items())


def is_local_name(name: str) -> bool:
    """Returns whether a `module:name` cannot be imported elsewhere, as with a lambda or a script's own class."""
    return name.startswith("__main__:") or "<" in name
