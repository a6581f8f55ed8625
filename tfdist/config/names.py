"""Imports the Python object that a `module:name` in a config refers to, and gives such a name to an object."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from tfdist.config.values import suggestion


def import_module(name: str) -> Any:
    """Imports a module that a config names. The working directory is importable."""
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def import_object(reference: str) -> Any:
    """Imports and returns the object that `module:name` or `module:Class.name` refers to."""
    module, _, path = reference.partition(":")
    found = import_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ImportError(f"{module} has no {path!r}; {suggestion(name, public[:40])}")
        found = getattr(found, name)
    return found


def describe(value: Any) -> str:
    """Returns the `module:name` of a Python object in a config. The name is the same in every process."""
    if isinstance(value, str):
        return value
    value = getattr(value, "func", value)  # a functools.partial
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
