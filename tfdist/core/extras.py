"""Imports a package that only one feature needs."""

from __future__ import annotations

import importlib
from typing import Any

from tfdist.core.errors import ConfigError


def import_extra(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{feature} needs {module.partition('.')[0]} ({error}). Install tfdist with its extra: tfdist[{extra}]."
        ) from None
