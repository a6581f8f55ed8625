"""Checks a sweep's search space before any trial runs, and builds the config for each point in that space."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.config.merging import Layer, key_path, layer_at, merge_layers
from tfdist.config.references import given_settings
from tfdist.config.resuming import MACHINE_KEYS
from tfdist.config.schema import Config
from tfdist.config.secrets import has_withheld, withhold
from tfdist.config.sections import Range
from tfdist.config.validation import validate
from tfdist.config.writing import plain
from tfdist.core.errors import ConfigError
from tfdist.envs.factories import EnvFactory
from tfdist.store.files import strict_json
from tfdist.store.migrations import with_defaults_of_0_2

Point = Mapping[str, Any]
"""One trial's values for the searched settings, by their dotted keys."""

_FIXED_KEYS = (*MACHINE_KEYS, "seed", "sweep", "evaluation", "envs", "observation_space", "action_space")
"""The settings that a sweep cannot search, because all trials share one cluster and must be scored alike."""


def _label(value: Any) -> Any:
    return value if isinstance(value, bool | int | float | str | None) else json.dumps(value)


class Space:
    """The settings that a sweep searches, each with its list of values or its range."""

    def __init__(self, config: Config, is_of_0_2: bool = False) -> None:
        assert config.sweep
        self.is_of_0_2 = is_of_0_2
        self._base = {key: value for key, value in given_settings(config).items() if key != "sweep"}
        self.dimensions: dict[str, Range | list[Any]] = config.sweep.space
        self._first = {
            key: given[0] if isinstance(given, list) else given.low for key, given in self.dimensions.items()
        }
        for key in self.dimensions:
            if key_path(key)[0] in _FIXED_KEYS:
                raise ConfigError(f"sweep.space: {key} must be the same in every trial; set it outside the sweep")
        self.whole_keys = {key for key, given in self.dimensions.items() if self._is_whole(key, given)}
        """The keys of the searched ranges that give only whole numbers."""
        self._first |= {key: int(self._first[key]) for key in self.whole_keys}
        for key, given in self.dimensions.items():
            for value in given if isinstance(given, list) else self._examples(key, given):
                self._refuse_unsuited(key, self.config_at({**self._first, key: value}), config)

    def config_at(self, point: Point, directory: Path | None = None) -> Config:
        """Returns the sweep's config with one trial's settings merged in."""
        layers = [Layer(self._base, "config"), *(layer_at(key, value, "sweep.space") for key, value in point.items())]
        layers.append(Layer({"directory": directory, "progress": False}, "sweep"))
        config = validate(Config, merge_layers(layers), layers)
        return with_defaults_of_0_2(config, is_trial=True) if self.is_of_0_2 else config

    def _is_whole(self, key: str, given: Range | list[Any]) -> bool:
        """Returns whether a range should give only integers: its ends are whole, and the setting takes no fraction.

        Nothing validates an env's argument, so for such a setting the ends alone decide.
        """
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
        section = key_path(key)[0]
        is_about_the_env = section.startswith("env") or section in ("vector_env", "restart_on", "elapsed", "info_keys")
        if is_about_the_env and any(factory.to_text() is None for factory in EnvFactory.by_job(trial).values()):
            raise ConfigError(f"sweep.space: {key} changes the env, so name that as an id or as module:callable")

    def labels(self, key: str) -> list[Any]:
        """Returns the listed values of a searched setting, in a form that Optuna can store."""
        return [_label(value) for value in self._stored_values(key)]

    def _stored_values(self, key: str) -> list[Any]:
        """Returns a searched setting's listed values as plain data. A withheld secret is marked with its position."""
        values = plain(withhold({key: self.dimensions[key]})[key])
        return [f"{_label(value)} #{n}" if has_withheld(value) else value for n, value in enumerate(values, 1)]

    def stored(self, point: Point) -> Point:
        """Returns a trial's settings with no secret, so that they can be stored or shown."""
        stored = plain(point)
        for key, given in self.dimensions.items():
            if key in point and isinstance(given, list):
                position = next(position for position, value in enumerate(given) if value is point[key])
                stored[key] = self._stored_values(key)[position]
        return stored

    def parameters(self, stored: Point) -> dict[str, Any]:
        """Converts a trial's settings in sweep.json to Optuna's parameters. Raises ValueError for unknown values."""
        parameters = dict(stored)
        for key, given in self.dimensions.items():
            if key in stored and isinstance(given, list):
                # Release 0.2 stored secrets as they were.
                forms = [strict_json(value) for value in (*self._stored_values(key), *plain(given))]
                parameters[key] = self.labels(key)[forms.index(strict_json(stored[key])) % len(given)]
        return parameters

    def point(self, parameters: Mapping[str, Any]) -> Point:
        """Returns the settings that Optuna's parameters for a trial stand for."""
        return {
            key: given[self.labels(key).index(parameters[key])] if isinstance(given, list) else parameters[key]
            for key, given in self.dimensions.items()
            if key in parameters
        }
