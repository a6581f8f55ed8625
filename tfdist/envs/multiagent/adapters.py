"""Turns what a game shows one agent into a frame, and a policy's choice into that agent's action."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, flatdim, flatten

from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import BadValue, ConfigError
from tfdist.core.experience import Nest
from tfdist.core.spaces import Spaces
from tfdist.envs.masks import find_mask, unusable_mask
from tfdist.envs.multiagent.games import AgentView, Game, RawStep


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

    def frame(self, view: AgentView, final: bool = False) -> list[np.ndarray]:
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

    def frame(self, view: AgentView, final: bool = False) -> list[np.ndarray]:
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


_EPISODES, _MOST_STEPS = 4, 250


def lists_its_agents(game: Game) -> bool:
    return bool(getattr(game.inner, "possible_agents", None))


def listed_spaces(game: Game, first: RawStep) -> EnvSpaces:
    """Of a game with `possible_agents`, which has just been reset."""
    masked, possible = infos_hold_masks(first), game.inner.possible_agents
    agents = {str(agent): own_spaces(game, agent, masked) for agent in possible}
    if len(agents) < len(possible):
        raise ConfigError(f"two of the env's agents have the same name, among {possible!r:.200}; rename one")
    return EnvSpaces.of_agents(agents, most_active=1 if game.turn_based else len(agents), state=_state_space(game))


def surveyed_spaces(game: Game, on_step: Callable[[], None]) -> EnvSpaces:
    """Of any other game, from some random episodes. They are always the same, so every worker finds the same."""
    agents: dict[str, Spaces] = {}
    seen, most_active, changes = [], 1, False
    for seed in range(_EPISODES):
        for newcomers, waiting in _random_episode(game, seed):
            on_step()
            most_active = max(most_active, waiting)
            for name, spaces in newcomers.items():
                seen.append(spaces)
                changes = changes or not agents.setdefault(name, spaces).fits(spaces)
    if changes:
        agents = dict.fromkeys(agents, padded_spaces(seen))
    game.reset(0, None)
    return EnvSpaces.of_agents(
        agents, most_active=most_active, lists_all_agents=False, is_padded=changes, state=_state_space(game)
    )


def _random_episode(game: Game, seed: int) -> Iterator[tuple[dict[str, Spaces], int]]:
    """Yields the new agents of each step, and how many agents act in it."""
    raw, generator = game.reset(seed, None), np.random.default_rng(seed)
    if not raw.waiting:
        raise BadValue("it has no agent to act")
    masked, adapters = infos_hold_masks(raw), dict[Hashable, AgentAdapter]()
    for _ in range(_MOST_STEPS):
        newcomers = [
            AgentAdapter(a, own_spaces(game, a, masked), lambda _: None) for a in raw.waiting if a not in adapters
        ]
        for adapter in newcomers:
            adapters[adapter.agent] = adapter
            adapter.spaces.action.space.seed(seed)
        yield {adapter.name: adapter.spaces for adapter in newcomers}, len(raw.waiting)
        actions = {}
        for agent, view in raw.waiting.items():
            adapter = adapters[agent]
            try:
                mask = adapter.spaces.split(adapter.frame(view))[1]
            except ValueError as error:
                raise BadValue(f"for {agent}, {error}") from None
            actions[agent] = adapter.action([array[()] for array in adapter.spaces.random_action(mask, generator)])
        if not (raw := game.step(actions)).waiting:
            return


def infos_hold_masks(raw: RawStep) -> bool:
    return any(isinstance(view.info, Mapping) and "action_mask" in view.info for view in raw.waiting.values())


def read_state(game: Game) -> np.ndarray:
    state = game.inner.state()
    return np.asarray(flatten(game.inner.state_space, state) if isinstance(state, dict) else state)


def _state_space(game: Game) -> Box | None:
    """The run says which of the two a central critic reads, so any failure here only means that there is none."""
    try:
        state = read_state(game)
    except Exception:
        return None
    if state.dtype.kind not in "biuf" or not state.size:
        return None
    shape = state.shape or (1,)
    return Box(0, 255, shape, np.uint8) if state.dtype == np.uint8 else Box(-np.inf, np.inf, shape)
