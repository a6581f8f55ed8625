"""Sends env factories to this process's own children, with what they use from the user's script."""

from __future__ import annotations

import io
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    """Notes the script's functions and classes, which cloudpickle sends by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_script: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type) and value.__module__ == "__main__":
            name = value.__qualname__
            if getattr(sys.modules["__main__"], name, None) is value:
                self.from_script[name] = value
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    pickler.dump(dict(pickler.from_script))  # only references to what has just been written
    return file.getvalue()


def loads(pickled: bytes) -> Any:
    """Puts the script's functions and classes into `__main__`, where `pickle` and `multiprocessing` look for them."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    value = unpickler.load()
    vars(sys.modules["__main__"]).update(unpickler.load())
    return value
