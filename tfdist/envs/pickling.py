"""Pickles env factories and envs for child processes, with the code that they use from the user's main script."""

import contextlib
import copy
import io
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import cloudpickle
import gymnasium

from tfdist.config.values import import_module
from tfdist.core.errors import ConfigError

_IS_REENTRANT_BY_LOCK_TYPE = {type(threading.Lock()): False, type(threading.RLock()): True}
_RANDOM_STATE = ("_np_random", "_np_random_seed", "np_random")


class _Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that records which functions and classes of the user's main script it has pickled."""

    def __init__(self, file: io.BytesIO, by_attributes: bool, on_rebuilt: Callable[[Any], None]) -> None:
        super().__init__(file)
        self._by_attributes = by_attributes
        self._on_rebuilt = on_rebuilt
        self.from_script: dict[str, Any] = {}
        self.latest: object = None

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if type(value) in _IS_REENTRANT_BY_LOCK_TYPE and _global_name(value):
            return _new_lock, (_IS_REENTRANT_BY_LOCK_TYPE[type(value)],)  # each process needs its own
        if getattr(getattr(type(value), "__getstate__", None), "__qualname__", "") == "EzPickle.__getstate__":
            if self._by_attributes:
                return object.__new__, (type(value),), vars(value), None, None, _set_attributes
            self._on_rebuilt(value)
        if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
            name = value.__qualname__
            if getattr(sys.modules["__main__"], name, None) is value:
                self.from_script[name] = value
        return super().reducer_override(value)


def _set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _global_name(value: object) -> str | None:
    """Returns the name of the global variable in the user's main script that holds `value`, or None."""
    return next((name for name, held in vars(sys.modules["__main__"]).items() if held is value), None)


def dumps(
    value: Any,
    imports: Sequence[str] = (),
    by_attributes: bool = False,
    on_rebuilt: Callable[[Any], None] = lambda _: None,
) -> bytes:
    """Pickles a value, together with `imports`, the names of modules to import before it is unpickled.

    An object that uses Gymnasium's `EzPickle` is normally rebuilt by its constructor, and `on_rebuilt` is called with
    each such object. With `by_attributes`, its attributes are pickled instead.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, by_attributes, on_rebuilt)
    pickler.dump(list(imports))
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError) as error:
        if name := _global_name(pickler.latest):
            raise pickle.PicklingError(f"it uses the script's global {name}: {error}") from error
        raise
    pickler.dump(dict(pickler.from_script))  # only references to what has just been written
    return file.getvalue()


def loads(pickled: bytes) -> Any:
    """Unpickles bytes from this module's `dumps`, and adds any code from the user's script to `__main__`.

    An env that uses `pickle` or `multiprocessing` looks for the script's functions and classes there.
    """
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    for module in unpickler.load():
        import_module(module)
    value = unpickler.load()
    vars(sys.modules["__main__"]).update(unpickler.load())
    return value


def pickle_instance(env: Any) -> bytes:
    """Pickles an env instance so that each copy equals the original. Raises ConfigError if that is impossible.

    An env with Gymnasium's `EzPickle` is unpickled by calling its constructor again, which loses every later change.
    So its attributes are copied if they can be. If they cannot, the env must be unchanged since it was made.
    """
    with contextlib.suppress(Exception):
        return dumps(env, by_attributes=True)
    rebuilt: list[Any] = []
    try:
        pickled = dumps(env, on_rebuilt=rebuilt.append)
        changed = [name for part in rebuilt for name in _changed_attributes(part)]
    except Exception as error:
        raise _copy_error(env, _unpicklable_attribute(env), str(error)) from error
    if changed:
        raise _copy_error(env, f".{changed[0]}", "it has changed since the env was made, and EzPickle would lose that")
    return pickled


def _copy_error(env: Any, attribute: str, cause: str) -> ConfigError:
    kind = type(getattr(env, "unwrapped", env)).__name__
    return ConfigError(
        f"each worker needs its own copy of the env, but {kind}{attribute} cannot be copied ({cause}). Pass a factory "
        f"instead: env=lambda: {kind}(...)"
    )


def _changed_attributes(original: Any) -> list[str]:
    """Returns the attributes in which an env differs from a newly made one, except those that a step changes."""
    rebuilt = copy.copy(original)
    try:
        own = _fingerprints(original)
        fresh = _fingerprints(rebuilt)
        differing = [name for name in own if own[name] != fresh.get(name, b"") and name not in (*_RANDOM_STATE, "spec")]
        if not differing:
            return []
        with contextlib.suppress(Exception):
            rebuilt.reset()
            rebuilt.step(rebuilt.action_space.sample())
        played = _fingerprints(rebuilt)
        return [name for name in differing if played.get(name, b"") == fresh.get(name, b"")]
    finally:
        with contextlib.suppress(Exception):
            rebuilt.close()


def _fingerprints(env: Any) -> dict[str, Any]:
    """Returns a comparable value for each attribute of an env: its pickle, or None if it cannot be pickled."""
    fingerprints: dict[str, Any] = {}
    for name, value in vars(env).items():
        try:
            # A space keeps a generator of its own once it has been sampled.
            fingerprints[name] = repr(value) if isinstance(value, gymnasium.Space) else cloudpickle.dumps(value)
        except Exception:
            fingerprints[name] = None
    return fingerprints


def _unpicklable_attribute(value: Any, depth: int = 0) -> str:
    """Returns the path of the first attribute that cannot be pickled, such as `.client.socket`, or an empty string."""
    for name, attribute in getattr(value, "__dict__", {}).items() if depth < 8 else ():
        try:
            cloudpickle.dumps(attribute)
        except Exception:
            inner = _unpicklable_attribute(attribute, depth + 1)
            return inner if name == "env" and isinstance(value, gymnasium.Wrapper) else f".{name}{inner}"
    return ""
