"""Distributed reinforcement learning for TensorFlow.

result = tfdist.train(env="CartPole-v1", workers=4)
action = result.policy.act(observation)
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfdist.core.errors import ClusterError, ConfigError, EnvError, TfdistError
from tfdist.version import __version__

if TYPE_CHECKING:
    from tfdist import returns
    from tfdist.config.schema import Config
    from tfdist.core.events import Callback, Episode, Evaluation, Result, Saved, Update
    from tfdist.core.experience import Experience
    from tfdist.live.agent.agent import Agent, Decision
    from tfdist.policy.policy import Policy
    from tfdist.store.finding import load_policy
    from tfdist.sweeps.sweep import sweep
    from tfdist.tools.check import check
    from tfdist.tools.evaluate import evaluate
    from tfdist.tools.export import export
    from tfdist.tools.load_model import load_model
    from tfdist.tools.read_weights import read_weights
    from tfdist.training.chief import Chief
    from tfdist.training.loop import train

__all__ = [
    "Agent",
    "Callback",
    "Chief",
    "ClusterError",
    "Config",
    "ConfigError",
    "Decision",
    "EnvError",
    "Episode",
    "Evaluation",
    "Experience",
    "Policy",
    "Result",
    "Saved",
    "TfdistError",
    "Update",
    "__version__",
    "check",
    "evaluate",
    "export",
    "load_model",
    "load_policy",
    "read_weights",
    "returns",
    "sweep",
    "train",
]

# Imported at first use, so that `import tfdist` is quick.
_HOMES = {
    "Agent": "live.agent.agent",
    "Decision": "live.agent.agent",
    "Callback": "core.events",
    "Chief": "training.chief",
    "Config": "config.schema",
    "Episode": "core.events",
    "Evaluation": "core.events",
    "Saved": "core.events",
    "Update": "core.events",
    "check": "tools.check",
    "evaluate": "tools.evaluate",
    "Experience": "core.experience",
    "Policy": "policy.policy",
    "Result": "core.events",
    "export": "tools.export",
    "load_model": "tools.load_model",
    "load_policy": "store.finding",
    "read_weights": "tools.read_weights",
    "sweep": "sweeps.sweep",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name == "returns":
        return importlib.import_module("tfdist.returns")
    if name not in _HOMES:
        raise AttributeError(f"module 'tfdist' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tfdist.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
