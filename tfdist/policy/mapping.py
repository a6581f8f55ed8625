"""Decides which policy controls each agent of an env. An env with one agent has just one policy."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple, flatdim

from tfdist.config.schema import Config
from tfdist.config.values import suggestion
from tfdist.core.critic_only import keys_within, part_keys, space_without, without_parts
from tfdist.core.env_spaces import EnvSpaces, list_names
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.sets import SetRules, sets_in
from tfdist.core.spaces import Spaces


@dataclass(frozen=True)
class PolicySpec:
    """Describes one policy of a run: its spaces, the agents that it plays, and whether it learns."""

    spaces: Spaces
    patterns: tuple[str, ...] = ()
    """Patterns for the names of the policy's agents. With no pattern, it plays every agent that has its spaces."""
    learns: bool = True
    sees_state: bool = False
    """True if the policy has a central critic, which sees the global state of a multi-agent env."""
    critic_only: tuple[str, ...] = ()
    """The keys of the parts of `spaces` that only critics see."""

    @property
    def acting_spaces(self) -> Spaces:
        """The spaces that the policy acts on, which lack the parts that only critics see."""
        return without_parts(self.spaces, self.critic_only)

    def can_act_with(self, spaces: Spaces, fits: Callable[[Spaces, Spaces], bool] = Spaces.fits) -> bool:
        """Checks whether the policy can act for an agent with these spaces, which may lack parts only critics see."""
        return fits(self.acting_spaces, without_parts(spaces, self.critic_only))


