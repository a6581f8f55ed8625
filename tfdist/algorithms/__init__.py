"""The learning algorithms, one to a file. The names exported here, for writing an algorithm, are provisional."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfdist.algorithms.base import Algorithm
    from tfdist.config.algorithms import AlgorithmSettings
    from tfdist.policy.network import Network

__all__ = ["Algorithm", "AlgorithmSettings", "Network"]

# Imported at first use, so that `tfdist.returns` needs no TensorFlow.
_HOMES = {"Algorithm": "algorithms.base", "AlgorithmSettings": "config.algorithms", "Network": "policy.network"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfdist.algorithms' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfdist.{_HOMES[name]}"), name)
