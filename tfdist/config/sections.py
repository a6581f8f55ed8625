"""The groups of settings inside a config, each with its type, default and meaning."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from tfdist.config.data import DataSettings, DeploymentSettings
from tfdist.config.values import Address, Count, Listed, Positive, Real, Section, Whole, Word, normal_key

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
    """The wrapper: a class in `gymnasium.wrappers`, `module:callable`, or in Python the callable itself."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """The wrapper's keyword arguments."""


Wrapper = Annotated[
    WrapperSettings, BeforeValidator(lambda v: v if isinstance(v, Mapping | WrapperSettings) else {"name": v})
]


class ModelSettings(Section):
    """The settings of the network that tfdist builds when the user gives no model."""

    hidden: Annotated[tuple[Count, ...], Listed] | None = None
    """The widths of the hidden layers. The default follows the algorithm, and is no layer after a CNN."""
    activation: Annotated[Literal["tanh", "relu", "elu", "gelu", "silu"], Word] | None = None
    """The activation function of the hidden layers. The default follows the algorithm."""
    initial_log_std: Real = 0.0
    """The initial log standard deviation of Box actions, in units of half their range."""
    memory: Annotated[Literal["gru", "lstm"], Word] | None = None
    """The kind of recurrent cell that gives the policy a memory. It has none unless set."""
    memory_size: Count = 64
    """The number of units in the recurrent cell."""


def read_model(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ModelSettings.model_validate(value)
    if isinstance(value, ModelSettings) or callable(value) or (isinstance(value, str) and ":" in value):
        return value
    if isinstance(value, str | os.PathLike) and os.fspath(value).endswith(".keras"):
        return os.fspath(value)
    raise ValueError(f"expected settings such as {{hidden: [64, 64]}}, or module:callable, but got {value!r}")


def normalizes_observations(setting: bool | None, model: object, *, own_loop: bool = False) -> bool:
    """Returns whether a run normalises observations, given its `algorithm.normalize_observations` and its `model`.

    If that setting is None, the answer is true only for the default network outside a user's own training loop. A
    user's model may scale its inputs itself, and must act alone as the policy does. `model` may be stored plain data.
    """
    if setting is not None:
        return setting
    return isinstance(model, ModelSettings | Mapping) and not own_loop


def _opponent(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value).strip()):
        raise ValueError(f"expected random, or the path of a run or a checkpoint, but got {value!r:.100}")
    return "random" if text.lower() == "random" else text


USUAL_EPISODES = 10


class EvaluationSettings(Section):
    every_episodes: Count | None = None
    """Evaluate each time the workers together finish this many more episodes."""
    every_steps: Count | None = None
    """The training steps between evaluations. By default a run has ten evaluations, or fewer if its env is slow."""
    episodes: Count | None = None
    """The episodes in each evaluation. By default 10, or more against opponents or when the final score is cheap."""
    seed: Whole | None = None
    """The seed of the fixed episodes that every evaluation plays. The default is the run's `seed`."""
    deterministic: bool | None = None
    """Score, serve and export the likeliest actions. By default true, but false in self-play or if sampling wins."""
    env: Env | None = None
    """A held-out env to evaluate in, with the same spaces. The training env is used unless set."""
    env_kwargs: dict[str, Any] | None = None
    """The evaluation env's arguments. They go over the top-level `env_kwargs`, unless `evaluation.env` is set."""
    env_wrappers: Annotated[tuple[Wrapper, ...], Listed] | None = None
    """The evaluation env's wrappers, in place of the top-level `env_wrappers`. An empty list means none."""
    max_episode_steps: Count | None = None
    """The step limit of evaluation episodes. By default only an endless episode is cut, and its score is not ranked."""
    opponents: Annotated[tuple[Annotated[str, BeforeValidator(_opponent)], ...], Listed] | None = None
    """The opponents in a game's evaluations: `random`, or earlier runs. With `self_play`, the default is `[random]`."""

    keeps_all_wrappers: ClassVar[bool] = False
    """True if evaluation applies every env wrapper, even one that clips rewards. Only older releases' sweeps do."""

    @model_validator(mode="after")
    def _one_interval(self) -> EvaluationSettings:
        if self.every_episodes and self.every_steps:
            raise ValueError("set every_episodes or every_steps, not both; unset one with null")
        return self


class CheckpointSettings(Section):
    every_seconds: Positive = 60.0
    """Save a checkpoint after the first update that ends this many seconds after the last save."""
    every_steps: Count | None = None
    """Also save a checkpoint each time this many more steps are trained on."""
    keep: Count = 3
    """The number of recent checkpoints that are kept, beside the best one."""


class TimeoutSettings(Section):
    env: Positive = 300.0
    """Seconds that making, resetting or stepping one env may take before it counts as hung."""
    close: Positive = 30.0
    """Seconds that closing one env may take before it is cut off."""
    join: Positive = 600.0
    """Seconds that a task waits for another to start, or to come back."""
    lease: Positive = 30.0
    """Seconds that a task may be frozen or out of reach before its work moves to other tasks."""


