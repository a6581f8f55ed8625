"""Gives PettingZoo's parallel and turn-based envs one interface, without importing PettingZoo."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tfdist.core.errors import BadValue, ConfigError
from tfdist.core.experience import Nest
from tfdist.envs.attributes import class_names


class AgentView(NamedTuple):
    """The observation and info of one agent. For an agent that has left, the observation may be None."""

    observation: Nest
    info: Any
    terminated: bool = False


@dataclass
class RawStep:
    """The unchecked results of a multi-agent env's step: rewards, agents that must act, and agents that have left.

    The episode is over if no agent must act.
    """

    rewards: list[tuple[Hashable, Any]] = field(default_factory=list)
    waiting: dict[Hashable, AgentView] = field(default_factory=dict)
    gone: dict[Hashable, AgentView] = field(default_factory=dict)


class Game(ABC):
    """The common interface of parallel and turn-based multi-agent envs. A step runs until some agent must act."""

    turn_based: bool

    def __init__(self, env: Any) -> None:
        self.inner = env
        self.metadata = getattr(env, "metadata", None)

    @abstractmethod
    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> RawStep: ...

    @abstractmethod
    def step(self, actions: Mapping[Hashable, Nest]) -> RawStep:
        """Steps the multi-agent env with an action for each agent whose turn it is, and returns the results."""

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        if hasattr(self.inner, "close"):
            self.inner.close()


class ParallelGame(Game):
    turn_based = False

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> RawStep:
        result = self.inner.reset(seed=seed, options=options)
        observations, infos = _dicts(result, "reset", ("observations", "infos"))
        return RawStep(waiting={agent: _view(agent, observations, infos) for agent in self.inner.agents})

    def step(self, actions: Mapping[Hashable, Nest]) -> RawStep:
        names = ("observations", "rewards", "terminations", "truncations", "infos")
        observations, rewards, terminations, truncations, infos = _dicts(self.inner.step(actions), "step", names)
        raw = RawStep(list(rewards.items()))
        for agent in self.inner.agents:
            if not (terminations.get(agent) or truncations.get(agent)):
                raw.waiting[agent] = _view(agent, observations, infos)
        for agent in actions:
            if agent not in raw.waiting:  # one that has vanished with neither flag has no future either
                terminated = bool(terminations.get(agent) or not truncations.get(agent))
                raw.gone[agent] = AgentView(observations.get(agent), infos.get(agent), terminated)
        return raw


class TurnBasedGame(Game):
    turn_based = True

    def reset(self, seed: int | None, options: Mapping[str, Any] | None) -> RawStep:
        self.inner.reset(seed=seed, options=options)
        self._finished: set[Hashable] = set()
        return self._until_a_decision()

    def step(self, actions: Mapping[Hashable, Nest]) -> RawStep:
        (action,) = actions.values()
        self.inner.step(action)
        return self._until_a_decision()

    def _until_a_decision(self) -> RawStep:
        """Steps past finished agents until an agent must act or the episode ends. Returns rewards and observations."""
        env = self.inner
        raw = RawStep()
        while env.agents:
            agent = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self._finished.discard(agent)
                raw.rewards.append((agent, reward))
                raw.waiting[agent] = AgentView(observation, info)
                break
            if agent in self._finished:
                if self._finished.issuperset(env.agents):
                    break
                raise BadValue(f"{agent} has finished, but gets turn after turn; have step call _was_dead_step(action)")
            self._finished.add(agent)
            raw.rewards.append((agent, reward))
            raw.gone[agent] = AgentView(observation, info, bool(terminated))
            env.step(None)
        return raw


def _dicts(result: object, method: str, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not (isinstance(result, tuple) and len(result) == len(names) and all(map(_is_mapping, result))):
        raise BadValue(f"{method} must return dicts by agent, ({', '.join(names)}), not {result!r:.200}")
    return result


def _is_mapping(value: object) -> bool:
    return type(value) is dict or isinstance(value, Mapping)  # the first test is much quicker


def _view(agent: Hashable, observations: Mapping[Hashable, Nest], infos: Mapping[Hashable, Any]) -> AgentView:
    if agent not in observations:
        raise BadValue(f"{agent} is in `agents`, but has no observation")
    return AgentView(observations[agent], infos.get(agent))


def has_several_agents(env: object) -> bool:
    return bool(class_names(env) & {"AECEnv", "ParallelEnv", "MultiAgentEnv"}) or hasattr(env, "possible_agents")


def as_game(env: Any) -> Game:
    if not (callable(getattr(env, "observation_space", None)) and callable(getattr(env, "action_space", None))):
        raise ConfigError(
            f"{type(env).__name__} has several agents, but not PettingZoo's interface. Make it a ParallelEnv or an "
            "AECEnv, with the methods observation_space(agent) and action_space(agent)."
        )
    return TurnBasedGame(env) if hasattr(env, "last") else ParallelGame(env)


@dataclass(frozen=True)
class RegisteredGame:
    """Makes the env that has this id in PettingZoo's registry."""

    kind: Literal["parallel", "aec"]
    id: str

    def __call__(self, **kwargs: Any) -> Any:
        import pettingzoo

        return pettingzoo.make(self.kind, self.id, **kwargs)


def find_game(env_id: str) -> RegisteredGame | None:
    """Returns a factory for an id in PettingZoo's registry, or None. It prefers the parallel form, which is faster."""
    try:
        from pettingzoo import spec
    except ImportError:
        return None
    for game in (RegisteredGame("parallel", env_id), RegisteredGame("aec", env_id)):
        with contextlib.suppress(Exception):
            spec(game.kind, env_id)
            return game
    return None
