"""The settings for envs with several agents."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationInfo, field_validator, model_validator

from tfdist.config.algorithms import AlgorithmSettings, read_algorithm
from tfdist.config.merging import merge
from tfdist.config.sections import ModelSettings, read_model
from tfdist.config.values import Count, Fraction, Listed, Section, normal_key, schedule
from tfdist.config.walking import given_in

if TYPE_CHECKING:
    from tfdist.config.schema import Config

SELF_PLAY_ENTROPY_WEIGHT = schedule(0.15)
"""The default entropy bonus in self-play. With less, training cycles among strategies that can be exploited."""

_SHARED_KEYS = ("batch_steps", "unroll_steps")
_MOST_POLICIES = 64


class PolicySettings(Section):
    agents: Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Listed] = ("*",)
    """The names of the agents that this policy controls. A name may hold the wildcard `*`."""
    algorithm: Any = None
    """Overrides the run's `algorithm` settings for this policy. If it names another algorithm, none are inherited."""
    model: Any = None
    """This policy's model, in place of the run's. Default-network settings that it omits come from the run's."""
    frozen: Path | None = None
    """An earlier run or checkpoint to load this policy from. The policy then acts, but does not learn."""

    @field_validator("algorithm", mode="before")
    @classmethod
    def _read_algorithm(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or not info.context:
            return value
        shared: AlgorithmSettings = info.context["algorithm"]
        value = given_in(value)
        own = {normal_key(key): item for key, item in value.items()} if isinstance(value, Mapping) else {"name": value}
        for key in _SHARED_KEYS:
            if own.pop(key, None) is not None:
                raise ValueError(f"all policies are sampled together, so set {key} in the top-level algorithm")
        whole = merged_algorithm(shared, own)
        return {key: getattr(whole, key) for key, item in own.items() if item is not None}

    @field_validator("model", mode="before")
    @classmethod
    def _read_model(cls, value: Any) -> Any:
        model = None if value is None else read_model(value)
        return model.model_dump(exclude_unset=True) if isinstance(model, ModelSettings) else model

    @model_validator(mode="after")
    def _check(self) -> PolicySettings:
        if not self.agents:
            raise ValueError("`agents` is empty; name some, or remove this policy")
        if self.frozen and (self.algorithm is not None or self.model is not None):
            raise ValueError("a frozen policy comes whole from its run, so it takes no algorithm or model; unset them")
        return self


class SelfPlaySettings(Section):
    past_share: Fraction = 0.5
    """The share of episodes against a past version of the policy. In the rest, the newest version plays all sides."""
    every_steps: Count = 20_000
    """The number of steps between the policy versions that are kept as opponents."""
    keep: Count = 10
    """The number of recent policy versions that are kept as opponents."""


def read_policies(value: Any, algorithm: AlgorithmSettings) -> dict[str, PolicySettings]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected policies by name, such as {{hunters: {{agents: 'hunter_*'}}}}, but got {value!r}")
    if len(value) > _MOST_POLICIES:
        raise ValueError(f"{len(value)} policies are over the limit of {_MOST_POLICIES}; let agents share them")
    given = {}
    for name, settings in value.items():
        if not re.fullmatch(r"[\w-]{1,60}", str(name), re.ASCII):
            raise ValueError(f"the name {name!r:.80} may hold only letters, digits, _ and -; rename it")
        if settings is not None:  # null removes a policy
            given[str(name)] = dict(settings) if isinstance(settings, PolicySettings) else settings
    policies = TypeAdapter(dict[str, PolicySettings]).validate_python(given, context={"algorithm": algorithm})
    if policies and all(policy.frozen for policy in policies.values()):
        raise ValueError("all are frozen, so nothing would learn; use `tfdist evaluate` to play them")
    return policies


def merged_algorithm(shared: AlgorithmSettings, own: Mapping[str, Any]) -> AlgorithmSettings:
    name = str(own.get("name") or shared.name).strip()
    inherited = {key: getattr(shared, key) for key in _SHARED_KEYS}
    if shared.name in (name, name.lower()):
        inherited |= {key: getattr(shared, key) for key in shared.model_fields_set}
    given = {key: item for key, item in own.items() if item is not None}
    return read_algorithm(merge(inherited, {**given, "name": name}, ("algorithm",), inherited=True))


def with_whole_algorithms(config: Config, with_defaults: Callable[[Config], Config] = lambda own: own) -> Config:
    """Returns the config with all the settings filled in for each policy whose algorithm is not the run's.

    They are stored, so that a resume keeps them. `with_defaults` adds the defaults that follow from other settings,
    such as `steps`, to one policy's config.
    """
    whole = {}
    for name, policy in config.policies.items():
        own = config.of_policy(name)
        if own.algorithm.name != config.algorithm.name:
            settings = {key: item for key, item in with_defaults(own).algorithm if key not in _SHARED_KEYS}
            whole[name] = policy.model_copy(update={"algorithm": settings})
    return config.model_copy(update={"policies": config.policies | whole}) if whole else config


def merged_model(shared: Any, own: Any) -> Any:
    if not isinstance(own, Mapping):
        return shared if own is None else own
    return ModelSettings.model_validate(merge(shared, own, ("model",), inherited=True))


def stored_for_policy(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns a run's stored settings, with `algorithm` and `model` changed to those that the policy `name` uses."""
    own = (settings.get("policies") or {}).get(name) or {}
    merged = dict(settings)
    for key in ("algorithm", "model"):
        shared = settings.get(key)
        given = own.get(key)
        if isinstance(shared, Mapping) and isinstance(given, Mapping):
            is_same_kind = given.get("name", shared.get("name")) == shared.get("name")
            merged[key] = merge(shared, given, (key,), inherited=True) if is_same_kind else given
        elif given is not None:
            merged[key] = given
    return merged
