"""Copies the state of optimizers and other objects into named arrays, and back."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from tfdist.config import tagged
from tfdist.errors import ConfigError


def capture(tracked: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {f"{name}/{key}": array for name, value in tracked.items() for key, array in _state(name, value).items()}


def _state(name: str, value: Any) -> Mapping[str, np.ndarray]:
    if "/" in name:
        raise ConfigError(f"track: the name {name!r} may not hold a slash")
    if hasattr(value, "load_state"):
        return value.state()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return {"array": value}
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    if (variables := _variables(value)) is not None:
        return {str(position): np.asarray(variable.numpy()) for position, variable in enumerate(variables)}
    try:
        if isinstance(value, MutableMapping | list):
            return {"data": np.frombuffer(tagged.dumps(value).encode(), np.uint8)}
        problem = f"a {type(value).__name__} cannot be restored in place"
    except TypeError as error:
        problem = str(error)
    raise ConfigError(
        f"track: {name!r} cannot be saved: {problem}. Track an optimizer, model, variable, array, NumPy generator, "
        "or a dict or list of plain data."
    )


def _variables(value: Any) -> list[Any] | None:
    if hasattr(value, "assign") and hasattr(value, "numpy"):
        return [value]
    variables = getattr(value, "variables", None)
    return None if variables is None else list(variables() if callable(variables) else variables)


def restore(tracked: Mapping[str, Any], state: Mapping[str, np.ndarray], trainable: Sequence[Any]) -> None:
    """An object that the checkpoint lacks is left as it is. An unbuilt optimizer is built for `trainable`."""
    for name, value in tracked.items():
        own = {key.partition("/")[2]: array for key, array in state.items() if key.partition("/")[0] == name}
        if not own:
            continue
        if hasattr(value, "load_state"):
            value.load_state(own)
        elif isinstance(value, np.ndarray):
            _check_shapes(name, [value], list(own.values()))
            value[...] = own["array"]
        elif (variables := _variables(value)) is not None:
            if len(variables) < len(own) and hasattr(value, "apply_gradients"):
                value.build(list(trainable))
            assign(name, _variables(value) or [], list(own.values()))
        else:
            _restore_data(value, tagged.loads(own["data"].tobytes().decode()))


def _restore_data(value: Any, data: Any) -> None:
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = data
    elif isinstance(value, list):
        value[:] = data
    else:
        value.update(data)


def assign(name: str, variables: Sequence[Any], arrays: Sequence[np.ndarray], key: str = "directory") -> None:
    _check_shapes(name, variables, arrays, key)
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def _check_shapes(name: str, variables: Sequence[Any], arrays: Sequence[np.ndarray], key: str = "directory") -> None:
    now, stored = ([tuple(item.shape) for item in items] for items in (variables, arrays))
    if now != stored:
        raise ConfigError(
            f"{key}: the {name} in its checkpoint has variables of shapes {stored!s:.300}, but this one has "
            f"{now!s:.300}. Make and build the same {name}, or name another directory to start a new run."
        )
