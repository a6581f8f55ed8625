"""Finds and sets an env's attributes and methods through its wrappers, for `set_env` and hindsight replay."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from tfdist.config.values import suggestion
from tfdist.core.errors import ConfigError

# Where Gymnasium's and Gym's wrappers, tfdist's adapters, and TF-Agents' and PettingZoo's keep the env inside them.
_INNER_ENV = ("env", "inner", "_env", "_gym_env", "aec_env")
_MOST_LAYERS = 100


def settable_names(env: object) -> set[str]:
    """Returns the names of the attributes that can be set on an env or on any of its wrappers."""
    return {name for layer in _layers(env) for name in dir(layer) if _can_set(layer, name)}


def set_attribute(env: object, name: str, value: object) -> None:
    """Sets an attribute on the outermost wrapper or env that has it. Raises ConfigError if none has it.

    A plain `setattr` would add the attribute to the first wrapper, and leave the env unchanged.
    """
    for layer in _layers(env):
        if _can_set(layer, name):
            setattr(layer, name, value)
            return
    raise no_such_attribute(name, settable_names(env))


def find_method(env: object, name: str) -> Callable[..., Any] | None:
    """Returns the named method of the outermost wrapper or env that has it, or None."""
    for layer in _layers(env):
        if inspect.getattr_static(layer, name, None) is not None:
            return getattr(layer, name)
    return None


def no_such_attribute(name: str, known: set[str]) -> ConfigError:
    """Returns the error for setting an attribute that the env lacks. It suggests the most similar name in `known`."""
    public = sorted(other for other in known if not other.startswith("_"))
    return ConfigError(
        f"set_env: the env has no attribute or settable property {name!r:.100}. Set it in the env's __init__, or name "
        f"another: {suggestion(name, public)}"
    )


def class_names(thing: object) -> set[str]:
    """Returns the names of an object's class and of its bases, which tell its kind without an import of its library."""
    return {base.__name__ for base in type(thing).__mro__}


def own_attribute(layer: object, name: str) -> Any:
    """Returns an attribute that a wrapper has itself and does not forward, or None if it has none of that name."""
    try:  # reading `__dict__` would make each later access to the object's attributes slower, for good
        return object.__getattribute__(layer, name)
    except AttributeError:
        return None


def _layers(env: object) -> Iterator[object]:
    """Yields an env's wrappers from any supported library, from the outermost inwards, and then the env itself."""
    for _ in range(_MOST_LAYERS):
        yield env
        inner = [found for name in _INNER_ENV if hasattr(found := own_attribute(env, name), "step")]
        if not inner:
            return
        env = inner[0]


def _can_set(layer: object, name: str) -> bool:
    try:
        found = inspect.getattr_static(layer, name)  # since many wrappers forward what they lack
    except AttributeError:
        return False
    if isinstance(found, property):
        return found.fset is not None
    return not (name.startswith("__") or inspect.isroutine(found))
