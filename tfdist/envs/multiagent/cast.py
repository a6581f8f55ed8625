"""Which policy plays each agent."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Tuple, flatdim

from tfdist.config.policies import ONLY_POLICY
from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces
from tfdist.envs.multiagent.roster import AnySpaces, Roster, some_of


@dataclass(frozen=True)
class Role:
    """What one policy does in a game."""

    spaces: Spaces
    patterns: tuple[str, ...] = ()
    """Of its agents' names. With none, it plays all that have its spaces."""
    learns: bool = True
    sees_state: bool = False
    """Whether it has a central critic."""


@dataclass(frozen=True, eq=False)
class Cast:
    roster: Roster
    roles: Mapping[str, Role]
    """By the policy's name."""

    @classmethod
    def of(cls, config: Config, roster: Roster) -> Cast:
        patterns = {name: policy.agents for name, policy in config.policies.items()}
        kinds = _kind_of_each(patterns, roster) if patterns else _default_policies(roster)
        roles = {}
        for name, spaces in kinds.items():
            learns = not (name in config.policies and config.policies[name].frozen)
            sees_state = learns and getattr(config.of_policy(name).algorithm, "central_critic", False)
            roles[name] = Role(spaces, patterns.get(name, ()), learns, sees_state)
        cast = cls(roster, roles)
        if cast.needs_state and roster.state is None and not roster.is_whole:
            raise ConfigError("algorithm.central_critic needs the env's state() or its possible_agents; add one")
        if config.self_play:
            cast.require_sides("self_play", 2)
        if config.opponents:
            cast.require_sides("evaluation.opponents", 1)
        return cast

    @property
    def learners(self) -> list[str]:
        return [name for name, role in self.roles.items() if role.learns]

    def policy_of(self, agent: str, spaces: Spaces) -> str:
        """Raises unless there is exactly one, and its spaces fit."""
        if patterns := {name: role.patterns for name, role in self.roles.items() if role.patterns}:
            names = [_covering(patterns, agent)]
        else:
            names = list(self.roles)
        for name in names:
            if self.roles[name].spaces is spaces or self.roles[name].spaces.fits(spaces):
                return name
        known = "; ".join(f"{name} is for {self.roles[name].spaces}" for name in names)
        raise ConfigError(f"the agent {agent} has {spaces}, but of the run's policies, {known}. Make them equal.")

    def refuse_unfit(self, other: AnySpaces, for_training: bool) -> None:
        """An env that is only played may have other agents, so long as each has a policy."""
        if not isinstance(other, Roster):
            raise ConfigError(f"the env has one agent, but the policies are for {self.roster}; name another env")
        if for_training and not (
            self.roster.fits(other) and (not self.needs_state or other.state == self.roster.state)
        ):
            raise ConfigError(f"the envs differ: one has {self.roster}, and another has {other}, or another state()")
        for agent in other.agents:
            self.policy_of(agent, other.spaces_of(agent))

    # Sides

    @property
    def sides(self) -> list[str]:
        """The seats that the learner takes in turn against an opponent: its policies, or with one, the agents."""
        return self.learners if len(self.roles) > 1 else list(self.roster.agents)

    def side_of(self, agent: str, policy: str) -> str:
        return policy if len(self.roles) > 1 else agent

    def require_sides(self, key: str, learning: int) -> None:
        """There must be two sides, and so many that learn."""
        if len(self.roles) == 1 and not self.roster.is_whole:
            raise ConfigError(f"{key}: the env has no possible_agents, so name its sides as two or more `policies`")
        if len(self.sides) < learning or (len(self.roles) == 1 and len(self.sides) < 2):
            raise ConfigError(f"{key} needs two sides, but only {self.sides[0]} learns; unset it")

    # What a central critic sees

    @property
    def needs_state(self) -> bool:
        return any(role.sees_state for role in self.roles.values())

    @cached_property
    def state_space(self) -> Box:
        """The env's `state()`, or else the latest observations of all agents, flat and in a row."""
        if self.roster.state is not None:
            return self.roster.state
        size = sum(flatdim(self.roster.spaces_of(agent).observation.space) for agent in self.roster.agents)
        return Box(-np.inf, np.inf, (size,))

    @cached_property
    def recorded_spaces(self) -> dict[str, Spaces]:
        """Those in which each learner's steps travel. With a central critic, the state is a part of the observation."""
        recorded = {name: self.roles[name].spaces for name in self.learners}
        for name, own in recorded.items():
            if self.roles[name].sees_state:
                recorded[name] = Spaces(Tuple([own.observation.space, self.state_space]), own.action.space, own.masked)
        return recorded

    def to_json(self) -> dict[str, Any]:
        roles = {name: {**vars(role), "spaces": role.spaces.to_json()} for name, role in self.roles.items()}
        return {"roster": self.roster.to_json(), "roles": roles}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Cast:
        roles = {
            name: Role(Spaces.from_json(role["spaces"]), tuple(role["patterns"]), role["learns"], role["sees_state"])
            for name, role in data["roles"].items()
        }
        return cls(Roster.from_json(data["roster"]), roles)

    def __str__(self) -> str:
        agents: dict[str, list[str]] = {name: [] for name in self.roles}
        for agent in self.roster.agents:
            agents[self.policy_of(agent, self.roster.spaces_of(agent))].append(agent)
        state = "the env's state()" if self.roster.state is not None else "all observations"
        parts = [
            f"{name}{'' if role.learns else ' (frozen)'} plays {some_of(agents[name])}"
            + f", with a critic that sees {state}" * role.sees_state
            for name, role in self.roles.items()
        ]
        return "; ".join(parts)


