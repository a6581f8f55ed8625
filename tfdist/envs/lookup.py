"""Looks up the envs, wrappers and exception classes that a config names."""

from __future__ import annotations

import builtins
import sys
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from tfdist.config.names import import_module, import_object
from tfdist.config.values import suggestion
from tfdist.core.errors import ConfigError
from tfdist.envs.multiagent.games import find_game


@dataclass(frozen=True)
class OldGymId:
    """Makes an env that a module registers with the old `gym` package."""

    module: str
    id: str

    def __call__(self, **kwargs: Any) -> Any:
        import_module(self.module)
        return import_module("gym").make(self.id, **kwargs)


def _is_in_old_gym(env_id: str) -> bool:
    """Returns True if the old `gym` package is already imported, and has this env id registered."""
    gym = sys.modules.get("gym")
    try:
        return gym is not None and gym.spec(env_id) is not None
    except Exception:  # gym raises its own error classes
        return False


def find_env(name: str) -> Any:
    """Returns the spec or factory that an id, `module:Id` or `module:callable` names. Raises ConfigError if none."""
    module, _, env_id = name.rpartition(":")
    try:
        home = module and import_module(module)  # which may register the id
        if env_id not in gymnasium.registry and not (home and hasattr(home, env_id)):
            env_id = _with_version(env_id)
        if home and env_id not in gymnasium.registry:
            if not hasattr(home, env_id.partition(".")[0]) and _is_in_old_gym(env_id):
                return OldGymId(module, env_id)
            if module == "__main__" and not hasattr(home, env_id.partition(".")[0]):
                raise ConfigError(f"env: {name} lives in a script or notebook; move it into a module, and name that")
            if all(part.isidentifier() for part in env_id.split(".")):
                return import_object(name)
    except ImportError as error:
        raise ConfigError(
            f"env: cannot import {name}: {error}. Install the module, or run from the directory that holds it."
        ) from error
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        if game := find_game(env_id):
            return game
        same = [known for known in gymnasium.registry if known.lower() == env_id.lower()]
        hint = f"Did you mean {same[0]}?" if same else "If a module registers it, write module:Id."
        if module and not same:
            hint = f"Importing {module} does not register it; check the id, and the module."
        if not module and "." in name and name.replace(".", "").isidentifier():
            hint = f"For a class or function, write {':'.join(name.rsplit('.', 1))}."
        if env_id.partition("/")[0] in ("classic", "butterfly", "sisl", "atari"):
            hint = "For one of PettingZoo's, check the id, and install tfdist with its extra: tfdist[pettingzoo]."
        raise ConfigError(f"env: {error} {hint}") from None


def _with_version(env_id: str) -> str:
    """Adds the latest registered version to an env id that has no version, as `gymnasium.make` does."""
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return env_id
    return get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version)


def find_exception(name: Any) -> type[BaseException]:
    """Returns the exception class that an entry of `restart_on` names. Raises ConfigError if there is none."""
    found = name
    if isinstance(name, str):
        try:
            found = import_object(name) if ":" in name else getattr(builtins, name, None)
        except ImportError as error:
            raise ConfigError(f"restart_on: cannot import {name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Exception | SystemExit)):
        raise ConfigError(
            f"restart_on: {name!r} is not an exception. Name a built-in one, such as ConnectionError, or module:Class."
        )
    return found


def find_wrapper(name: Any) -> Any:
    """Returns the wrapper that an entry of `env_wrappers` names. Raises ConfigError if there is none."""
    if callable(name):
        return name
    if not isinstance(name, str):
        raise ConfigError(f"env_wrappers: expected a wrapper's name, but got {name!r}")
    if ":" not in name and name not in gymnasium.wrappers.__all__:
        hint = suggestion(name, gymnasium.wrappers.__all__)
        raise ConfigError(f"env_wrappers: gymnasium.wrappers has no {name!r}; {hint}")
    try:
        return import_object(name if ":" in name else f"gymnasium.wrappers:{name}")
    except ImportError as error:
        raise ConfigError(f"env_wrappers: cannot import {name}: {error}") from error
