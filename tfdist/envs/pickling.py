"""Sends env factories to this process's own children, with what they use from the user's script."""

from __future__ import annotations

import io
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import cloudpickle

from tfdist.config.names import import_module

_LOCKS = {type(threading.Lock()): False, type(threading.RLock()): True}
"""Whether each kind is reentrant."""


class _Pickler(cloudpickle.Pickler):
    """Notes the script's functions and classes, which cloudpickle sends by value."""

    def __init__(self, file: io.BytesIO, by_attributes: bool, on_rebuilt: Callable[[Any], None]) -> None:
        super().__init__(file)
        self._by_attributes = by_attributes
        self._on_rebuilt = on_rebuilt
        self.from_script: dict[str, Any] = {}
        self.latest: object = None

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if type(value) in _LOCKS and _global_name(value):
            return _new_lock, (_LOCKS[type(value)],)  # it guards the threads of one process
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
    return next((name for name, held in vars(sys.modules["__main__"]).items() if held is value), None)


def dumps(
    value: Any,
    imports: Sequence[str] = (),
    by_attributes: bool = False,
    on_rebuilt: Callable[[Any], None] = lambda _: None,
) -> bytes:
    """Pickles a value, with the names of the modules that `loads` must import first.

    With `by_attributes`, an object with Gymnasium's `EzPickle` is pickled as any other is. Otherwise it will be
    rebuilt by its constructor, and is passed to `on_rebuilt`.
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
    """Puts the script's functions and classes into `__main__`, where `pickle` and `multiprocessing` look for them."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    for module in unpickler.load():
        import_module(module)
    value = unpickler.load()
    vars(sys.modules["__main__"]).update(unpickler.load())
    return value
