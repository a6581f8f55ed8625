"""Finds an env's action mask."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Spaces
from tfdist.envs.info import Info
from tfdist.envs.wrappers import layers


def find_mask(observation: Nest, info: Info | None, method: Callable[[], Nest] | None) -> Nest:
    """Returns the action mask from `info`, from the observation or from the env's `action_masks`, or else None."""
    for holder in (info, observation):
        if isinstance(holder, Mapping) and "action_mask" in holder:
            return holder["action_mask"]
    return method() if callable(method) else method


def unusable_mask(giver: str, spaces: Spaces) -> ConfigError:
    """Returns the error for an env that gives an action mask, though its action space cannot be masked."""
    return ConfigError(
        f"{giver} gives an action mask, but its actions are {spaces.action.space!s:.100}, and only Discrete and "
        "MultiDiscrete can be masked. For MultiBinary(n), use MultiDiscrete([2] * n). If it is not a mask that the "
        "policy must obey, give it another name."
    )


def mask_method(env: object) -> Callable[[], Nest] | None:
    """Returns a function that reads the env's `action_masks` method or property, or None if the env has neither.

    The env must have been reset, since a property may not work before that.
    """
    holder = next((layer for layer in layers(env) if hasattr(layer, "action_masks")), None)
    return None if holder is None else lambda: find_mask(None, None, holder.action_masks)
