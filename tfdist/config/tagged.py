"""Writes and reads JSON with type tags, so that tuples, arrays, paths and non-string keys come back unchanged."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np


def dumps(value: Any) -> str:
    """Returns plain data as JSON with type tags. Raises TypeError for any other object."""
    return json.dumps(_encode(value))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.ravel().tolist(), value.dtype.str, value.shape]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item) for item in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    raise TypeError(f"{type(value).__name__} is not plain data (numbers, text, lists, dicts or arrays)")


def _decode(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag in ("array", "scalar"):
        array = np.array(content[0], content[1]).reshape(content[2])
        return array if tag == "array" else array[()]
    return {"tuple": tuple, "dict": dict, "path": Path}[tag](content)
