"""Steps games, and checks everything that they return."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import BadValue, ConfigError, Warn
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.envs.factories import EnvFactory
from tfdist.envs.info import as_mapping, numbers_in
from tfdist.envs.made_envs import MadeEnvs
from tfdist.envs.multiagent.adapters import (
    AgentAdapter,
    PaddedAdapter,
    infos_hold_masks,
    listed_spaces,
    lists_its_agents,
    own_spaces,
    read_state,
    surveyed_spaces,
)
from tfdist.envs.multiagent.games import AgentView, Game, RawStep
from tfdist.envs.pool import ResetOptions, as_reward, checked, refuse_unlike
from tfdist.envs.watchdog import Watchdog

Frame = list[np.ndarray]


class FinalStep(NamedTuple):
    frame: Frame | None
    """None if the env gave no last observation."""
    terminated: bool
    info: dict[str, float]


@dataclass
class GameStep:
    """Checked `RawStep`, by the agents' names."""

    rewards: list[tuple[str, float]] = field(default_factory=list)
    waiting: dict[str, Frame] = field(default_factory=dict)
    gone: dict[str, FinalStep] = field(default_factory=dict)
    state: np.ndarray | None = None
    """If the pool `reads_state`, and the env still has one."""


class GamePool(MadeEnvs):
    """`latest_steps` holds what each game showed last."""

    spaces: EnvSpaces

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, warn: Warn, offset: int, first: Game
    ) -> None:
        """`first` is the first game, which is made already."""
        super().__init__(factory, env_indices, watchdog, warn, offset)
        self._spare: Game | None = first
        self._has_spaces = False
        self._adapters: list[dict[str, AgentAdapter]] = [{} for _ in env_indices]
        self._infos_hold_masks = False
        self._state: ArraySpec | None = None
        self.latest_steps = [GameStep() for _ in env_indices]

    @property
    def env_spaces(self) -> EnvSpaces:
        return self.spaces

    def first_frames(self) -> dict[str, Frame]:
        return self.latest_steps[0].waiting

    def idle_agents(self) -> list[str]:
        return sorted(set(self.spaces.agents).difference(*self._adapters)) if self.spaces.lists_all_agents else []

    def _make(self, env: int) -> Game:
        spare, self._spare = self._spare, None
        game = spare or super()._make(env)
        if not isinstance(game, Game):
            game.close()
            raise ConfigError(f"{self.describe(env)} has one agent, but the first env has several; list only one kind")
        if self._has_spaces or lists_its_agents(game):
            return game
        try:
            self.spaces, self._has_spaces = surveyed_spaces(game, self.watchdog.arm), True
        finally:
            self.watchdog.close_env(self.describe(env), game.close)  # so that no env's history differs
        if self.spaces.is_padded:
            self.warn(f"the agents' spaces change between episodes, so all are padded to {self.spaces.distinct[0]}.")
        self.watchdog.arm()
        return self._make(env)

    def _begin_episode(self, env: int, seed: int | None, options: ResetOptions, is_new: bool) -> None:
        game = self._envs[env]
        raw = game.reset(seed, options)
        if not raw.waiting:
            raise BadValue("it has no agent to act")
        if is_new:
            self._admit(game, raw)
        if is_new or not self.spaces.lists_all_agents:
            self._adapters[env] = {}
        self._show(env, raw)

    def _admit(self, game: Game, raw: RawStep) -> None:
        self._infos_hold_masks = infos_hold_masks(raw)
        self.render_fps = (game.metadata or {}).get("render_fps")
        if lists_its_agents(game):
            env_spaces = listed_spaces(game, raw)
            if not self._has_spaces:
                self.spaces, self._has_spaces = env_spaces, True
            refuse_unlike(self.spaces, env_spaces)

    def read_states(self) -> None:
        """From now on, each step holds the env's `state()`."""
        assert self.spaces.state is not None
        self._state = ArraySpec("state()", self.spaces.state.shape, np.dtype(self.spaces.state.dtype))
        for env, step in enumerate(self.latest_steps):
            with self._blaming(env, "in state()"):
                step.state = checked(self._state.cast, read_state(self._envs[env]))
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
        if not self.latest_steps[env].waiting:
            self._failures[env] = 0
        return True

    def _show(self, env: int, raw: RawStep) -> None:
        step, adapters = GameStep(), self._adapters[env]
        try:
            for agent, reward in raw.rewards:
                step.rewards.append((str(agent), as_reward(reward)))
            for agent, view in raw.waiting.items():
                adapter = adapters.get(str(agent)) or self._adapt(env, agent)
                step.waiting[adapter.name] = adapter.frame(self._noted(view))
            for agent, view in raw.gone.items():
                view, is_shown = self._noted(view), view.observation is not None and str(agent) in adapters
                frame = adapters[str(agent)].frame(view, final=True) if is_shown else None
                step.gone[str(agent)] = FinalStep(frame, view.terminated, numbers_in(view.info or {}))
        except (ValueError, BadValue) as error:
            raise BadValue(f"for {agent}, {error}") from None
        if self._state:
            step.state = self._read_state(env, self._state, is_over=not raw.waiting)
        self.latest_steps[env] = step

    def _read_state(self, env: int, spec: ArraySpec, is_over: bool) -> np.ndarray | None:
        try:
            return checked(spec.cast, read_state(self._envs[env]))
        except Exception:
            if is_over:  # many envs make their state from the agents that are left
                return None
            raise

    def _noted(self, view: AgentView) -> AgentView:
        if type(view.info) is not dict:
            view = view._replace(info=as_mapping(view.info))
        if view.info:
            for key, number in numbers_in(view.info).items():
                self.info.add(key, number, 1)
        return view

    def _adapt(self, env: int, agent: Hashable) -> AgentAdapter:
        env_spaces, name = self.spaces, str(agent)
        if env_spaces.lists_all_agents:
            if name not in env_spaces.agents:
                raise BadValue("it is not in possible_agents")
            adapter = AgentAdapter(agent, env_spaces.spaces_of(name), self.warn)
        else:
            own = own_spaces(self._envs[env], agent, self._infos_hold_masks)
            if env_spaces.is_padded:
                adapter = PaddedAdapter(agent, own, env_spaces.distinct[0], self.warn)
            else:
                adapter = AgentAdapter(
                    agent, next((kind for kind in env_spaces.distinct if kind.fits(own)), own), self.warn
                )
        self._adapters[env][name] = adapter
        return adapter

    def close(self) -> None:
        if self._spare:
            self.watchdog.close_env(self.describe(0), self._spare.close)
        super().close()