def _covering(patterns: Mapping[str, tuple[str, ...]], agent: str) -> str:
    names = [name for name, own in patterns.items() if any(agent == p or fnmatchcase(agent, p) for p in own)]
    if not names:
        raise ConfigError(f"policies: none covers the agent {agent}. Add it to the `agents` of one, or add a policy.")
    if len(names) > 1:
        raise ConfigError(f"policies: {names[0]} and {names[1]} both cover the agent {agent}. Narrow their `agents`.")
    return names[0]


def _kind_of_each(patterns: Mapping[str, tuple[str, ...]], roster: Roster) -> dict[str, Spaces]:
    first_agents: dict[str, str] = {}
    for name, own in patterns.items():
        if not any(agent == p or fnmatchcase(agent, p) for p in own for agent in roster.agents):
            raise ConfigError(
                f"policies.{name}.agents: no agent matches {', '.join(own)}. The env has {some_of(roster.agents, 20)}."
            )
    for agent in roster.agents:
        name = _covering(patterns, agent)
        first = first_agents.setdefault(name, agent)
        if roster.agents[first] != roster.agents[agent]:
            raise ConfigError(
                f"policies.{name}: its agents' spaces differ. {first} has {roster.spaces_of(first)}, but {agent} has "
                f"{roster.spaces_of(agent)}. Give each a policy of its own, or pad the spaces with a wrapper."
            )
    return {name: roster.spaces_of(first_agents[name]) for name in patterns}


def _default_policies(roster: Roster) -> dict[str, Spaces]:
    """One for each kind, which is named by what its agents' names begin with."""
    if len(roster.kinds) == 1:
        return {ONLY_POLICY: roster.kinds[0]}
    stems = []
    for kind in range(len(roster.kinds)):
        prefix = os.path.commonprefix(roster.agents_of(kind))  # noqa: RUF071
        common = re.sub(r"[^\w-]", "", prefix, flags=re.ASCII)
        stems.append(common.rstrip("0123456789").strip("_-")[:50] or ONLY_POLICY)
    names = [stem if stems.count(stem) == 1 else f"{stem}_{stems[:i].count(stem)}" for i, stem in enumerate(stems)]
    return dict(zip(names, roster.kinds, strict=True))
