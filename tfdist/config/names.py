"""From the `module:name` that a config holds to the Python object, and back."""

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
    """Finds what `module:name` or `module:Class.name` refers to."""
    module, _, path = reference.partition(":")
    found = import_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ImportError(f"{module} has no {path!r}; {suggestion(name, public[:40])}")
        found = getattr(found, name)
    return found


def describe(value: Any) -> str:
    """A name for a Python object in a config, which stays the same from one process to the next."""
    if isinstance(value, str):
        return value
    value = getattr(value, "func", value)  # a functools.partial
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
