"""Finds a game's roster."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np
from gymnasium.spaces import Box, flatten

from tfdist.core.errors import BadValue, ConfigError
from tfdist.core.spaces import Spaces
from tfdist.envs.multiagent.adapters import AgentAdapter, own_spaces, padded_spaces
from tfdist.envs.multiagent.games import Game, News
from tfdist.envs.multiagent.roster import Roster, by_kind

_EPISODES, _MOST_STEPS = 4, 250


def lists_its_agents(game: Game) -> bool:
    return bool(getattr(game.inner, "possible_agents", None))


def listed_roster(game: Game, first: News) -> Roster:
    """Of a game with `possible_agents`, which has just been reset."""
    masked, possible = infos_hold_masks(first), game.inner.possible_agents
    agents = {str(agent): own_spaces(game, agent, masked) for agent in possible}
    if len(agents) < len(possible):
        raise ConfigError(f"two of the env's agents have the same name, among {possible!r:.200}; rename one")
    return Roster(*by_kind(agents), crowd=1 if game.turn_based else len(agents), state=_state_space(game))


def surveyed_roster(game: Game, on_step: Callable[[], None]) -> Roster:
    """Of any other game, from some random episodes. They are always the same, so every worker finds the same."""
    agents: dict[str, Spaces] = {}
    seen, crowd, changes = [], 1, False
    for seed in range(_EPISODES):
        for newcomers, waiting in _random_episode(game, seed):
            on_step()
            crowd = max(crowd, waiting)
            for name, spaces in newcomers.items():
                seen.append(spaces)
                changes = changes or not agents.setdefault(name, spaces).fits(spaces)
    if changes:
        agents = dict.fromkeys(agents, padded_spaces(seen))
    game.reset(0, None)
    return Roster(*by_kind(agents), crowd=crowd, is_whole=False, is_padded=changes, state=_state_space(game))


def _random_episode(game: Game, seed: int) -> Iterator[tuple[dict[str, Spaces], int]]:
    """Yields the new agents of each step, and how many agents act in it."""
    news, generator = game.reset(seed, None), np.random.default_rng(seed)
    if not news.waiting:
        raise BadValue("it has no agent to act")
    masked, adapters = infos_hold_masks(news), dict[Hashable, AgentAdapter]()
    for _ in range(_MOST_STEPS):
        newcomers = [
            AgentAdapter(a, own_spaces(game, a, masked), lambda _: None) for a in news.waiting if a not in adapters
        ]
        for adapter in newcomers:
            adapters[adapter.agent] = adapter
            adapter.spaces.action.space.seed(seed)
        yield {adapter.name: adapter.spaces for adapter in newcomers}, len(news.waiting)
        actions = {}
        for agent, view in news.waiting.items():
            adapter = adapters[agent]
            try:
                mask = adapter.spaces.split(adapter.frame(view))[1]
            except ValueError as error:
                raise BadValue(f"for {agent}, {error}") from None
            actions[agent] = adapter.action([array[()] for array in adapter.spaces.random_action(mask, generator)])
        if not (news := game.step(actions)).waiting:
            return


def infos_hold_masks(news: News) -> bool:
    return any(isinstance(view.info, Mapping) and "action_mask" in view.info for view in news.waiting.values())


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
