"""Turns what a game shows one agent into a frame, and a policy's choice into that agent's action."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, flatdim, flatten

from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Spaces
from tfdist.envs.masks import find_mask, unusable_mask
from tfdist.envs.multiagent.games import Game, View


def own_spaces(game: Game, agent: Hashable, masked: bool) -> Spaces:
    """`masked` says that the game's infos hold masks. An observation may hold one in any case."""
    observations = game.inner.observation_space(agent)
    masked = masked or (isinstance(observations, Dict) and "action_mask" in observations.spaces)
    try:
        return Spaces(observations, game.inner.action_space(agent), masked)
    except ConfigError as error:
        raise ConfigError(f"{agent}: {error}") from None


class AgentAdapter:
    def __init__(self, agent: Hashable, spaces: Spaces, warn: Callable[[str], None]) -> None:
        """`spaces` are those of the frames."""
        self.agent, self.name, self.spaces = agent, str(agent), spaces
        self._own, self._warn = spaces, warn

    def frame(self, view: View, final: bool = False) -> list[np.ndarray]:
        """Raises ValueError."""
        own = self._own
        mask = find_mask(view.observation, view.info, None) if own.masked else None
        if not own.mask_size and find_mask(view.observation, view.info, None) is not None:
            raise unusable_mask(self.name, own)
        if not own.masked and view.info and "action_mask" in view.info:
            raise ValueError("step gives an action mask, but reset gave none; give one there too")
        frame = own.frame(view.observation, mask, final=True)
        if own.masked and not final:
            if not frame[-1].any():  # as parallel envs tell an agent that has nothing to do in this step
                self._warn("an agent's action mask allows nothing, so it takes any action. The env must ignore it.")
                frame[-1] = np.ones_like(frame[-1])
            own.check_masks(frame[-1])
        return frame

    def action(self, arrays: Sequence[np.ndarray]) -> Nest:
        return self._own.action.nest(arrays)


class PaddedAdapter(AgentAdapter):
    """The observation is flattened and filled up with zeros, and the choices that the agent lacks are masked."""

    def __init__(self, agent: Hashable, own: Spaces, padded: Spaces, warn: Callable[[str], None]) -> None:
        super().__init__(agent, padded, warn)
        self._own = own.with_masks(True)
        self._choices: Any = own.action.space
        room = (flatdim(padded.observation.space), padded.mask_size)
        if (
            not isinstance(self._choices, Discrete)
            or flatdim(own.observation.space) > room[0]
            or own.mask_size > room[1]
        ):
            raise ConfigError(
                f"{agent} has {own}, which is more than the {room[0]} numbers and {room[1]} choices that the env's "
                "changing spaces are padded to. Give the env fixed spaces, and possible_agents."
            )

    def frame(self, view: View, final: bool = False) -> list[np.ndarray]:
        *leaves, mask = super().frame(view, final)
        numbers = np.asarray(flatten(self._own.observation.space, self._own.observation.nest(leaves)))
        frame = [spec.zeros() for spec in self.spaces.frame_specs]
        frame[0][: len(numbers)], frame[1][: len(mask)] = numbers, mask
        return frame

    def action(self, arrays: Sequence[np.ndarray]) -> Nest:
        return arrays[0] + self._choices.start


def padded_spaces(seen: Collection[Spaces]) -> Spaces:
    """Twice the largest, since later episodes may bring larger ones."""
    if not all(isinstance(spaces.action.space, Discrete) for spaces in seen):
        raise ConfigError(
            "an agent's spaces change between episodes, which can be padded only for Discrete actions. Give each "
            "agent the same spaces in every episode."
        )
    size = max(flatdim(spaces.observation.space) for spaces in seen)
    return Spaces(Box(-np.inf, np.inf, (2 * size,)), Discrete(2 * max(spaces.mask_size for spaces in seen)), True)
