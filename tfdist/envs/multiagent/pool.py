"""Steps envs with several agents, finds their agents' spaces, and checks everything that they return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, flatdim, flatten

from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import BadValue, ConfigError, Warn
from tfdist.core.experience import Nest
from tfdist.core.sets import SetRules
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.envs.factories import EnvFactory
from tfdist.envs.info import InfoValues, as_mapping, elapsed_in, find_mask, numbers_in, unusable_mask
from tfdist.envs.multiagent.games import AgentView, Game, RawStep
from tfdist.envs.pool import MadeEnvs, ResetOptions, as_reward, checked, refuse_unlike
from tfdist.envs.watchdog import Watchdog

Frame = list[np.ndarray]

_SURVEY_EPISODES = 4
_SURVEY_STEPS = 250  # at most, in each episode


class FinalStep(NamedTuple):
    """The last observation, termination flag and info of an agent that has left a multi-agent episode."""

    frame: Frame | None
    """The agent's last observation, or None if the env gave none."""
    terminated: bool
    info: dict[str, float]


@dataclass
class GameStep:
    """The checked results of one step of a multi-agent env: rewards and observations, by agent name."""

    rewards: list[tuple[str, float]] = field(default_factory=list)
    waiting: dict[str, Frame] = field(default_factory=dict)
    gone: dict[str, FinalStep] = field(default_factory=dict)
    state: np.ndarray | None = None
    """The global state from the env's `state()`, or None if that was not asked for, or failed as the episode ended."""
    elapsed: Mapping[str, float] | None = None
    """The time since the last decision of each agent that has made one, or None if the steps are not timed."""
    infos: Mapping[str, InfoValues] | None = None
    """The `info` values that `info_keys` names, for each agent that must act or has left. None if it names none."""


class GamePool(MadeEnvs):
    """A pool of envs with several agents each. `latest_steps` holds the results of each env's last step."""

    spaces: EnvSpaces

    def __init__(
        self, factory: EnvFactory, env_indices: Sequence[int], watchdog: Watchdog, warn: Warn, offset: int, first: Game
    ) -> None:
        """Sets up a group of multi-agent envs. `first` is an existing env, which becomes the group's first."""
        super().__init__(factory, env_indices, watchdog, warn, offset)
        self._spare: Game | None = first
        self._has_spaces = False
        self._adapters: list[dict[str, AgentAdapter]] = [{} for _ in env_indices]
        self._have_decided: list[set[str]] = [set() for _ in env_indices]  # kept only if the steps are timed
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
        spare = self._spare
        self._spare = None
        game = spare or super()._make(env)
        if not isinstance(game, Game):
            game.close()
            raise ConfigError(f"{self.describe(env)} has one agent, but the first env has several; list only one kind")
        if self._has_spaces or lists_its_agents(game):
            return game
        try:
            self.spaces = surveyed_spaces(game, self._sets, self.watchdog.arm)
            self._has_spaces = True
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
        self._have_decided[env].clear()
        self._show(env, raw)

    def _admit(self, game: Game, raw: RawStep) -> None:
        self._infos_hold_masks = infos_hold_masks(raw)
        self.render_fps = (game.metadata or {}).get("render_fps")
        if lists_its_agents(game):
            env_spaces = listed_spaces(game, raw, self._sets)
            if not self._has_spaces:
                self.spaces = env_spaces
                self._has_spaces = True
            refuse_unlike(self.spaces, env_spaces)

    def read_states(self) -> None:
        """Turns on reading each env's global `state()`, which is stored with the latest step and each later one."""
        assert self.spaces.state is not None
        self._state = ArraySpec("state()", self.spaces.state.shape, np.dtype(self.spaces.state.dtype))
        for env, step in enumerate(self.latest_steps):
            with self._blaming(env, "in state()"):
                step.state = checked(self._state.cast, read_state(self._envs[env]))
        self.watchdog.disarm()

    def spaces_of(self, env: int, agent: str) -> Spaces:
        """Returns the spaces of an agent that has had a turn in this env."""
        return self._adapters[env][agent].spaces

    def step(self, env: int, actions: Mapping[str, Sequence[np.ndarray]], steps_are_used: bool = True) -> bool:
        """Steps one env. Returns False if the env broke down, and was replaced instead."""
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
        step = GameStep()
        adapters = self._adapters[env]
        try:
            for agent, reward in raw.rewards:
                step.rewards.append((str(agent), as_reward(reward)))
            for agent, view in raw.waiting.items():
                if (name := str(agent)) not in adapters:
                    adapters[name] = self._adapt(env, agent)
                step.waiting[name] = adapters[name].frame(self._noted(view))
            for agent, view in raw.gone.items():
                view = self._noted(view)
                is_shown = view.observation is not None and str(agent) in adapters
                frame = adapters[str(agent)].frame(view, final=True) if is_shown else None
                step.gone[str(agent)] = FinalStep(frame, view.terminated, numbers_in(view.info or {}))
            if self.info_reader:
                step.infos = infos = {}
                for agent, view in (*raw.waiting.items(), *raw.gone.items()):
                    infos[str(agent)] = self.info_reader.read(as_mapping(view.info))
        except (ValueError, BadValue) as error:
            raise BadValue(f"for {agent}, {error}") from None
        if self._factory.elapsed:
            step.elapsed = _times_since_decisions(raw, self._factory.elapsed, self._have_decided[env])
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
        known = self.spaces
        if known.lists_all_agents:
            if str(agent) not in known.agents:
                raise BadValue("it is not in possible_agents")
            spaces = known.spaces_of(str(agent))
        else:
            own = own_spaces(self._envs[env], agent, self._infos_hold_masks, self._sets)
            if known.is_padded:
                return PaddedAdapter(agent, known.distinct[0], own, self.warn)
            spaces = next((kind for kind in known.distinct if kind.fits(own)), own)
        return AgentAdapter(agent, spaces, spaces, self.warn)

    def close(self) -> None:
        if self._spare:
            self.watchdog.close_env(self.describe(0), self._spare.close)
        super().close()


