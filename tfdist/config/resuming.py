"""Decides which stored settings a resumed run keeps, and finds the ones that have changed. Settings are plain data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfdist.config.algorithms import BUILT_IN
from tfdist.config.merging import is_one_value
from tfdist.config.references import resolve_text
from tfdist.config.secrets import are_alike, withhold
from tfdist.config.sections import normalizes_observations
from tfdist.config.walking import KeyPath, keys_are_ours

MACHINE_KEYS = (
    *("workers", "envs_per_worker", "worker_processes", "start_method", "inference", "xla", "device", "learners"),
    *("cluster", "security", "timeouts", "metrics_port", "progress", "directory"),
)
"""The settings that only say where and how fast a run goes. Every other setting affects what it learns."""

_NOT_COMPARED = ("directory", "cluster", "progress", "warm_start")
"""The settings that belong to one start of a run. `Agent.local`'s trainer, for one, has a new port each time."""

OWN_LOOP_ALGORITHM_KEYS = ("name", "batch_steps", "unroll_steps", "central_critic", "normalize_observations")
"""The algorithm settings that still apply when the user writes the training loop, with a `Chief`."""


def learning_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a stored run's settings that affect learning. A resumed run inherits these settings."""
    return {key: value for key, value in stored.items() if key not in (*MACHINE_KEYS, "warm_start", "sweep")}


def portable_settings(stored: Mapping[str, Any], derived: list[str]) -> dict[str, Any]:
    """Returns a stored run's settings without those that belong to one machine, so they can serve as a config.

    `derived` lists the keys that tfdist worked out for the last machine, such as `workers`. They are left out too.
    """
    dropped = {"directory", "progress", "cluster", "sweep", *derived}
    if not isinstance(stored.get("env"), str):  # a list of envs sets it, and live agents have no use for it
        dropped.add("envs_per_worker")
    settings = {key: value for key, value in stored.items() if key not in dropped}
    if stored.get("env") is None and stored.get("cluster"):
        settings["cluster"] = {"chief": stored["cluster"].get("chief")}  # where its agents look for it
    return settings


def used_by_own_loop(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without those that a user's own training loop does not use."""
    used = {key: value for key, value in settings.items() if key != "xla"}
    if algorithm := used.get("algorithm"):
        used["algorithm"] = {key: value for key, value in algorithm.items() if key in OWN_LOOP_ALGORITHM_KEYS}
    return used


def algorithm_named_in(given: Mapping[str, Any]) -> str | None:
    """Returns the lower-case name of the algorithm in settings that are not yet validated, if they name one."""
    name = given["algorithm"].get("name") if isinstance(given.get("algorithm"), Mapping) else None
    return resolve_text(name, ("algorithm", "name")).strip().lower() if isinstance(name, str) else None


def is_another_kind_of_run(given: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Returns whether the given settings name another algorithm, or source of experience, than the stored run has."""
    name = algorithm_named_in(given)
    stored_name = stored.get("algorithm", {}).get("name") or ""
    is_offline = stored_name in ("bc", "iql")  # such a run has an env only to be evaluated in
    has_new_source = any(given.get(key) is not None and stored.get(key) is None for key in ("env", "action_space"))
    has_new_algorithm = name is not None and name != stored_name.lower()
    return has_new_algorithm or (has_new_source and not is_offline)


@dataclass(frozen=True)
class Change:
    """One setting that differs between a stored run and a new config, with its old and new values."""

    setting: str
    old: Any
    new: Any

    @property
    def affects_learning(self) -> bool:
        """Returns whether the setting changes what is learned, and not only the speed, the end or the checkpoints."""
        return self.setting.partition(".")[0] not in (
            *MACHINE_KEYS,
            "steps",
            "stop_at_return",
            "baseline",
            "checkpoints",
        )

    def __str__(self) -> str:
        return f"{self.setting} from {_shown(self.old)} to {_shown(self.new)}"


def listed(changes: Sequence[Change]) -> str:
    return "; ".join(map(str, changes))


def _shown(value: Any) -> str:
    return f"{value if isinstance(value, str) else json.dumps(value):.200}"


def find_changes(old: Any, new: Any, given: Any) -> Iterator[Change]:
    """Yields each setting that differs between the configs `old` and `new`. Secrets are not compared or yielded.

    `given` holds the settings of `new` that the user set. A setting that `old` lacks counts only if it is in `given`.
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
    """Returns the changes from `old` to `new` settings that would make the same weights compute something else.

    If `value_scale` is true, changes that affect only the value estimates count too, such as `normalize_rewards`.
    """
    before = _meaning(old)
    after = _meaning(new)
    ignored = () if value_scale else ("algorithm.normalize_rewards", "critic_only")
    keys = [key for key in before if key in after and key not in ignored]
    return [Change(key, before[key], after[key]) for key in keys if before[key] != after[key]]


def _meaning(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide what a network's weights compute, by dotted key, where they are known."""
    algorithm = settings.get("algorithm", {})
    model = settings.get("model")
    meaning: dict[str, Any] = {"critic_only": sorted(settings.get("critic_only") or ())}
    if "normalize_observations" in algorithm:
        setting = algorithm["normalize_observations"]
        meaning["algorithm.normalize_observations"] = normalizes_observations(setting, model)
    meaning["algorithm.central_critic"] = algorithm.get("central_critic", False)
    if "normalize_rewards" in algorithm:
        meaning["algorithm.normalize_rewards"] = algorithm["normalize_rewards"]
    if not isinstance(model, Mapping):
        return meaning
    if "dueling" in algorithm:
        meaning["algorithm.dueling"] = algorithm["dueling"]
    if model.get("activation") or algorithm.get("name") in BUILT_IN:  # the default of any other is not known
        meaning["model.activation"] = model.get("activation") or ("relu" if "replay_steps" in algorithm else "tanh")
    if model.get("hidden") is not None:
        meaning["model.hidden"] = model["hidden"]
    meaning["model.memory"] = model.get("memory")
    if model.get("memory"):
        meaning["model.memory_size"] = model.get("memory_size")
    return meaning
