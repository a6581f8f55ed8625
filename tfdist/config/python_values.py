"""The settings that YAML cannot hold: data such as tuples and arrays, and Python objects, which it only names."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfdist.config import tagged
from tfdist.config.reading import keys_are_ours
from tfdist.config.values import Section
from tfdist.config.writing import is_space, plain

Location = Sequence[str | int]

_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_<][\w.<>]*")


@dataclass(frozen=True)
class PythonValue:
    path: Location
    written: str
    """What config.yaml holds in its place, as JSON."""
    exact: str | None
    """The value as tagged JSON. None for an object, which must be passed again."""


def find_python_values(value: Any, path: Location = ()) -> Iterator[PythonValue]:
    """Searches a `Config`."""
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
    elif not (inspect.isclass(value) or inspect.isfunction(value)) or _is_local(plain(value)):
        yield PythonValue(path, json.dumps(plain(value)), None)


def guess_python_values(settings: Mapping[str, Any], env_text: str | None) -> Iterator[PythonValue]:
    """For a run of release 0.1, which listed none. It stored `env_text` if names and data could make its env."""
    exact_kwargs = tagged.loads(env_text)["kwargs"] if env_text else {}
    for key, written in settings.get("env_kwargs", {}).items():
        if key in exact_kwargs and plain(exact_kwargs[key]) == written:
            yield PythonValue(("env_kwargs", key), json.dumps(written), tagged.dumps(exact_kwargs[key]))
    for path, name in _names_in(settings, ()):
        if path[0] in ("env", "env_kwargs", "env_wrappers", "evaluation"):
            is_object = env_text is None or _is_local(name)
        else:
            may_be_object = path in (("model",), ("algorithm", "optimizer"), ("algorithm", "extra_loss"))
            is_object = may_be_object and (_is_local(name) or name.startswith(("keras.", "tf_keras.")))
        if is_object:
            yield PythonValue(path, json.dumps(name), None)


def put_back(settings: dict[str, Any], values: Sequence[PythonValue]) -> None:
    """Restores data in place, and leaves each object's `PythonValue` where the object was."""
    for value in values:
        with contextlib.suppress(LookupError, TypeError):  # config.yaml may have been edited since
            parent: Any = settings
            for key in value.path[:-1]:
                parent = parent[key]
            if json.dumps(parent[value.path[-1]]) == value.written:
                parent[value.path[-1]] = value if value.exact is None else tagged.loads(value.exact)


def missing_objects(settings: Any) -> Iterator[PythonValue]:
    """Those that `put_back` left, and that nothing has replaced."""
    if isinstance(settings, PythonValue):
        yield settings
    elif type(settings) in (dict, list):
        for _, item in _items(settings):
            yield from missing_objects(item)


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(enumerate(value) if isinstance(value, list | tuple) else dict(value).items())


def _names_in(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], str]]:
    if isinstance(value, Mapping | list):
        for key, item in _items(value):
            yield from _names_in(item, (*path, key))
    elif isinstance(value, str) and _NAME.fullmatch(value):
        yield path, value


def _is_local(name: str) -> bool:
    return name.startswith("__main__:") or "<" in name