def _times_since_decisions(raw: RawStep, key: str, have_decided: set[str]) -> dict[str, float]:
    """Returns the time since each agent's last action, which the agent's `info` holds under `key`.

    Only the agents in `have_decided`, those that have acted before, get a time. That set is then updated in place.
    """
    times = {}
    for agent, view in (*raw.waiting.items(), *raw.gone.items()):
        if str(agent) in have_decided:
            try:
                times[str(agent)] = elapsed_in(as_mapping(view.info), key, view.terminated)
            except BadValue as error:
                raise BadValue(f"for {agent}, {error}") from None
    have_decided.difference_update(map(str, raw.gone))
    have_decided.update(map(str, raw.waiting))
    return times


def own_spaces(game: Game, agent: Hashable, masked: bool, sets: SetRules) -> Spaces:
    """Returns one agent's observation and action spaces in a multi-agent env.

    The agent has action masks if its observation holds one, or if `masked` is true. `sets` holds the settings for
    padding any `Sequence` in the observation.
    """
    observations = game.inner.observation_space(agent)
    masked = masked or (isinstance(observations, Dict) and "action_mask" in observations.spaces)
    try:
        return Spaces(observations, game.inner.action_space(agent), masked, sets=sets)
    except ConfigError as error:
        raise ConfigError(f"{agent}: {error}") from None


@dataclass(eq=False)
class AgentAdapter:
    """Converts one agent's observations into arrays for its policy, and the policy's outputs into the env's actions."""

    agent: Hashable
    spaces: Spaces
    own: Spaces
    """The agent's observation and action spaces in the env. The policy's spaces may be larger, through padding."""
    warn: Warn

    @cached_property
    def _plain_spec(self) -> ArraySpec | None:
        """The observation's shape and dtype if it is one Box with no action mask, which needs fewer checks, or None."""
        is_plain = isinstance(self.own.observation.space, Box) and not self.own.masked
        return self.own.frame_specs[0] if is_plain else None

    @cached_property
    def _action_is_nested(self) -> bool:
        return bool(self.own.action.leaves[0].path)

    def frame(self, view: AgentView, final: bool = False) -> list[np.ndarray]:
        """Returns the agent's observation and action mask as a list of arrays. Raises ValueError if they do not fit."""
        if self._plain_spec and type(view.observation) is np.ndarray and not (view.info and "action_mask" in view.info):
            return [self._plain_spec.cast(view.observation)]
        own = self.own
        mask = find_mask(view.observation, view.info, None) if own.has_own_masks else None
        if not own.mask_size and find_mask(view.observation, view.info, None) is not None:
            raise unusable_mask(str(self.agent), own)
        if not own.has_own_masks and view.info and "action_mask" in view.info:
            raise ValueError("step gives an action mask, but reset gave none; give one there too")
        frame = own.frame(view.observation, mask, final=True)
        if own.masked and not final:
            if chosen := own.observation.chosen_set:
                chosen.require_items(frame[chosen.mask_position])
            if not frame[-1].any():  # as parallel envs tell an agent that has nothing to do in this step
                self.warn("an agent's action mask allows nothing, so it takes any action. The env must ignore it.")
                frame[-1] = frame[chosen.mask_position] if chosen else np.ones_like(frame[-1])
            own.check_masks(frame[-1])
        return frame

    def action(self, arrays: Sequence[np.ndarray]) -> Nest:
        return self.own.action.nest(arrays) if self._action_is_nested else arrays[0]


