"""Converts Gymnasium spaces to plain data and back, for configs, checkpoints and messages between tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Space, Tuple

from tfdist.core.ambiguity import point_advice
from tfdist.core.encoding import NamedChoices, TableRow
from tfdist.core.sets import PaddedSet

_MOST_ELEMENTS = 2**27
_EXPECTED = "expected a Gymnasium space, or one such as {type: Box, low: 0, high: 1, shape: [4]}"

_ENCODED: dict[str, Any] = {"TableRow": TableRow, "NamedChoices": NamedChoices}
"""The space classes that encode a table's raw values, by name. Each is stored as JSON text under `encoding`."""

_KEYS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start", "dtype"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
    "Sequence": ("space", "stack"),
}
"""The keys that each type of space takes in a config, beside `type`. The first is required, except for a Box."""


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
    if isinstance(space, TableRow | NamedChoices):
        return {"type": type(space).__name__, "encoding": space.to_text()}
    if isinstance(space, PaddedSet):
        return {**space_to_json(space.sequence), "capacity": space.capacity, "is_chosen": space.is_chosen}
    if isinstance(space, Sequence):
        return {"type": "Sequence", "space": space_to_json(space.feature_space), "stack": bool(space.stack)}
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, space_to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, MultiDiscrete):
        counts = space.nvec.tolist()
        start = space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": counts, "start": start, "dtype": str(space.dtype)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": list(space.shape)}
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": str(space.dtype)}


class TooLarge(ValueError):
    """Raised for a Gymnasium space that has more elements than any run could hold."""


def about_size(elements: int) -> str | None:
    """Returns the text "is too large: ..." if a space of `elements` numbers is over the size limit, or else None."""
    if elements <= _MOST_ELEMENTS:
        return None
    return f"is too large: its {elements:,} numbers are over the limit of {_MOST_ELEMENTS:,}; make it smaller"


def _elements(space: Any) -> int:
    """Counts the numbers in one value of a space. The space may be a Gymnasium object or its JSON form."""
    if isinstance(space, Dict | Tuple):
        return sum(map(_elements, space.values() if isinstance(space, Dict) else space))
    if isinstance(space, Space):
        return math.prod(map(int, space.shape or ()))
    kind = str(space["type"]).lower()
    if kind in ("dict", "tuple"):
        return sum(map(_elements, dict(space["spaces"]).values() if kind == "dict" else space["spaces"]))
    if kind == "sequence":
        return _elements(space["space"]) * space.get("capacity", 1)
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
    if data["type"] in _ENCODED:
        return _ENCODED[data["type"]].from_text(data["encoding"])
    kind = str(data["type"]).lower()
    if kind == "dict":
        parts = data["spaces"]
        if isinstance(parts, Mapping):  # which Gymnasium sorts, as it does for the agent's own Dict
            return Dict({key: space_from_json(part) for key, part in parts.items()})
        return Dict([(key, space_from_json(part)) for key, part in parts])
    if kind == "tuple":
        return Tuple([space_from_json(part) for part in data["spaces"]])
    if kind == "sequence":
        sequence = Sequence(space_from_json(data["space"]), stack=data.get("stack", False))
        return PaddedSet(sequence, data["capacity"], data["is_chosen"]) if "capacity" in data else sequence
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
    """Returns the Gymnasium space that a config gives, as a space or as a mapping. Raises ValueError for a mistake."""
    if isinstance(value, Space):
        if problem := about_size(_elements(value)):
            raise TooLarge(f"the space {problem}")
        return value
    data = _checked(value, "")
    try:
        return space_from_json(data)
    except TooLarge:
        raise
    except (AssertionError, AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{_EXPECTED}, but got {value!r:.100} ({error!r:.100})") from None


def _checked(written: Any, where: str) -> dict[str, Any]:
    """Validates a space written in a config, and returns its JSON form. `where` is a prefix for error messages."""
    if not isinstance(written, Mapping):
        raise ValueError(f"{where}{_EXPECTED}, but got {written!r:.100}")
    given = {str(key).strip().lower(): value for key, value in written.items()}
    name = str(given.pop("type", "")).strip()
    if name in _ENCODED:
        return {"type": name, **given}
    kind = next((known for known in _KEYS if known.lower() == name.lower()), None)
    if kind is None:
        raise ValueError(f"{where}{_EXPECTED}; its type must be one of {', '.join(_KEYS)}, but is {name!r:.100}")
    keys = _KEYS[kind]
    if unknown := [key for key in given if key not in keys]:
        raise ValueError(f"{where}unknown key {unknown[0]!r}; a {kind} takes {', '.join(keys)}")
    data = {key: value for key, value in given.items() if value is not None}
    if kind != "Box" and keys[0] not in data:
        raise ValueError(f"{where}a {kind} needs {keys[0]}")
    for key, value in data.items():
        if key == "spaces":
            data[key] = _checked_parts(value, kind, f"{where.replace(': ', '.')}spaces")
        elif key == "space":
            data[key] = _checked(value, f"{where.replace(': ', '.')}space: ")
        elif key == "stack":
            if not isinstance(value, bool):
                raise ValueError(f"{where}stack: expected true or false, but got {value!r:.100}")
        elif key != "dtype":
            data[key] = _numbers(value, f"{where}{key}", is_whole=key not in ("low", "high"))
    return {"type": kind, **data}


def _checked_parts(parts: Any, kind: str, where: str) -> Any:
    is_list = isinstance(parts, list | tuple)
    if kind == "Tuple" and is_list:
        return [_checked(part, f"{where}.{position}: ") for position, part in enumerate(parts)]
    if kind == "Dict" and isinstance(parts, Mapping):
        return {key: _checked(part, f"{where}.{key}: ") for key, part in parts.items()}
    if kind == "Dict" and is_list and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in parts):
        return [(key, _checked(part, f"{where}.{key}: ")) for key, part in parts]
    raise ValueError(f"{where}: expected {'a list of spaces' if kind == 'Tuple' else 'spaces by name'}")


def _numbers(value: Any, where: str, is_whole: bool) -> Any:
    """Reads a number, which may be quoted, or nested lists of numbers."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_numbers(item, where, is_whole) for item in value]
    if isinstance(value, str) and (advice := point_advice(value.strip())):
        raise ValueError(f"{where}: {advice}")
    try:
        number = value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    is_nan = isinstance(number, float) and math.isnan(number)
    if is_nan or (is_whole and (isinstance(number, bool) or number % 1 != 0)):
        raise ValueError(f"{where}: expected a {'whole ' * is_whole}number, but got {value!r:.100}")
    return int(number) if is_whole else number