@dataclass(frozen=True, eq=False)
class PolicyMapping:
    """Holds a run's policies by name, and finds the policy of each agent in `env`."""

    env: EnvSpaces
    policies: Mapping[str, PolicySpec]

    @classmethod
    def of(cls, config: Config, env: EnvSpaces) -> PolicyMapping:
        """Maps `env`'s agents to policies as `config` asks. Raises `ConfigError` if a setting does not suit `env`."""
        _refuse_unsuited_settings(config, env)
        SetRules.of(config).require_effect(spaces.observation.space for spaces in env.distinct)
        patterns = {name: policy.agents for name, policy in config.policies.items()}
        policies = {}
        for name, spaces in (_spaces_by_pattern(patterns, env) if patterns else _default_policies(env)).items():
            learns = not (name in config.policies and config.policies[name].frozen)
            sees_state = learns and getattr(config.of_policy(name).algorithm, "central_critic", False)
            critic_only = keys_within(spaces, config.critic_only) if learns else ()
            policies[name] = PolicySpec(spaces, patterns.get(name, ()), learns, sees_state, critic_only)
        _check_critic_only(config, policies)
        mapping = cls(env, policies)
        if mapping.needs_state and env.state is None and not env.lists_all_agents:
            raise ConfigError("algorithm.central_critic needs the env's state() or its possible_agents; add one")
        if config.self_play:
            mapping.require_sides("self_play", 2)
        if config.opponents:
            mapping.require_sides("evaluation.opponents", 1)
        return mapping

    @classmethod
    def default(cls, env: EnvSpaces) -> PolicyMapping:
        """Returns the mapping in which all agents with the same spaces share one policy."""
        return cls(env, {name: PolicySpec(spaces) for name, spaces in _default_policies(env).items()})

    @property
    def learners(self) -> list[str]:
        """The names of the policies that are not frozen."""
        return [name for name, policy in self.policies.items() if policy.learns]

    def select(self, wanted: str | None, how: str = "policy={!r}") -> str:
        """Returns the policy name `wanted` once it is checked, or for None the name of the only policy that learns.

        If several learn, the error shows how to name one by the format string `how`, such as "policy={!r}".
        """
        names = list(self.policies)
        if wanted is None and len(self.learners) > 1:
            example = how.format(self.learners[0])
            raise ConfigError(f"the run has the policies {', '.join(names)}; name one, as in {example}")
        if wanted is not None and wanted not in names:
            raise ConfigError(f"the run has no policy {wanted!r:.80}; {suggestion(str(wanted), names)}")
        return self.learners[0] if wanted is None else wanted

    def prefix(self, policy: str, separator: str = "/") -> str:
        """Returns the prefix of the names under which a policy's variables are stored. It is empty with one agent."""
        return policy + separator if self.env.is_game else ""

    def policy_of(self, agent: str, spaces: Spaces) -> str:
        """Returns the name of the policy that plays an agent. Raises `ConfigError` if none fits, or two claim it."""
        patterns = {name: policy.patterns for name, policy in self.policies.items() if policy.patterns}
        names = [_policy_by_pattern(patterns, agent)] if patterns else list(self.policies)
        for name in names:
            if self.policies[name].spaces is spaces or self.policies[name].spaces.fits(spaces):
                return name
        for name in names:
            if self.policies[name].can_act_with(spaces):
                return name
        known = "; ".join(f"{name} is for {self.policies[name].spaces}" for name in names)
        raise ConfigError(f"the agent {agent} has {spaces}, but of the run's policies, {known}. Make them equal.")

    def require_policies_for(self, env: EnvSpaces) -> None:
        """Raises `ConfigError` unless each agent of `env` has a policy."""
        for agent in env.agents:
            self.policy_of(agent, env.spaces_of(agent))

    def require_fit(
        self, env: EnvSpaces, name: str, *, trains: bool, fits: Callable[[Spaces, Spaces], bool] = Spaces.fits
    ) -> None:
        """Raises `ConfigError` unless the policies can act in `env`, which the message calls `name`.

        If `trains` is false, the env is only for evaluation, and may have other agents than the training env. In an env
        with one agent, the function `fits` compares the policy's spaces with the agent's.
        """
        if not (self.env.is_game and env.is_game):
            ours = self.env.distinct[0]
            policy = PolicySpec(ours) if trains or self.env.is_game else self.policies[ONLY_POLICY]
            if self.env.is_game or env.is_game or not policy.can_act_with(env.distinct[0], fits):
                fix = ours.how_to_fit(env.distinct[0])
                raise ConfigError(f"{name} has {env}, but the policy is for {self.env}; {fix}")
        elif trains and not (self.env.fits(env) and (not self.needs_state or env.state == self.env.state)):
            raise ConfigError(f"the envs differ: one has {self.env}, and {name} has {env}, or another state()")
        else:
            self.require_policies_for(env)

    def require_one_agent(self, feature: str, fix: str) -> None:
        if self.env.is_game:
            raise ConfigError(f"{feature} cannot go with an env that has several agents; {fix}")

    # Sides

    @property
    def sides(self) -> list[str]:
        """The names of the sides of a game: the policies that learn, or if there is only one policy, the agents."""
        return self.learners if len(self.policies) > 1 else list(self.env.agents)

    def side_of(self, agent: str, policy: str) -> str:
        return policy if len(self.policies) > 1 else agent

    def require_sides(self, key: str, learning: int) -> None:
        """Raises `ConfigError` unless the env is a game with opposing sides, of which at least `learning` learn.

        `key` is the setting that needs an opponent, for the message.
        """
        if not self.env.is_game:
            raise ConfigError(f"{key}: this run's env has one agent, so there is no seat for one; leave it out")
        if len(self.policies) == 1 and not self.env.lists_all_agents:
            raise ConfigError(f"{key}: the env has no possible_agents, so name its sides as two or more `policies`")
        if len(self.sides) < learning or (len(self.policies) == 1 and len(self.sides) < 2):
            raise ConfigError(f"{key} needs two sides, but only {self.sides[0]} learns; unset it")

    # What is recorded

    @property
    def needs_state(self) -> bool:
        return any(policy.sees_state for policy in self.policies.values())

    @cached_property
    def state_space(self) -> Box:
        """The space of a central critic's input: the env's `state()`, or else all agents' observations in a row."""
        if self.env.state is not None:
            return self.env.state
        size = sum(flatdim(self.env.spaces_of(agent).observation.space) for agent in self.env.agents)
        return Box(-np.inf, np.inf, (size,))

    @cached_property
    def recorded_spaces(self) -> dict[str, Spaces]:
        """The spaces in which each learning policy's steps are recorded. A central critic adds the global state."""
        recorded = {name: self.policies[name].spaces for name in self.learners}
        for name, own in recorded.items():
            if self.policies[name].sees_state:
                recorded[name] = Spaces(Tuple([own.observation.space, self.state_space]), own.action.space, own.masked)
        return recorded

    @property
    def frame_bytes(self) -> int:
        """The most bytes that the observations of one env step take when they are recorded."""
        return self.env.most_active * max(spaces.frame_bytes for spaces in self.recorded_spaces.values())

    @property
    def action_bytes(self) -> int:
        """The most bytes that the actions of one env step take when they are recorded."""
        return self.env.most_active * max(spaces.action_bytes for spaces in self.recorded_spaces.values())

    def to_json(self) -> dict[str, Any]:
        roles = {name: {**vars(policy), "spaces": policy.spaces.to_json()} for name, policy in self.policies.items()}
        return {"roster": self.env.to_json(), "roles": roles}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> PolicyMapping:
        policies = {
            name: PolicySpec(
                Spaces.from_json(own["spaces"]),
                tuple(own["patterns"]),
                own["learns"],
                own["sees_state"],
                tuple(own.get("critic_only", ())),
            )
            for name, own in data["roles"].items()
        }
        return cls(EnvSpaces.from_json(data["roster"]), policies)

    def describe(self) -> list[str]:
        """Returns lines that tell the user which policy controls which agents, and how each `Sequence` is read."""
        agents: dict[str, list[str]] = {name: [] for name in self.policies}
        for agent in self.env.agents:
            agents[self.policy_of(agent, self.env.spaces_of(agent))].append(agent)
        state = "the env's state()" if self.env.state is not None else "all observations"
        parts = [
            f"{name}{'' if policy.learns else ' (frozen)'} plays {list_names(agents[name])}"
            + f", with a critic that sees {state}" * policy.sees_state
            for name, policy in self.policies.items()
        ]
        sets = dict.fromkeys(line for policy in self.policies.values() for line in _describe_sets(policy.spaces))
        return [f"Policies: {'; '.join(parts)}."] * self.env.is_game + list(sets)


