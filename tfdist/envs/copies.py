"""Pickles an env instance so that each copy of it is like the original."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import cloudpickle
import gymnasium

from tfdist.core.errors import ConfigError
from tfdist.envs import pickling

_RANDOM_STATE = ("_np_random", "_np_random_seed", "np_random")


def pickled_instance(env: Any) -> bytes:
    """Raises a `ConfigError` that asks for a factory if no faithful copy can be made.

    An env with Gymnasium's `EzPickle` is unpickled by calling its constructor again, which loses every later change.
    So its attributes are copied if they can be. If they cannot, it must be as its constructor makes it.
    """
    with contextlib.suppress(Exception):
        return pickling.dumps(env, by_attributes=True)
    rebuilt: list[Any] = []
    try:
        pickled = pickling.dumps(env, on_rebuilt=rebuilt.append)
        changed = [name for part in rebuilt for name in _changed_attributes(part)]
    except Exception as error:
        raise _refusal(env, _unpicklable_attribute(env), str(error)) from error
    if changed:
        raise _refusal(env, f".{changed[0]}", "it has changed since the env was made, and EzPickle would lose that")
    return pickled


def _refusal(env: Any, attribute: str, cause: str) -> ConfigError:
    kind = type(getattr(env, "unwrapped", env)).__name__
    return ConfigError(
        f"each worker needs its own copy of the env, but {kind}{attribute} cannot be copied ({cause}). Pass a factory "
        f"instead: env=lambda: {kind}(...)"
    )


def _changed_attributes(original: Any) -> list[str]:
    """Lists the attributes in which an env differs from a rebuilt one, apart from those that playing changes."""
    rebuilt = copy.copy(original)
    try:
        own = _fingerprints(original)
        fresh = _fingerprints(rebuilt)
        differing = [name for name in own if own[name] != fresh.get(name, b"") and name not in (*_RANDOM_STATE, "spec")]
        if not differing:
            return []
        with contextlib.suppress(Exception):
            rebuilt.reset()
            rebuilt.step(rebuilt.action_space.sample())
        played = _fingerprints(rebuilt)
        return [name for name in differing if played.get(name, b"") == fresh.get(name, b"")]
    finally:
        with contextlib.suppress(Exception):
            rebuilt.close()


def _fingerprints(env: Any) -> dict[str, Any]:
    """Returns something to compare for each attribute: its pickle, or None if it has none."""
    fingerprints: dict[str, Any] = {}
    for name, value in vars(env).items():
        try:
            # A space keeps a generator of its own once it has been sampled.
            fingerprints[name] = repr(value) if isinstance(value, gymnasium.Space) else cloudpickle.dumps(value)
        except Exception:
            fingerprints[name] = None
    return fingerprints


def _unpicklable_attribute(value: Any, depth: int = 0) -> str:
    for name, attribute in getattr(value, "__dict__", {}).items() if depth < 8 else ():
        try:
            cloudpickle.dumps(attribute)
        except Exception:
            inner = _unpicklable_attribute(attribute, depth + 1)
            return inner if name == "env" and isinstance(value, gymnasium.Wrapper) else f".{name}{inner}"
    return ""
