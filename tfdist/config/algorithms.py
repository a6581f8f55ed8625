"""The settings of the built-in algorithms, apart from their code so that checking them needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from tfdist.config.values import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Scheduled,
    Section,
    import_object,
    normal_key,
    schedule,
    suggestion,
)


class AlgorithmSettings(Section):
    """What every algorithm has."""

    default_policy_lag: ClassVar[int] = 0

    name: str
    """Which algorithm."""
    batch_steps: Count = 2048
    """Steps sampled for each update, rounded up to a multiple of `unroll_steps`."""
    unroll_steps: Count = 128
    """Consecutive steps from one env."""
    learning_rate: Scheduled = schedule(3e-4)
    """Adam's step size."""
    discount: Fraction = 0.99
    """How much a reward one step later is worth."""
    max_gradient_norm: NonNegative = 0.5
    """Gradients are scaled down to this global norm. 0 turns that off."""
    normalize_observations: bool = False
    """Standardise float observations by their running mean and variance, and clip them to 10."""

    @property
    def unrolls(self) -> int:
        """B, the number of unrolls in a batch."""
        return -(-self.batch_steps // self.unroll_steps)


class ActorCriticSettings(AlgorithmSettings):
    value_weight: NonNegative = 0.5
    """The weight of the value loss, which is half the mean squared error."""
    entropy_weight: Scheduled = schedule(0.0)
    """The weight of the entropy bonus."""
    normalize_rewards: bool = False
    """Divide rewards by the running deviation of the discounted return, and clip them to 10."""


class PPOSettings(ActorCriticSettings):
    name: str = "ppo"
    learning_rate: Scheduled = schedule(1e-3, 0.0)
    normalize_rewards: bool = True
    minibatch_steps: Count = 256
    """Steps in each gradient step."""
    epochs: Count = 10
    """Passes over each batch."""
    gae_lambda: Fraction = 0.95
    """GAE's trade between bias (0) and variance (1)."""
    clip: Scheduled = schedule(0.2)
    """How far the probability ratio may leave 1 before its gradient is cut."""
    value_clip: Positive | None = None
    """How far a value may move in one update before its gradient is cut."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""


BUILT_IN: dict[str, tuple[type[AlgorithmSettings], str]] = {"ppo": (PPOSettings, "tfdist.algorithms.ppo:PPO")}


def algorithm_reference(name: str) -> str:
    """Where an algorithm's class is, as `module:Class`."""
    return BUILT_IN[name][1] if name in BUILT_IN else name


def read_algorithm(value: Any) -> AlgorithmSettings:
    """Validates a name, or a mapping with a name, against that algorithm's own settings."""
    if isinstance(value, AlgorithmSettings):
        return value
    given = {normal_key(k): v for k, v in value.items()} if isinstance(value, Mapping) else {"name": value}
    name = given.get("name") or "ppo"
    if not isinstance(name, str):
        raise ValueError(f"expected a name such as ppo, or a mapping with one, but got {name!r}")
    name = name.strip() if ":" in name else name.strip().lower()
    return settings_class(name).model_validate({**given, "name": name})


def settings_class(name: str) -> type[AlgorithmSettings]:
    if name in BUILT_IN:
        return BUILT_IN[name][0]
    if ":" not in name:
        raise ValueError(f"unknown algorithm {name!r}; {suggestion(name, [*BUILT_IN, 'module:Class'])}")
    try:
        settings = getattr(import_object(name), "Settings", None)
    except ImportError as error:
        raise ValueError(f"cannot import {name}: {error}") from None
    if not (isinstance(settings, type) and issubclass(settings, AlgorithmSettings)):
        raise ValueError(f"{name} is not an algorithm; derive it from tfdist.algorithms.Algorithm")
    return settings
