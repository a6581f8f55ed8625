"""Converts Gymnasium spaces to plain data and back, for configs, checkpoints and messages between tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

_MOST_ELEMENTS = 2**27


def _bound_to_json(bound: np.ndarray) -> Any:
    """Returns a Box's bound as a list, or as one value if all are equal. Infinity becomes text, since JSON has none."""
    values = [
        str(v) if v in (np.inf, -np.inf) else v
        for v in (bound if (bound != bound.flat[0]).any() else bound.flat[:1]).ravel().tolist()
    ]
    return values[0] if len(values) == 1 else values


def _bound_from_json(bound: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    values = [float(value) if isinstance(value, str) else value for value in np.array(bound, object).flat]
    return np.full(shape, values[0], dtype) if len(values) == 1 else np.array(values, dtype).reshape(shape)


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, space_to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, MultiDiscrete):
        counts, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": counts, "start": start, "dtype": str(space.dtype)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": list(space.shape)}
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": str(space.dtype)}


class TooLarge(ValueError):
    """A space has more elements than any run could hold."""


def about_size(elements: int) -> str | None:
    """Returns the end of an error message if a space with this many numbers is too large, and otherwise None."""
    if elements <= _MOST_ELEMENTS:
        return None
    return f"is too large: its {elements:,} numbers are over the limit of {_MOST_ELEMENTS:,}; make it smaller"


def _elements(space: Any) -> int:
    """Counts the numbers in one member of a space, or of one that is still plain data."""
    if isinstance(space, Dict | Tuple):
        return sum(map(_elements, space.values() if isinstance(space, Dict) else space))
    if isinstance(space, Space):
        return math.prod(map(int, space.shape or ()))
    kind = str(space["type"]).lower()
    if kind in ("dict", "tuple"):
        return sum(map(_elements, dict(space["spaces"]).values() if kind == "dict" else space["spaces"]))
    if kind == "multibinary":
        return math.prod(map(int, np.ravel(space["n"]).tolist()))
    return math.prod(map(int, _box_shape(space))) if kind == "box" else 1


def _box_shape(data: Mapping[str, Any]) -> tuple[int, ...]:
    if "shape" in data:
        return tuple(np.ravel(data["shape"]).tolist())
    return np.shape(data.get("low", 0)) or np.shape(data.get("high", 0))


def space_from_json(data: Mapping[str, Any]) -> Space:
    """Builds a Gymnasium space from plain data. Keys that are left out take their defaults."""
    if problem := about_size(_elements(data)):
        raise TooLarge(f"the space {problem}")
    kind = str(data["type"]).lower()
    if kind == "dict":
        parts = data["spaces"]
        if isinstance(parts, Mapping):  # which Gymnasium sorts, as it does for the agent's own Dict
            return Dict({key: space_from_json(part) for key, part in parts.items()})
        return Dict([(key, space_from_json(part)) for key, part in parts])
    if kind == "tuple":
        return Tuple([space_from_json(part) for part in data["spaces"]])
    if kind == "multibinary":
        return MultiBinary(data["n"])
    dtype = np.dtype(data.get("dtype", "float32" if kind == "box" else "int64"))
    if kind == "discrete":
        space = Discrete(data["n"], start=data.get("start", 0))
        space.dtype = dtype  # the constructor takes no dtype in Gymnasium 1.2
        return space
    if kind == "multidiscrete":
        return MultiDiscrete(data["nvec"], dtype=dtype.type, start=data.get("start"))
    if kind != "box":
        raise ValueError(f"unknown type {data['type']!r}")
    low, high = data.get("low", "-inf"), data.get("high", "inf")
    shape = _box_shape(data)
    return Box(_bound_from_json(low, shape, dtype), _bound_from_json(high, shape, dtype), shape, dtype.type)


def read_space(value: Any) -> Space:
    if isinstance(value, Space):
        if problem := about_size(_elements(value)):
            raise TooLarge(f"the space {problem}")
        return value
    try:
        return space_from_json(value)
    except TooLarge:
        raise
    except (AssertionError, AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(
            "expected a Gymnasium space, or one such as {type: Box, low: 0, high: 1, shape: [4]} or "
            f"{{type: Discrete, n: 3}}, but got {value!r:.100} ({error!r:.100})"
        ) from None
