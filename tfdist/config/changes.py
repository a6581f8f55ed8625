"""How a run's settings differ from those that trained its weights. All of it works on plain data."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfdist.config.algorithms import BUILT_IN
from tfdist.config.inheriting import MACHINE_KEYS, is_one_value
from tfdist.config.reading import KeyPath, keys_are_ours
from tfdist.config.secrets import are_alike, withhold

_NOT_COMPARED = ("directory", "progress", "warm_start")


@dataclass(frozen=True)
class Change:
    setting: str
    old: Any
    new: Any

    @property
    def affects_learning(self) -> bool:
        """Other than by when it stops, and what it saves."""
        return self.setting.partition(".")[0] not in (*MACHINE_KEYS, "steps", "stop_at_return", "checkpoints")

    def __str__(self) -> str:
        return f"{self.setting} from {_shown(self.old)} to {_shown(self.new)}"


def listed(changes: Sequence[Change]) -> str:
    return "; ".join(map(str, changes))


def _shown(value: Any) -> str:
    return f"{value if isinstance(value, str) else json.dumps(value):.200}"


def find_changes(old: Any, new: Any, given: Any) -> Iterator[Change]:
    """Yields each setting that differs. Secrets are not compared, and no `Change` holds one.

    `given` is the part of `new` that was set. A setting that is newer than `old` has changed only if it was set.
    """
    return _changes(withhold(old), withhold(new), given, ())


def _changes(old: Any, new: Any, given: Any, path: KeyPath) -> Iterator[Change]:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)) or is_one_value(new, path):
        if not are_alike(old, new):
            yield Change(".".join(path), old, new)
        return
    given = given if isinstance(given, Mapping) else {}
    for key in {**old, **new}:
        is_known = key in old or key in given or not keys_are_ours(path)
        if is_known and (path or key not in _NOT_COMPARED):
            yield from _changes(old.get(key), new.get(key), given.get(key), (*path, key))


def changes_of_meaning(old: Mapping[str, Any], new: Mapping[str, Any], value_scale: bool) -> list[Change]:
    """Those under which the same weights would compute something else. With `value_scale`, so would the values."""
    before, after = _meaning(old), _meaning(new)
    keys = [key for key in before if key in after and (value_scale or key != "algorithm.normalize_rewards")]
    return [Change(key, before[key], after[key]) for key in keys if before[key] != after[key]]


def _meaning(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What the settings alone do not tell is left out."""
    algorithm, model = settings.get("algorithm", {}), settings.get("model")
    meaning = {}
    if "normalize_observations" in algorithm:
        normalizes = algorithm["normalize_observations"]
        meaning["algorithm.normalize_observations"] = isinstance(model, Mapping) if normalizes is None else normalizes
    meaning["algorithm.central_critic"] = algorithm.get("central_critic", False)
    if "normalize_rewards" in algorithm:
        meaning["algorithm.normalize_rewards"] = algorithm["normalize_rewards"]
    if not isinstance(model, Mapping):
        return meaning
    if "dueling" in algorithm:
        meaning["algorithm.dueling"] = algorithm["dueling"]
    if activation := model.get("activation") or _default_activation(algorithm):
        meaning["model.activation"] = activation
    if model.get("hidden") is not None:
        meaning["model.hidden"] = model["hidden"]
    meaning["model.memory"] = model.get("memory")
    if model.get("memory"):
        meaning["model.memory_size"] = model.get("memory_size")
    return meaning


def _default_activation(algorithm: Mapping[str, Any]) -> str | None:
    if "replay_steps" in algorithm and algorithm["name"] in BUILT_IN:
        return "relu"
    return "tanh" if algorithm.get("name") in BUILT_IN else None
