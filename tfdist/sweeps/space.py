"""A sweep's space: its dimensions, checked before any trial, and the config of each point in it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.config.inheriting import MACHINE_KEYS
from tfdist.config.layers import merge_layers, validate
from tfdist.config.reading import Layer, key_path, layer_at
from tfdist.config.schema import Config
from tfdist.config.sweep import Range
from tfdist.config.writing import given_in, plain
from tfdist.envs.factories import EnvFactory
from tfdist.errors import ConfigError

Point = Mapping[str, Any]
"""Settings by their dotted keys."""

_FIXED_KEYS = (*MACHINE_KEYS, "seed", "sweep", "evaluation", "envs", "observation_space", "action_space")
"""All trials share one cluster, and are scored alike."""


class Space:
    def __init__(self, config: Config) -> None:
        assert config.sweep
        self._base = {key: value for key, value in given_in(config).items() if key != "sweep"}
        self.dimensions: dict[str, Range | list[Any]] = config.sweep.space
        self._first = {
            key: given[0] if isinstance(given, list) else given.low for key, given in self.dimensions.items()
        }
        for key in self.dimensions:
            if key_path(key)[0] in _FIXED_KEYS:
                raise ConfigError(f"sweep.space: {key} must be the same in every trial; set it outside the sweep")
        self.whole_keys = {key for key, given in self.dimensions.items() if self._is_whole(key, given)}
        """Those of the ranges that hold only whole numbers."""
        self._first |= {key: int(self._first[key]) for key in self.whole_keys}
        for key, given in self.dimensions.items():
            for value in given if isinstance(given, list) else self._examples(key, given):
                self._refuse_unsuited(key, self.config_at({**self._first, key: value}), config)

    def config_at(self, point: Point, directory: Path | None = None) -> Config:
        layers = [Layer(self._base, "config"), *(layer_at(key, value, "sweep.space") for key, value in point.items())]
        layers.append(Layer({"directory": directory, "progress": False}, "sweep"))
        return validate(Config, merge_layers(layers), layers)

    def _is_whole(self, key: str, given: Range | list[Any]) -> bool:
        """If its ends are, and the setting takes no fraction. Only its ends can tell for an argument of the env's."""
        if isinstance(given, list) or any(number % 1 for number in (given.low, given.high, given.step or 1)):
            return False
        if "kwargs" in key or given.step:
            return True
        try:
            self.config_at({**self._first, key: given.low + 0.5})
        except ConfigError:
            return True
        return False

    def _examples(self, key: str, given: Range) -> list[float]:
        if key in self.whole_keys:
            return [int(given.low), int(given.high)]
        return [given.low, given.high, given.low + (given.step or (given.high - given.low) / math.pi)]

    @staticmethod
    def _refuse_unsuited(key: str, trial: Config, base: Config) -> None:
        if trial.source != base.source:
            raise ConfigError(f"sweep.space: with {key}, trials would learn from both {base.source} and {trial.source}")
        is_about_the_env = key_path(key)[0].startswith("env") or key_path(key)[0] in ("vector_env", "restart_on")
        if is_about_the_env and any(factory.to_text() is None for factory in EnvFactory.by_job(trial).values()):
            raise ConfigError(f"sweep.space: {key} changes the env, so name that as an id or as module:callable")

    def labels(self, key: str) -> list[Any]:
        """A list's values as Optuna can store them."""
        values = map(plain, self.dimensions[key])
        return [value if isinstance(value, bool | int | float | str | None) else json.dumps(value) for value in values]

    def point(self, parameters: Mapping[str, Any]) -> Point:
        """The reverse, for all of a trial's."""
        return {
            key: given[self.labels(key).index(parameters[key])] if isinstance(given, list) else parameters[key]
            for key, given in self.dimensions.items()
            if key in parameters
        }
