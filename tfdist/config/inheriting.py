"""Which stored settings a resumed run keeps, where it is not given them. All of it works on plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfdist.config.layers import ENV_COUNTS, OPTIMIZER, RIVALS
from tfdist.config.optimizers import has_own_learning_rate
from tfdist.config.reading import KeyPath, inside_policy

MACHINE_KEYS = (
    *("workers", "envs_per_worker", "worker_processes", "start_method", "inference", "xla"),
    *("cluster", "security", "timeouts", "metrics_port", "progress", "directory"),
)
"""These say where and how fast a run goes. Every other setting counts as a learning setting."""

OWN_LOOP_ALGORITHM_KEYS = ("name", "batch_steps", "unroll_steps", "central_critic", "normalize_observations")

_BEFORE_THEY_WERE_SETTINGS: dict[str, dict[str, bool]] = {
    **{name: {"clip_rewards": True} for name in ("ppo", "impala")},
    **{name: {"clip_rewards": True, "normalize_rewards": False} for name in ("a2c", "a3c")},
    **{name: {"normalize_rewards": False} for name in ("dqn", "sac", "crossq")},
}


def as_it_ran(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Adds each setting that is newer than the run, and whose default is not what the run did."""
    settings = _with_algorithm_as_it_ran(stored)
    if policies := stored.get("policies"):
        settings["policies"] = {name: own and _with_algorithm_as_it_ran(own) for name, own in policies.items()}
    return settings


def _with_algorithm_as_it_ran(settings: Mapping[str, Any]) -> dict[str, Any]:
    algorithm = settings.get("algorithm")
    if not isinstance(algorithm, Mapping):
        return dict(settings)
    return {**settings, "algorithm": {**_BEFORE_THEY_WERE_SETTINGS.get(algorithm.get("name", ""), {}), **algorithm}}


def learning_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What a config that names the run's `directory` inherits."""
    return {key: value for key, value in stored.items() if key not in (*MACHINE_KEYS, "warm_start", "sweep")}


def portable_settings(stored: Mapping[str, Any], derived: list[str]) -> dict[str, Any]:
    """What a run directory in place of a config gives. `derived` settings were worked out for the last machine."""
    dropped = {"directory", "progress", "cluster", "sweep", *derived}
    if not isinstance(stored.get("env"), str):  # a list of envs sets it, and live agents have no use for it
        dropped.add("envs_per_worker")
    settings = {key: value for key, value in stored.items() if key not in dropped}
    if stored.get("env") is None and stored.get("cluster"):
        settings["cluster"] = {"chief": stored["cluster"].get("chief")}  # where its agents look for it
    return settings


def used_by_own_loop(settings: Mapping[str, Any]) -> dict[str, Any]:
    used = {key: value for key, value in settings.items() if key != "xla"}
    if algorithm := used.get("algorithm"):
        used["algorithm"] = {key: value for key, value in algorithm.items() if key in OWN_LOOP_ALGORITHM_KEYS}
    return used


def is_another_kind_of_run(given: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Then the two sets of settings do not mix, and the directory will refuse the run by name."""
    is_offline = stored.get("algorithm", {}).get("name") in ("bc", "iql")  # then an env is only evaluated in
    if not is_offline and any(
        given.get(key) is not None and stored.get(key) is None for key in ("env", "action_space")
    ):
        return True
    name = given["algorithm"].get("name") if isinstance(given.get("algorithm"), Mapping) else None
    return isinstance(name, str) and name.strip().lower() != stored.get("algorithm", {}).get("name", "").lower()


def fill_in(given: Any, stored: Any, path: KeyPath = ()) -> Any:
    """`given`, and from `stored` whatever it leaves out. A key that is given as null is not left out."""
    is_switched_on = str(given).strip().lower() in ("true", "yes", "on")
    if path in (("evaluation",), ("self_play",)) and isinstance(stored, dict) and is_switched_on:
        return stored
    if inside_policy(path) == OPTIMIZER and isinstance(stored, str):
        stored = {"name": stored}
    if type(given) is not dict or type(stored) is not dict or is_one_value(given, path):
        return given
    filled = {key: value for key, value in stored.items() if given.get(RIVALS.get((*path, key))) is None}
    if inside_policy(path) == ("algorithm",) and has_own_learning_rate(given.get("optimizer")):
        filled.pop("learning_rate", None)
    for key, value in given.items():
        if not path and key in ENV_COUNTS and value is not None and ENV_COUNTS[key] not in given:
            filled.pop(ENV_COUNTS[key], None)
        filled[key] = fill_in(value, stored.get(key), (*path, key))
    return filled


def is_one_value(settings: Mapping[str, Any], path: KeyPath) -> bool:
    """A space, a whole schedule or a named optimizer is a mapping but not a group of settings."""
    path = inside_policy(path)
    is_schedule = len(path) == 2 and path[0] == "algorithm" and "start" in settings and "end" in settings
    is_optimizer = path == OPTIMIZER and "name" in settings
    return is_schedule or is_optimizer or path in (("observation_space",), ("action_space",))
