"""Ends an Atari episode at each lost life, and plays on with the next life.

ALE's `episodic_life`, and `terminal_on_life_loss` of Gymnasium's `AtariPreprocessing`, restart the whole game at a
lost life. A policy would then never see a later one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from tfdist.envs.wrappers import layers


def vector_options(source: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments for a vector env, changed for ALE's so that a lost life does not restart its game."""
    maker = source.vector_entry_point if isinstance(source, EnvSpec) else source
    given = {**(source.kwargs if isinstance(source, EnvSpec) else {}), **kwargs}
    if "AtariVectorEnv" in str(maker) and (given.get("episodic_life") or given.get("life_loss_info")):
        # In the default mode, only some ends are followed by a filler step, and nothing says which.
        return {**kwargs, "episodic_life": False, "life_loss_info": True, "autoreset_mode": "SameStep"}
    return dict(kwargs)


def with_later_lives(env: gymnasium.Env) -> gymnasium.Env:
    """Returns the env, wrapped in `LaterLives` if `AtariPreprocessing` ends its episodes at a lost life."""
    ends_at_lost_life = any(getattr(layer, "__dict__", {}).get("terminal_on_life_loss") for layer in layers(env))
    return LaterLives(env) if ends_at_lost_life and hasattr(env.unwrapped, "ale") else env


class LaterLives(gymnasium.Wrapper):
    """After a lost life, `reset` leaves the game as it is, unless it is given a seed or options."""

    _after_lost_life: tuple[Any, dict[str, Any]] | None = None

    def step(self, action: Any) -> Any:
        result = observation, _, terminated, truncated, info = self.env.step(action)
        goes_on = terminated and not truncated and not self.env.unwrapped.ale.game_over()  # type: ignore[attr-defined]
        self._after_lost_life = (observation, info) if goes_on else None
        return result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        shown, self._after_lost_life = self._after_lost_life, None
        return shown if shown and seed is None and not options else self.env.reset(seed=seed, options=options)