def _describe_sets(spaces: Spaces) -> list[str]:
    """Returns a line for each `Sequence` of an observation, with a hint if the action may be meant to index it."""
    may_choose = isinstance(spaces.action.space, Discrete) and not spaces.observation.chosen_set
    lines = []
    for (key, _), one in zip(sets_in(spaces.observation.space), spaces.observation.sets, strict=True):
        line = f"{one.whole.name} is a set of at most {one.space.capacity:,} items, in no order"
        hint = f". If the action is the index of one, set choose={one_line(key)}" * may_choose
        lines.append(f"{line}{', and the action chooses one' * one.space.is_chosen}{hint}.")
    return lines


def require_evaluation_fit(config: Config, mapping: PolicyMapping, env: EnvSpaces, name: str) -> None:
    """Raises `ConfigError` unless a run's policies can be evaluated in `env`, which the message calls `name`."""
    # A policy that has learned without envs takes masks, whether or not an env would give any.
    mapping.require_fit(env, name, trains=False, fits=Spaces.fits if config.source.has_envs else Spaces.can_play)


def _refuse_unsuited_settings(config: Config, env: EnvSpaces) -> None:
    """Raises `ConfigError` if a multi-agent setting is used with a single-agent env, or the other way round."""
    if not env.is_game:
        if keys := config.keys_for_several_agents:
            raise ConfigError(f"{keys[0]} is for a PettingZoo env with several agents, but this env has one; unset it")
        return
    if config.data:
        raise ConfigError(
            "data holds one agent's decisions, so it cannot go with an env that has several agents; unset it"
        )
    for settings in (config.of_policy(name).algorithm for name in config.policies or [ONLY_POLICY]):
        if settings.name == "a3c":
            raise ConfigError("algorithm: a3c cannot train several agents, since workers compute no gradients; use a2c")
        for key in ("hindsight", "noise_correlation"):
            if getattr(settings, key, None):
                raise ConfigError(f"algorithm.{key} cannot go with an env that has several agents; unset it")


