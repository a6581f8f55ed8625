"""Recognises wrappers and options whose effect on a run's results would otherwise go unseen."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium

_KEEPS_STATISTICS = {"NormalizeObservation": "normalize_observations", "NormalizeReward": "normalize_rewards"}
# By name, since Stable-Baselines3, CleanRL and old Gym each have their own. Subclasses count too.
_CHANGES_REWARDS = {"RewardWrapper", "VectorRewardWrapper", "NormalizeReward", "ClipRewardEnv"}
_ENDS_AT_A_LOST_LIFE = "EpisodicLifeEnv"
# The options of ALE's vector env and of EnvPool that do the same, with their defaults.
_ALE_OPTIONS = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}
_ENVPOOL_OPTIONS = ("reward_clip", "episodic_life")
_ENVPOOL_SEED = 42


def layers(env: object) -> Iterator[Any]:
    """The env's wrappers, and then the env inside them."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from layers(env.env)


def _all_layers(env: object) -> Iterator[Any]:
    """Also those of the first env inside a vector of single envs."""
    for layer in layers(env):
        yield layer
        if isinstance(layer, gymnasium.vector.SyncVectorEnv):
            yield from layers(layer.envs[0])


def is_from_envpool(thing: object) -> bool:
    """Whether it is one of EnvPool's functions or envs. Their classes are made at run time, in another module."""
    homes = [getattr(thing, "__module__", None), *(base.__module__ for base in type(thing).__mro__)]
    return any(str(home).partition(".")[0] == "envpool" for home in homes)


def has_envpools_default_seed(env: object) -> bool:
    return any(is_from_envpool(layer) and layer.config.get("seed") == _ENVPOOL_SEED for layer in layers(env))


def about_statistics(env: object) -> Iterator[str]:
    for layer in _all_layers(env):
        name = type(layer).__name__
        if name in _KEEPS_STATISTICS and getattr(layer, "update_running_mean", True):
            yield (
                f"each env's {name} wrapper keeps statistics of its own, which are not saved, so evaluations and "
                f"exports will not match training. Remove it, and set algorithm.{_KEEPS_STATISTICS[name]} instead."
            )


def about_returns(env: object, kwargs: Mapping[str, Any]) -> Iterator[str]:
    """What makes the env's returns differ from its true ones. `kwargs` are those that it was made with."""
    for layer in _all_layers(env):
        name, bases = type(layer).__name__, {base.__name__ for base in type(layer).__mro__}
        own = getattr(layer, "__dict__", {})
        if bases & _CHANGES_REWARDS:
            yield _about_wrapper(f"{name} changes the rewards")
        elif _ENDS_AT_A_LOST_LIFE in bases or own.get("terminal_on_life_loss"):
            yield _about_wrapper(f"{name} ends an episode at each lost life")
        elif "AtariVectorEnv" in bases:
            given = {**_ALE_OPTIONS, **getattr(layer.spec, "kwargs", {}), **kwargs}
            if kwargs.get("episodic_life"):  # `vector_options` has turned that into life_loss_info
                given["life_loss_info"] = kwargs.get("life_loss_info", False)
            yield from (_about_option(option) for option in _ALE_OPTIONS if given[option])
        elif is_from_envpool(layer):
            yield from (_about_option(option) for option in _ENVPOOL_OPTIONS if layer.config.get(option))


def _about_wrapper(effect: str) -> str:
    return (
        f"the wrapper {effect}, so the returns that are reported are not the env's true ones. To score without it, "
        "list the other wrappers in evaluation.env_wrappers."
    )


def _about_option(option: str) -> str:
    return (
        f"the env's {option} is on, so the returns that are reported are not the game's true scores. To score without "
        f"it, set evaluation.env_kwargs.{option}=false."
    )