class ClusterSettings(Section):
    """The addresses of a cluster's tasks, as in a `tf.train.ClusterSpec`. The chief starts any job that is left out."""

    chief: Annotated[Addresses, Field(max_length=1)] | None = None
    """The HOST:PORT where the chief listens."""
    ps: Addresses | None = None
    """The HOST:PORT where each parameter server listens."""
    worker: Addresses | None = None
    """The HOST:PORT of each worker task. An empty list means that workers join as they come."""
    evaluator: Annotated[Addresses, Field(max_length=1)] | None = None
    """The HOST:PORT of the evaluator task."""
    learner: Addresses | None = None
    """The HOST:PORT of each task that shares the updates. Their ports take no token, so they need `security.open`."""


class SecuritySettings(Section):
    """The settings of a run's token and TLS. Unless `open`, calls need the token, and remote calls are encrypted."""

    open: bool = False
    """Turn off the token and encryption, so anyone who connects can act as you. The ps is then plain TensorFlow."""
    token_file: Path | None = None
    """The file with the run's access token. The default is TFDIST_TOKEN, or `~/.tfdist/token`, made on first use."""
    tls_certificate: Path | None = None
    """The chief's certificate chain, as PEM; with `mutual_tls`, each task's own."""
    tls_key: Path | None = None
    """The file with the private key of `tls_certificate`."""
    tls_ca: Path | None = None
    """The file of the certificate authority that the other end is checked against. By default `tls_certificate`."""
    mutual_tls: bool = False
    """Require a TLS certificate from every caller, as well as from the server."""

    @field_validator("tls_certificate", "tls_key", "tls_ca", mode="before")
    @classmethod
    def _refuse_contents(cls, value: Any) -> Any:
        if "-----BEGIN" in str(value):  # a later error would show a private key as the name of a missing file
            raise ValueError("expected the path of a PEM file, but got the file's text")
        return value

    @model_validator(mode="after")
    def _open_stands_alone(self) -> SecuritySettings:
        if self.open and (others := [name for name, value in self if value and name != "open"]):
            raise ValueError(f"open turns off the token and TLS, so it cannot go with {others[0]}; unset one of them")
        return self

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_certificate or self.tls_key or self.tls_ca)


class Range(Section):
    """The range of numbers that a sweep searches for one setting."""

    low: Real
    """The lowest value that a trial may get."""
    high: Real
    """The highest value that a trial may get."""
    log: bool = False
    """Draw values on a logarithmic scale."""
    step: Positive | None = None
    """Draw only the values `low`, `low + step` and so on."""

    @model_validator(mode="after")
    def _check(self) -> Range:
        if self.low >= self.high:
            raise ValueError("low must be below high; for one value, write a list of it")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("with log, low must be above 0, and there can be no step")
        return self


class OptunaChoice(Section):
    """The name and the arguments of an Optuna sampler or pruner."""

    name: str
    kwargs: dict[str, Any] = Field(default_factory=dict)


def _choice(value: Any) -> Any:
    return value if isinstance(value, Mapping | OptunaChoice) else {"name": "none" if value is False else value}


class SweepSettings(Section):
    trials: Annotated[Count, Field(le=100_000)] = 20
    """The number of combinations of settings that the search tries."""
    seeds_per_trial: Annotated[Count, Field(le=1000)] = 1
    """The number of seeds that each trial is trained on. The trial's score is the mean of their scores."""
    seeds: Annotated[Count, Field(le=1000)] = 3
    """The number of fresh seeds on which the best settings are run. With no `space`, the config itself is run."""
    space: dict[str, Any] = Field(default_factory=dict)
    """The settings to search, each with a list of values or `{low: ..., high: ..., log: ..., step: ...}`."""
    sampler: Annotated[OptunaChoice, BeforeValidator(_choice)] = OptunaChoice(name="tpe")
    """The Optuna sampler, by name or as a mapping. Unless set, `tpe`, or each combination once if `trials` allows."""
    pruner: Annotated[OptunaChoice, BeforeValidator(_choice)] = OptunaChoice(name="median")
    """The Optuna pruner that stops poor trials early. Unless set, `median`, or `none` if trials have several seeds."""

    @field_validator("space", mode="before")
    @classmethod
    def _read_space(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        found = dict(_dimensions(value, ""))
        ranges = {key: given for key, given in found.items() if not isinstance(given, list)}
        return found | TypeAdapter(dict[str, Range]).validate_python(ranges)


def _dimensions(space: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields each searched setting's dotted key with its list or range, also where the space is written nested."""
    for name, given in space.items():
        key = f"{prefix}{str(name).strip()}"
        if isinstance(given, list | tuple) and given:
            yield key, list(given)
        elif isinstance(given, Range) or (isinstance(given, Mapping) and {"low", "high"} & set(map(normal_key, given))):
            yield key, given
        elif isinstance(given, Mapping):
            yield from _dimensions(given, f"{key}.")
        elif given is not None:
            raise ValueError(f"{key}: expected a list of values, or {{low: ..., high: ...}}, but got {given!r:.100}")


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