def _check_critic_only(config: Config, policies: Mapping[str, PolicySpec]) -> None:
    """Raises `ConfigError` if the `critic_only` setting names an unknown key, or hides what a policy must see."""
    spaces = [policy.spaces.observation.space for policy in policies.values() if policy.learns]
    known = dict.fromkeys(key for space in spaces for key in part_keys(space))
    for key in config.critic_only:
        if not known:
            raise ConfigError(
                f"critic_only names keys of a Dict observation, but the observation is {spaces[0]!s:.200}. Make it a "
                "Dict, in the env or for a table in observation_space, or unset critic_only."
            )
        if key not in known:
            raise ConfigError(f"critic_only: the observation has no {key!r:.80}; {suggestion(key, known):.500}")
    for name, policy in policies.items():
        if space_without(policy.spaces.observation.space, policy.critic_only) is None:
            raise ConfigError("critic_only: it names every part of the observation; leave the policy at least one")
        if policy.spaces.observation.chosen_set and not policy.acting_spaces.observation.chosen_set:
            raise ConfigError(f"critic_only: the policy must see {config.choose} to choose from it; leave that out")
        if policy.critic_only and config.of_policy(name).algorithm.name == "dqn":
            raise ConfigError("critic_only: dqn acts by its Q-values, so it has no separate critic; use ppo or impala")


def _matches(agent: str, patterns: tuple[str, ...]) -> bool:
    return any(agent == pattern or fnmatchcase(agent, pattern) for pattern in patterns)


def _policy_by_pattern(patterns: Mapping[str, tuple[str, ...]], agent: str) -> str:
    names = [name for name, own in patterns.items() if _matches(agent, own)]
    if not names:
        raise ConfigError(f"policies: none covers the agent {agent}. Add it to the `agents` of one, or add a policy.")
    if len(names) > 1:
        raise ConfigError(f"policies: {names[0]} and {names[1]} both cover the agent {agent}. Narrow their `agents`.")
    return names[0]


def _spaces_by_pattern(patterns: Mapping[str, tuple[str, ...]], env: EnvSpaces) -> dict[str, Spaces]:
    for name, own in patterns.items():
        if not any(_matches(agent, own) for agent in env.agents):
            raise ConfigError(
                f"policies.{name}.agents: no agent matches {', '.join(own)}. The env has {list_names(env.agents, 20)}."
            )
    first_agents: dict[str, str] = {}
    for agent in env.agents:
        name = _policy_by_pattern(patterns, agent)
        first = first_agents.setdefault(name, agent)
        if env.agents[first] != env.agents[agent]:
            raise ConfigError(
                f"policies.{name}: its agents' spaces differ. {first} has {env.spaces_of(first)}, but {agent} has "
                f"{env.spaces_of(agent)}. Give each a policy of its own, or pad the spaces with a wrapper."
            )
    return {name: env.spaces_of(first_agents[name]) for name in patterns}


def _default_policies(env: EnvSpaces) -> dict[str, Spaces]:
    """Returns the spaces of one policy for each group of agents with equal spaces, by the policy's name.

    A policy is named by the common prefix of its agents' names.
    """
    if len(env.distinct) == 1:
        return {ONLY_POLICY: env.distinct[0]}
    stems = []
    for position in range(len(env.distinct)):
        prefix = os.path.commonprefix(env.agents_with(position))  # noqa: RUF071
        common = re.sub(r"[^\w-]", "", prefix, flags=re.ASCII)
        stems.append(common.rstrip("0123456789").strip("_-")[:50] or ONLY_POLICY)
    names = [stem if stems.count(stem) == 1 else f"{stem}_{stems[:i].count(stem)}" for i, stem in enumerate(stems)]
    return dict(zip(names, env.distinct, strict=True))