@dataclass(eq=False)
class PaddedAdapter(AgentAdapter):
    """Fits an agent to a policy with larger spaces: it pads flat observations with zeros, and masks extra actions."""

    def __post_init__(self) -> None:
        self._choices: Any = self.own.action.space
        numbers = flatdim(self.spaces.observation.space)
        fits = flatdim(self.own.observation.space) <= numbers and self.own.mask_size <= self.spaces.mask_size
        if not (fits and isinstance(self._choices, Discrete)):
            raise ConfigError(
                f"{self.agent} has {self.own}, which is more than the {numbers} numbers and {self.spaces.mask_size} "
                "choices that the env's changing spaces are padded to. Give the env fixed spaces, and possible_agents."
            )
        self.own = self.own.with_masks(True)

    def frame(self, view: AgentView, final: bool = False) -> list[np.ndarray]:
        *leaves, mask = super().frame(view, final)
        numbers = np.asarray(flatten(self.own.observation.space, self.own.observation.nest(leaves)))
        frame = [spec.zeros() for spec in self.spaces.frame_specs]
        frame[0][: len(numbers)] = numbers
        frame[1][: len(mask)] = mask
        return frame

    def action(self, arrays: Sequence[np.ndarray]) -> Nest:
        return arrays[0] + self._choices.start


def padded_spaces(seen: Collection[Spaces]) -> Spaces:
    """Returns spaces for one policy that serves agents whose spaces vary in size between episodes.

    The result is twice as large as the largest of the spaces `seen` so far, since later episodes may bring larger ones.
    """
    if not all(isinstance(spaces.action.space, Discrete) and not spaces.observation.sets for spaces in seen):
        raise ConfigError(
            "an agent's spaces change between episodes, which can be padded only for Discrete actions and with no "
            "Sequence. Give each agent the same spaces in every episode."
        )
    size = max(flatdim(spaces.observation.space) for spaces in seen)
    return Spaces(Box(-np.inf, np.inf, (2 * size,)), Discrete(2 * max(spaces.mask_size for spaces in seen)), True)


def lists_its_agents(game: Game) -> bool:
    return bool(getattr(game.inner, "possible_agents", None))


def listed_spaces(game: Game, first: RawStep, sets: SetRules) -> EnvSpaces:
    """Returns the spaces of all the agents in a multi-agent env's `possible_agents`.

    `first` is the result of the env's first reset, which shows whether it gives action masks.
    """
    masked = infos_hold_masks(first)
    possible = game.inner.possible_agents
    agents = {str(agent): own_spaces(game, agent, masked, sets) for agent in possible}
    if len(agents) < len(possible):
        raise ConfigError(f"two of the env's agents have the same name, among {possible!r:.200}; rename one")
    return EnvSpaces.of_agents(agents, most_active=1 if game.turn_based else len(agents), state=_state_space(game))


def surveyed_spaces(game: Game, sets: SetRules, on_step: Callable[[], None]) -> EnvSpaces:
    """Finds the agents and spaces of an env with no `possible_agents`, by playing at random with fixed seeds."""
    agents: dict[str, Spaces] = {}
    seen = []
    most_active = 1
    changes = False
    for seed in range(_SURVEY_EPISODES):
        for newcomers, waiting in _random_episode(game, sets, seed):
            on_step()
            most_active = max(most_active, waiting)
            for name, spaces in newcomers.items():
                seen.append(spaces)
                changes = changes or not agents.setdefault(name, spaces).fits(spaces)
    if changes:
        agents = dict.fromkeys(agents, padded_spaces(seen))
    game.reset(0, None)
    state = _state_space(game)
    return EnvSpaces.of_agents(agents, most_active=most_active, lists_all_agents=False, is_padded=changes, state=state)


def _random_episode(game: Game, sets: SetRules, seed: int) -> Iterator[tuple[dict[str, Spaces], int]]:
    """Plays one random episode. For each step, yields the spaces of newly seen agents, and how many agents act."""
    raw = game.reset(seed, None)
    generator = np.random.default_rng(seed)
    if not raw.waiting:
        raise BadValue("it has no agent to act")
    masked = infos_hold_masks(raw)
    adapters = dict[Hashable, AgentAdapter]()
    for _ in range(_SURVEY_STEPS):
        newcomers = {agent: own_spaces(game, agent, masked, sets) for agent in raw.waiting if agent not in adapters}
        for agent, spaces in newcomers.items():
            adapters[agent] = AgentAdapter(agent, spaces, spaces, lambda _: None)
            spaces.action.space.seed(seed)
        yield {str(agent): spaces for agent, spaces in newcomers.items()}, len(raw.waiting)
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
    """Returns the space of a multi-agent env's global `state()`, or None if that fails or gives no numbers."""
    try:
        state = read_state(game)
    except Exception:
        return None
    if state.dtype.kind not in "biuf" or not state.size:
        return None
    shape = state.shape or (1,)
    return Box(0, 255, shape, np.uint8) if state.dtype == np.uint8 else Box(-np.inf, np.inf, shape)
