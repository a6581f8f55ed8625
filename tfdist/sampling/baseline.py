"""Plays a run's baseline, which is the user's own rule or else random actions, in place of the policies that learn."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial

import numpy as np

from tfdist.config.secrets import masked_traceback
from tfdist.config.values import describe
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.policy.engines import Decisions
from tfdist.policy.mapping import PolicyMapping
from tfdist.sampling.players import Player, RandomPlayer, Team

Rule = Callable[..., Nest]
"""A user's function that returns an action, given an observation and, if it takes one, the action mask."""


class RulePlayer:
    """Chooses actions for any number of agents by calling a user's rule with each one's observation."""

    version = 0
    state_size = 0
    noise_kind: Hashable = "none"

    def __init__(self, rule: Rule, spaces: Spaces) -> None:
        self._call = _taking_mask(rule)
        self._name = describe(rule)
        self._spaces = spaces

    def noise(self, generator: np.random.Generator | None, count: int, rank: float) -> np.ndarray:
        return np.zeros(count)

    def act(
        self,
        frames: Sequence[np.ndarray],
        state: np.ndarray | None = None,
        noise: np.ndarray | None = None,
        places: Sequence[int] = (),
    ) -> Decisions:
        chosen = [self._decide(frame) for frame in zip(*frames, strict=True)]
        return Decisions(
            *self._spaces.both_forms(map(np.array, zip(*chosen, strict=True))), np.zeros(len(chosen)), None
        )

    def _decide(self, frame: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the rule's action for one observation, in the form that a policy samples."""
        spaces = self._spaces
        observation, mask = spaces.split([array.copy() for array in frame])
        items = spaces.observation.chosen_set
        if items:
            mask = mask[frame[items.mask_position]]
        try:
            action = self._call(
                spaces.observation.unpadded(observation) if spaces.observation.sets else observation, mask
            )
        except Exception as error:
            raise ConfigError(f"baseline: {self._name} raised:\n{masked_traceback(error)}") from error
        try:
            sampled = spaces.as_sampled(action)
        except ValueError as error:
            raise ConfigError(f"baseline: {self._name} returned an action that does not fit: {error}") from None
        if items and sampled[0] >= len(mask):
            raise ConfigError(
                f"baseline: {self._name} returned {action!r:.100}, but {items.whole.name} has only {len(mask)} items "
                "there. Return the index of one of them."
            )
        if spaces.masked and not spaces.allows(frame[-1], sampled):
            raise ConfigError(
                f"baseline: {self._name} returned {action!r:.100}, which is not legal there. Give it a parameter "
                "`mask`, and choose among the actions that this allows."
            )
        return sampled


def _taking_mask(rule: Rule) -> Callable[[Nest, np.ndarray | None], Nest]:
    """Returns a rule as a function of observation and mask. It gets the mask as `mask`, or as a second required one."""
    try:
        parameters = inspect.signature(rule).parameters
    except ValueError:  # it is written in C
        return lambda observation, mask: rule(observation)
    if "mask" in parameters:
        return lambda observation, mask: rule(observation, mask=mask)
    required = [one for one in parameters.values() if one.default is one.empty and one.kind < one.VAR_POSITIONAL]
    return rule if len(required) == 2 else lambda observation, mask: rule(observation)


class BatchBaseline:
    """Acts for all the single-agent envs of a pool, by a user's rule, or at random if there is none."""

    version = 0
    state_size = 0

    def __init__(self, rule: Rule | None, spaces: Spaces, envs: int) -> None:
        self._rule = RulePlayer(rule, spaces) if rule else None
        self._random = RandomPlayer(spaces)
        self._envs = range(envs)
        self._playing = list(self._envs)

    def load(self, snapshot: Snapshot) -> None:
        self.version = snapshot.version

    def focus(self, envs: Sequence[int]) -> None:
        """Limits the rule to `envs`. The others have ended, and take random actions if a vector env steps them."""
        self._playing = list(envs)

    def noise(self, generator: np.random.Generator | None, steps: int, envs: slice = slice(None)) -> np.ndarray:
        count = len(self._envs[envs])
        return self._random.noise(generator, steps * count, 0.0).reshape(steps, count, -1)

    def act(self, frame: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray) -> Decisions:
        decisions = self._random.act(frame, state, noise)
        if self._rule:
            ruled = self._rule.act([array[self._playing] for array in frame])
            pairs = zip((*decisions.actions, *decisions.env_actions), (*ruled.actions, *ruled.env_actions), strict=True)
            for array, own in pairs:
                array[self._playing] = own
        return decisions


class BaselineTeam:
    """Acts for a multi-agent env's learning agents by a user's rule, or at random. Frozen policies play as usual."""

    def __init__(self, rule: Rule | None, mapping: PolicyMapping, policies: Team) -> None:
        self._player_for: Callable[[Spaces], Player] = cache(partial(RulePlayer, rule)) if rule else cache(RandomPlayer)
        self._mapping = mapping
        self._policies = policies

    def load(self, snapshot: Snapshot) -> None:
        self._policies.load(snapshot)

    def player_of(self, agent: str, spaces: Spaces) -> Player:
        learns = self._mapping.policies[self._mapping.policy_of(agent, spaces)].learns
        return self._player_for(spaces) if learns else self._policies.player_of(agent, spaces)
