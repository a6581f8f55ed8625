"""The settings of a sweep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from tfdist.config.values import Count, Positive, Real, Section, normal_key


class Range(Section):
    low: Real
    """The least value."""
    high: Real
    """The greatest."""
    log: bool = False
    """Draw evenly among the orders of magnitude."""
    step: Positive | None = None
    """Draw only `low`, `low + step` and so on."""

    @model_validator(mode="after")
    def _check(self) -> Range:
        if self.low >= self.high:
            raise ValueError("low must be below high; for one value, write a list of it")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("with log, low must be above 0, and there can be no step")
        return self


class OptunaChoice(Section):
    name: str
    kwargs: dict[str, Any] = Field(default_factory=dict)


def _choice(value: Any) -> Any:
    return value if isinstance(value, Mapping | OptunaChoice) else {"name": "none" if value is False else value}


class SweepSettings(Section):
    trials: Annotated[Count, Field(le=100_000)] = 20
    """How many settings to try."""
    seeds: Annotated[Count, Field(le=1000)] = 3
    """How many fresh seeds the winner is run on. With no `space`, the config itself is."""
    space: dict[str, Any] = Field(default_factory=dict)
    """For each setting to search, a list of values or `{low: ..., high: ..., log: ..., step: ...}`."""
    sampler: Annotated[OptunaChoice, BeforeValidator(_choice)] = OptunaChoice(name="tpe")
    """One of Optuna's, such as `tpe`, `random`, `qmc` or `grid`, or `{name: ..., kwargs: {...}}`."""
    pruner: Annotated[OptunaChoice, BeforeValidator(_choice)] = OptunaChoice(name="median")
    """The same for what stops a poor trial early, such as `median`, `hyperband` or `none`."""

    @field_validator("space", mode="before")
    @classmethod
    def _read_space(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        found = dict(_dimensions(value, ""))
        ranges = {key: given for key, given in found.items() if not isinstance(given, list)}
        return found | TypeAdapter(dict[str, Range]).validate_python(ranges)


def _dimensions(space: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """By dotted keys, though they may be written nested."""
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
