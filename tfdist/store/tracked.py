"""Copies the state of optimizers and other objects into named arrays, and back."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.config import tagged
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.store.checkpoints import under
from tfdist.store.trackables import is_object_graph, parts_with_state

if TYPE_CHECKING:
    from tfdist.policy.network import Network
    from tfdist.policy.user_models import Variable


def capture(tracked: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns the state of each object in `tracked`, such as an optimizer, as arrays named `OBJECT/PART`."""
    return {f"{name}/{key}": array for name, value in tracked.items() for key, array in _state(name, value).items()}


def _state(name: str, value: Any) -> Mapping[str, np.ndarray]:
    if "/" in name:
        raise ConfigError(f"track: the name {name!r} may not hold a slash")
    if hasattr(value, "load_state"):
        return value.state()
    if is_object_graph(value):
        return capture(parts_with_state(value))
    if isinstance(value, np.ndarray) and value.dtype != object:
        return {"array": value}
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    if (variables := variables_of(value)) is not None:
        return {str(position): np.asarray(variable.numpy()) for position, variable in enumerate(variables)}
    try:
        if isinstance(value, MutableMapping | list):
            return {"data": np.frombuffer(tagged.dumps(value).encode(), np.uint8)}
        problem = f"a {type(value).__name__} cannot be restored in place"
    except TypeError as error:
        problem = str(error)
    raise ConfigError(
        f"track: {name!r} cannot be saved: {problem}. Track a tf.train.Checkpoint, optimizer, model, variable, array, "
        "NumPy generator, or a dict or list of plain data."
    )


def has_variables(value: object) -> bool:
    return not hasattr(value, "load_state") and (is_object_graph(value) or variables_of(value) is not None)


def require_finite(state: Mapping[str, np.ndarray]) -> None:
    """Raises if an array of the training state holds NaN or infinity, so that it is not saved."""
    for name, array in state.items():
        ends = [array.min(), array.max()] if array.dtype.kind == "f" and array.size else []
        if np.isnan(ends).any() or (array.size > 1 and np.isinf(ends).any()):  # a lone "best so far" may be -inf
            raise TfdistError(f"{name} holds NaN or infinity, so no checkpoint was written; the last one stands")


def variables_of(value: Any) -> list[Variable] | None:
    """Returns the variables of a model or an optimizer, a variable in a list, or None for any other object."""
    if hasattr(value, "assign") and hasattr(value, "numpy"):
        return [value]
    variables = getattr(value, "variables", None)
    return None if variables is None else list(variables() if callable(variables) else variables)


def restore(tracked: Mapping[str, Any], state: Mapping[str, np.ndarray], trainable: Sequence[Variable]) -> None:
    """Restores the objects in `tracked`, such as optimizers, in place from a checkpoint's arrays (`state`).

    An object with no stored arrays is left unchanged. An unbuilt optimizer is built for the variables in `trainable`.
    """
    for name, value in tracked.items():
        if not (own := under(state, f"{name}/")):
            continue
        if hasattr(value, "load_state"):
            value.load_state(own)
        elif is_object_graph(value) and "0" not in own:  # release 0.2 stored only a module's `variables`, by position
            _restore_parts(name, value, own, trainable)
        elif isinstance(value, np.ndarray):
            _check_shapes(name, [value], list(own.values()), "directory")
            value[...] = own["array"]
        elif (variables := variables_of(value)) is not None:
            if len(variables) < len(own) and hasattr(value, "apply_gradients"):
                build_optimizer(value, trainable)
            assign(name, variables_of(value) or [], list(own.values()))
            refresh_layers(value)
        else:
            _restore_data(value, tagged.loads(own["data"].tobytes().decode()))


def build_optimizer(optimizer: Any, variables: Sequence[Variable]) -> None:
    from tfdist.policy.user_models import scope_of

    with scope_of(optimizer):
        optimizer.build(list(variables))


def _restore_parts(name: str, root: object, state: Mapping[str, np.ndarray], trainable: Sequence[Variable]) -> None:
    """Restores the objects inside a `tf.train.Checkpoint`. Raises `ConfigError` if it lacks one that was stored."""
    parts = parts_with_state(root)
    if lacking := sorted({key.partition("/")[0] for key in state} - parts.keys()):
        raise ConfigError(
            f"directory: the {name} in its checkpoint holds {', '.join(lacking):.300}, but this one does not. Make and "
            "build each of its parts before the Chief, or name another directory to start a new run."
        )
    restore(parts, state, trainable)
    refresh_layers(root)


def _restore_data(value: Any, data: Any) -> None:
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = data
    elif isinstance(value, list):
        value[:] = data
    else:
        value.update(data)


def load_weights(network: Network, weights: Sequence[np.ndarray], key: str = "directory") -> None:
    """Puts stored weights into `network`. Call it before tracing, since a traced graph keeps the layers' old caches."""
    assign("model", network.variables, weights, key)
    refresh_layers(network)


def refresh_layers(owner: object) -> None:
    """Makes layers such as `Normalization` recompute what they cache from their weights, as Keras's loading does."""
    seen = set()
    waiting = [owner]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            waiting.extend(item.values())
        elif isinstance(item, list | tuple):
            waiting.extend(item)
        elif item is owner or hasattr(type(item), "trainable_variables"):
            waiting.extend(getattr(item, "__dict__", {}).values())
            # A layer with no weights, such as Keras 3's `Discretization`, would lose what it was loaded with.
            if hasattr(item, "finalize_state") and getattr(item, "weights", None):
                item.finalize_state()


def assign(name: str, variables: Sequence[Variable], arrays: Sequence[np.ndarray], key: str = "directory") -> None:
    _check_shapes(name, variables, arrays, key)
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def _check_shapes(name: str, variables: Sequence[Variable], arrays: Sequence[np.ndarray], key: str) -> None:
    now, stored = ([tuple(item.shape) for item in items] for items in (variables, arrays))
    if now != stored:
        raise ConfigError(
            f"{key}: the {name} in its checkpoint has variables of shapes {stored!s:.300}, but this one has "
            f"{now!s:.300}. Make and build the same {name}, or name another directory to start a new run."
        )
