"""Writes settings as plain data and as YAML, and finds the values that YAML cannot hold, such as tuples."""

import contextlib
import inspect
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from tfdist.config import tagged
from tfdist.config.values import Schedule, Section, describe
from tfdist.config.walking import given_in, is_space, keys_are_ours, parts_of
from tfdist.core.ambiguity import argument_advice


def plain(value: Any, given_only: bool = False) -> Any:
    """Returns settings as JSON data, in which a Python object becomes its name. `given_only` leaves out defaults."""
    if isinstance(value, Schedule):
        return value.model_dump()
    if is_space(value):
        from tfdist.core.space_data import space_to_json

        with contextlib.suppress(AttributeError):  # a kind that tfdist has no use for, among the env's arguments
            return space_to_json(value)
    if isinstance(value, Section | Mapping):
        kept = dict(given_in(value) if given_only else value)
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
        """Writes a string as YAML, quoted unless it is a plain word, as Kubernetes would misread `no` or `1:30`."""
        is_word = re.fullmatch(r"[A-Za-z/][\w./-]*", data, re.ASCII) and data.lower() != "null"
        is_word = is_word and argument_advice(data) is None
        is_block = re.fullmatch(r"\w[ -~\n]*\n", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_word else "|" if is_block else '"')


_Representer.add_representer(str, _Representer.represent_str)


def to_yaml(data: Any) -> str:
    """Returns plain data as YAML in which text stays text, whichever version of YAML reads it."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 2**20
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(data, text)
    return text.getvalue()


@dataclass(frozen=True)
class PythonValue:
    """A setting whose Python value config.yaml cannot hold exactly, such as a tuple, an array or a lambda."""

    path: Sequence[str | int]
    written: str
    """The JSON of what config.yaml holds in place of the value."""
    exact: str | None
    """The value as JSON that records its types, or None for an object, which the user must pass again to resume."""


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
        for key, item in (parts_of(value) or {}).items():
            yield from find_python_values(item, (*path, key))
    elif not (inspect.isclass(value) or inspect.isfunction(value)) or is_local_name(plain(value)):
        yield PythonValue(path, json.dumps(plain(value)), None)


def is_local_name(name: str) -> bool:
    """Returns whether a `module:name` cannot be imported elsewhere, as with a lambda or a script's own class."""
    return name.startswith("__main__:") or "<" in name
