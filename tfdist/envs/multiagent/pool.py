"""Steps games, and checks everything that they return."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tfdist.core.errors import BadValue, ConfigError
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.envs.factories import EnvFactory
from tfdist.envs.info import as_mapping, numbers_in
from tfdist.envs.made_envs import MadeEnvs
from tfdist.envs.multiagent import survey
from tfdist.envs.multiagent.adapters import AgentAdapter, PaddedAdapter, own_spaces
from tfdist.envs.multiagent.games import Game, News, View
from tfdist.envs.multiagent.roster import Roster
from tfdist.envs.pool import ResetOptions, as_reward, checked, refuse_unlike
from tfdist.envs.watchdog import Watchdog

Frame = list[np.ndarray]


class Farewell(NamedTuple):
    frame: Frame | None
    """None if the env gave no last observation."""
    terminated: bool
    info: dict[str, float]


@dataclass
class Moment:
    """Checked `News`, by the agents' names."""

    rewards: list[tuple[str, float]] = field(default_factory=list)
    waiting: dict[str, Frame] = field(default_factory=dict)
    gone: dict[str, Farewell] = field(default_factory=dict)
    state: np.ndarray | None = None
    """If the pool `reads_state`, and the env still has one."""


class GamePool(MadeEnvs):
    """`moments` holds what each game showed last."""

    spaces: Roster

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, offset: int, first: Game
    ) -> None:
        """`first` is the first game, which is made already."""
        super().__init__(factory, env_indices, watchdog, offset)
        self._spare: Game | None = first
        self._has_roster = False
        self._adapters: list[dict[str, AgentAdapter]] = [{} for _ in env_indices]
        self._infos_hold_masks = False
        self._state: ArraySpec | None = None
        self.moments = [Moment() for _ in env_indices]

    def _make(self, env: int) -> Game:
        spare, self._spare = self._spare, None
        game = spare or super()._make(env)
        if not isinstance(game, Game):
            game.close()
            raise ConfigError(f"{self.describe(env)} has one agent, but the first env has several; list only one kind")
        if self._has_roster or survey.lists_its_agents(game):
            return game
        try:
            self.spaces, self._has_roster = survey.surveyed_roster(game, self.watchdog.arm), True
        finally:
            self.watchdog.close_env(self.describe(env), game.close)  # so that no env's history differs
        if self.spaces.is_padded:
            self.warn(f"the agents' spaces change between episodes, so all are padded to {self.spaces.kinds[0]}.")
        self.watchdog.arm()
        return self._make(env)

    def _begin_episode(self, env: int, seed: int | None, options: ResetOptions, is_new: bool) -> None:
        game = self._envs[env]
        news = game.reset(seed, options)
        if not news.waiting:
            raise BadValue("it has no agent to act")
        if is_new:
            self._admit(game, news)
        if is_new or not self.spaces.is_whole:
            self._adapters[env] = {}
        self._show(env, news)

    def _admit(self, game: Game, news: News) -> None:
        self._infos_hold_masks = survey.infos_hold_masks(news)
        self.render_fps = (game.metadata or {}).get("render_fps")
        if survey.lists_its_agents(game):
            roster = survey.listed_roster(game, news)
            if not self._has_roster:
                self.spaces, self._has_roster = roster, True
            refuse_unlike(self.spaces, roster)

    def read_states(self) -> None:
        """From now on, each moment holds the env's `state()`."""
        assert self.spaces.state is not None
        self._state = ArraySpec("state()", self.spaces.state.shape, np.dtype(self.spaces.state.dtype))
        for env, moment in enumerate(self.moments):
            with self._blaming(env, "in state()"):
                moment.state = checked(self._state.cast, survey.read_state(self._envs[env]))
        self.watchdog.disarm()

    def spaces_of(self, env: int, agent: str) -> Spaces:
        """Of an agent that has been waiting."""
        return self._adapters[env][agent].spaces

    def step(self, env: int, actions: Mapping[str, Sequence[np.ndarray]], steps_are_used: bool = True) -> bool:
        """False if the game broke down, and a new one has taken its place."""
        adapters = self._adapters[env]
        try:
            self.watchdog.arm()
            self._ages[env] += 1
            own = {adapters[name].agent: adapters[name].action(arrays) for name, arrays in actions.items()}
            self._show(env, self._envs[env].step(own))
        except (Exception, SystemExit) as error:
            self._replace(env, error, steps_are_used)
            return False
        if not self.moments[env].waiting:
            self._failures[env] = 0
        return True

    def _show(self, env: int, news: News) -> None:
        moment, adapters = Moment(), self._adapters[env]
        try:
            for agent, reward in news.rewards:
                moment.rewards.append((str(agent), as_reward(reward)))
            for agent, view in news.waiting.items():
                adapter = adapters.get(str(agent)) or self._adapt(env, agent)
                moment.waiting[adapter.name] = adapter.frame(self._noted(view))
            for agent, view in news.gone.items():
                view, is_shown = self._noted(view), view.observation is not None and str(agent) in adapters
                frame = adapters[str(agent)].frame(view, final=True) if is_shown else None
                moment.gone[str(agent)] = Farewell(frame, view.terminated, numbers_in(view.info or {}))
        except (ValueError, BadValue) as error:
            raise BadValue(f"for {agent}, {error}") from None
        if self._state:
            moment.state = self._read_state(env, self._state, is_over=not news.waiting)
        self.moments[env] = moment

    def _read_state(self, env: int, spec: ArraySpec, is_over: bool) -> np.ndarray | None:
        try:
            return checked(spec.cast, survey.read_state(self._envs[env]))
        except Exception:
            if is_over:  # many envs make their state from the agents that are left
                return None
            raise

    def _noted(self, view: View) -> View:
        if type(view.info) is not dict:
            view = view._replace(info=as_mapping(view.info))
        if view.info:
            for key, number in numbers_in(view.info).items():
                self.info.add(key, number, 1)
        return view

    def _adapt(self, env: int, agent: Hashable) -> AgentAdapter:
        roster, name = self.spaces, str(agent)
        if roster.is_whole:
            if name not in roster.agents:
                raise BadValue("it is not in possible_agents")
            adapter = AgentAdapter(agent, roster.spaces_of(name), self.warn)
        else:
            own = own_spaces(self._envs[env], agent, self._infos_hold_masks)
            if roster.is_padded:
                adapter = PaddedAdapter(agent, own, roster.kinds[0], self.warn)
            else:
                adapter = AgentAdapter(agent, next((kind for kind in roster.kinds if kind.fits(own)), own), self.warn)
        self._adapters[env][name] = adapter
        return adapter

    def close(self) -> None:
        if self._spare:
            self.watchdog.close_env(self.describe(0), self._spare.close)
        super().close()
