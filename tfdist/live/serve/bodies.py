"""Converts between JSON and the values of Gymnasium spaces, and describes those values as JSON Schema."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Space, Tuple

from tfdist.core.encoding import NamedChoices, TableRow
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import ArraySpec

Schema = dict[str, Any]


def read_value(space: Space, value: Any, name: str) -> Nest:
    """Returns parsed JSON as an env with this space would give it. The agent then checks its ranges."""
    if isinstance(space, TableRow):
        if not isinstance(value, dict) or any(isinstance(cell, dict) for cell in value.values()):
            raise _unfit(name, "an object with a value for each column", value)
        return value
    if isinstance(space, Dict):
        parts = {str(key): key for key in space.spaces}
        if not isinstance(value, dict) or value.keys() != parts.keys():
            raise _unfit(name, f"an object with the keys {', '.join(parts)}", value)
        return {key: read_value(space[key], value[text], f"{name}.{text}") for text, key in parts.items()}
    if isinstance(space, Tuple):
        if not isinstance(value, list) or len(value) != len(space):
            raise _unfit(name, f"a list of {len(space)} parts", value)
        return tuple(read_value(part, value[i], f"{name}[{i}]") for i, part in enumerate(space.spaces))
    if isinstance(space, Sequence):
        if not isinstance(value, list):
            raise _unfit(name, "a list of items", value)
        return tuple(read_value(space.feature_space, item, f"{name}[{i}]") for i, item in enumerate(value))
    try:
        return ArraySpec(name, space.shape or (), np.dtype(space.dtype)).cast(read_numbers(value, name))[()]
    except ValueError as error:
        raise ConfigError(str(error)) from None


def read_numbers(value: Any, name: str) -> np.ndarray:
    """Returns a number, or nested lists of numbers, as an array."""
    try:
        array = np.array(value)
    except ValueError:
        raise _unfit(name, "lists of equal length", value) from None
    if array.dtype.kind not in "biuf":
        raise _unfit(name, "numbers", value)
    return array


def _unfit(name: str, wanted: str, value: Any) -> ConfigError:
    return ConfigError(f"{name}: expected {wanted}, but got {value!r:.100}")


def as_json(value: Any) -> Any:
    """Returns a NumPy array or number as lists and numbers. This is the `default` of a JSON encoder."""
    return value.tolist()


def schema_of(space: Space) -> Schema:
    """Returns the JSON Schema of a space's values. A Box has no bounds in it, since observations may leave them."""
    if isinstance(space, TableRow):
        return {"type": "object", "properties": {feature.name: {} for feature in space.features}}
    if isinstance(space, Dict):
        return object_of({str(key): schema_of(part) for key, part in space.spaces.items()})
    if isinstance(space, Tuple):
        size = len(space)
        return {"type": "array", "prefixItems": list(map(schema_of, space.spaces)), "minItems": size, "maxItems": size}
    if isinstance(space, Sequence):
        return {"type": "array", "items": schema_of(space.feature_space)}
    if isinstance(space, NamedChoices):
        return {"enum": list(space.names)}
    if isinstance(space, Discrete):
        return {"type": "integer", "minimum": int(space.start), "maximum": int(space.start + space.n - 1)}
    schema: Schema = {"type": "integer", "minimum": 0, "maximum": 1}
    if isinstance(space, Box):
        schema = {"type": "number" if np.issubdtype(space.dtype, np.floating) else "integer"}
    elif isinstance(space, MultiDiscrete):
        schema |= {"minimum": int(space.start.min()), "maximum": int((space.start + space.nvec).max() - 1)}
    for size in reversed(space.shape or ()):
        schema = {"type": "array", "items": schema, "minItems": size, "maxItems": size}
    return schema


def object_of(required: dict[str, Schema], optional: dict[str, Schema] | None = None) -> Schema:
    """Returns the schema of a JSON object that has these keys and no others."""
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def finite_or_none(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
