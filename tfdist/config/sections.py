"""The groups of settings inside a config, each with its type, default and meaning."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tfdist.config.addresses import join_address, split_address
from tfdist.config.data import DataSettings, DeploymentSettings
from tfdist.config.sweep import SweepSettings
from tfdist.config.values import Count, Listed, Positive, Real, Section, Whole, Word

Address = Annotated[str, AfterValidator(lambda text: join_address(*split_address(text)))]
Addresses = Annotated[tuple[Address, ...], Listed]


def _env(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | tuple) and value:
        return [_env(item) for item in value]
    if callable(value) or hasattr(value, "step") or hasattr(value, "entry_point"):
        return value
    raise ValueError(f"expected an env id, module:callable, class, factory or instance, but got {value!r}")


Env = Annotated[Any, BeforeValidator(_env)]


class WrapperSettings(Section):
    name: Any
    """A class in `gymnasium.wrappers`, `module:callable`, or in Python the callable itself."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""


Wrapper = Annotated[
    WrapperSettings, BeforeValidator(lambda v: v if isinstance(v, Mapping | WrapperSettings) else {"name": v})
]


class ModelSettings(Section):
    """The default network."""

    hidden: Annotated[tuple[Count, ...], Listed] | None = None
    """Widths of the hidden layers. The default follows the algorithm, and is none after a CNN."""
    activation: Annotated[Literal["tanh", "relu", "elu", "gelu", "silu"], Word] | None = None
    """Their activation. The default follows the algorithm."""
    initial_log_std: Real = 0.0
    """The first spread of Box actions, in units of half their range."""
    memory: Annotated[Literal["gru", "lstm"], Word] | None = None
    """Makes the policy recurrent."""
    memory_size: Count = 64
    """Units in the recurrent cell."""


def read_model(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ModelSettings.model_validate(value)
    if isinstance(value, ModelSettings) or callable(value) or (isinstance(value, str) and ":" in value):
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value).endswith(".keras"):
        return os.fspath(value)
    raise ValueError(f"expected settings such as {{hidden: [64, 64]}}, or module:callable, but got {value!r}")


def _opponent(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value).strip()):
        raise ValueError(f"expected random, or the path of a run or a checkpoint, but got {value!r:.100}")
    return "random" if text.lower() == "random" else text


USUAL_EPISODES = 10


class EvaluationSettings(Section):
    every_episodes: Count | None = None
    """Evaluate each time the workers together finish this many more episodes."""
    every_steps: Count | None = None
    """Evaluate each time this many more steps are trained on. With neither, ten times a run, or less for a slow env."""
    episodes: Count | None = None
    """Episodes in each evaluation. 10 unless set; more against opponents, and for the final score if they are cheap."""
    seed: Whole | None = None
    """Seeds the fixed scenarios that every evaluation plays. It follows `seed` unless set."""
    deterministic: bool | None = None
    """Score, serve and export the likeliest actions. Unless set, no in self-play, or if sampling scores better."""
    env: Env | None = None
    """A held-out env with the same spaces. The training env unless set."""
    env_kwargs: dict[str, Any] | None = None
    """Merged over the top-level `env_kwargs`, or used alone if `evaluation.env` is set."""
    env_wrappers: Annotated[tuple[Wrapper, ...], Listed] | None = None
    """Used in place of the top-level `env_wrappers`. An empty list means none."""
    max_episode_steps: Count | None = None
    """A horizon to score by. Unless set, an episode is cut only if it seems endless, and that score is not ranked."""
    opponents: Annotated[tuple[Annotated[str, BeforeValidator(_opponent)], ...], Listed] | None = None
    """With several agents, whom to play against: `random`, or runs. `[random]` with `self_play`, unless set."""

    @model_validator(mode="after")
    def _one_interval(self) -> EvaluationSettings:
        if self.every_episodes and self.every_steps:
            raise ValueError("set every_episodes or every_steps, not both; unset one with null")
        return self


class CheckpointSettings(Section):
    every_seconds: Positive = 60.0
    """Save after the first update that ends this long after the last save."""
    every_steps: Count | None = None
    """Also save each time this many more steps are trained on."""
    keep: Count = 3
    """How many recent checkpoints stay, beside the best."""


class TimeoutSettings(Section):
    env: Positive = 300.0
    """Seconds that making, resetting or stepping one env may take before it counts as hung."""
    close: Positive = 30.0
    """Seconds that closing one env may take before it is cut off."""
    join: Positive = 600.0
    """Seconds that a task waits for another to start, or to come back."""
    lease: Positive = 30.0
    """Seconds that a task may be frozen or out of reach before its work moves to others."""


class ClusterSettings(Section):
    """The tasks, as a `tf.train.ClusterSpec` lists them. The chief starts those of a job that is left out."""

    chief: Annotated[Addresses, Field(max_length=1)] | None = None
    """Where the chief listens."""
    ps: Addresses | None = None
    """Where each parameter server listens."""
    worker: Addresses | None = None
    """One entry for each worker task. An empty list means that workers join as they come."""
    evaluator: Annotated[Addresses, Field(max_length=1)] | None = None
    """The evaluator task."""


class SecuritySettings(Section):
    """Every call needs the run's token, and is encrypted when it leaves the machine, unless `open` is set."""

    open: bool = False
    """No token and no encryption, and the ps is a plain TensorFlow server. Whoever reaches it can act as you."""
    token_file: Path | None = None
    """A file that holds the token. Unless set, TFDIST_TOKEN holds it, or else `~/.tfdist/token`, made on first use."""
    tls_certificate: Path | None = None
    """The chief's certificate chain, as PEM; with `mutual_tls`, each task's own."""
    tls_key: Path | None = None
    """Its private key."""
    tls_ca: Path | None = None
    """The authority that signed the other end's certificate. `tls_certificate` itself unless set."""
    mutual_tls: bool = False
    """Every caller must show a certificate too."""

    @model_validator(mode="after")
    def _open_stands_alone(self) -> SecuritySettings:
        if self.open and (others := [name for name, value in self if value and name != "open"]):
            raise ValueError(f"open turns off the token and TLS, so it cannot go with {others[0]}; unset one of them")
        return self

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_certificate or self.tls_key or self.tls_ca)


SECTIONS: dict[str, type[Section]] = {
    "model": ModelSettings,
    "data": DataSettings,
    "deployment": DeploymentSettings,
    "evaluation": EvaluationSettings,
    "sweep": SweepSettings,
    "checkpoints": CheckpointSettings,
    "timeouts": TimeoutSettings,
    "security": SecuritySettings,
    "cluster": ClusterSettings,
    "env_wrappers": WrapperSettings,
}
