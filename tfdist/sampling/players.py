"""Runs policies for the agents of a multi-agent env, where the number of agents changes from step to step."""

import itertools
import json
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.critic_only import frame_positions
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces, centre_and_radius
from tfdist.policy.engines import (
    Decisions,
    Engine,
    FixedRows,
    LiteRTEngine,
    TensorFlowEngine,
    as_decisions,
    litert_is_installed,
)
from tfdist.policy.program import Program, Programs, draw_noise, files_under


class Player(Protocol):
    """The interface of one policy that chooses actions for any number of agents in one call."""

    version: int
    state_size: int
    noise_kind: Hashable
    """A key that is equal for all policies that take the same kind of random numbers to sample their actions."""

    def noise(self, generator: np.random.Generator | None, count: int, rank: float) -> np.ndarray:
        """Draws the random numbers for sampling `count` actions. With no generator, the actions will be greedy."""

    def act(
        self, frames: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray, places: Sequence[int]
    ) -> Decisions:
        """Chooses an action for each agent's observation.

        `places` gives each agent a fixed row of the policy's input batch, so that float rounding is repeatable.
        """


class Team(Protocol):
    """The interface of a set of policies that together can act for every agent of a multi-agent env."""

    def load(self, snapshot: Snapshot) -> None: ...

    def player_of(self, agent: str, spaces: Spaces) -> Player: ...


class PolicyPlayer:
    """Chooses actions for any number of agents by running one policy's graph, in TensorFlow or LiteRT."""

    def __init__(self, program: Program, fixed_rows: bool) -> None:
        self.version = -1
        self.state_size = program.state_size
        self.noise_kind: Hashable = program.noise
        self._program = program
        is_litert = bool(program.graph.litert) and litert_is_installed()
        self._engine: Engine
        self._engine = LiteRTEngine(program.graph, FixedRows.ROWS) if is_litert else TensorFlowEngine(program.graph)
        self._fixed_rows = fixed_rows
        self._runs_in_blocks = fixed_rows or is_litert
        self._in_blocks = lru_cache(256)(partial(FixedRows, self._engine))

    def load(self, weights: Sequence[np.ndarray], version: int) -> None:
        self._engine.load(weights)
        self.version = version

    def noise(self, generator: np.random.Generator | None, count: int, rank: float) -> np.ndarray:
        return draw_noise(self._program.noise, generator, count, np.array([rank]))[:, 0]

    def act(
        self, frames: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray, places: Sequence[int]
    ) -> Decisions:
        engine = self._engine
        if self._runs_in_blocks:
            engine = self._in_blocks(tuple(places) if self._fixed_rows else range(len(places)))
        outputs = engine.run((*frames, noise) if state is None else (*frames, noise, state))
        return as_decisions(self._program.spaces, outputs, state is not None)


class PartialView:
    """Wraps a policy so that it gets only its own parts of each observation, and not those that only critics see."""

    def __init__(self, policy: Any, positions: Sequence[int]) -> None:
        """Wraps `policy`, whose observation is a list of arrays, so that it gets only the arrays at `positions`."""
        self._policy = policy
        self._positions = positions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def act(self, frames: Sequence[np.ndarray], *others: Any) -> Decisions:
        return self._policy.act([frames[position] for position in self._positions], *others)


class PolicyTeam:
    """Holds all of a run's policies at one version of their weights, and finds the policy that acts for each agent."""

    def __init__(self, programs: Programs, fixed_rows: bool) -> None:
        self._mapping = programs.mapping
        self._programs = programs.by_policy
        self._view_of = cache(PartialView)  # agents share a call only if they have the same player
        self._players = {name: PolicyPlayer(program, fixed_rows) for name, program in programs.by_policy.items()}

    def load(self, snapshot: Snapshot) -> None:
        for name, player in self._players.items():
            player.load(snapshot.weights_under(self._mapping.prefix(name)), snapshot.version)

    def player_of(self, agent: str, spaces: Spaces) -> Player:
        name = self._mapping.policy_of(agent, spaces)
        if self._programs[name].critic_only:
            return self._view_of(self._players[name], frame_positions(self._programs[name].spaces, spaces))
        return self._players[name]


class RandomPlayer:
    """A policy that takes each legal action with the same chance, for any number of agents.

    Where a Box lacks a bound, or has a huge one, its numbers lie within 1 of the allowed value that is nearest 0.
    """

    version = 0
    state_size = 0

    def __init__(self, spaces: Spaces) -> None:
        self._spaces = spaces
        leaves = spaces.action.leaves
        self._ranges = {leaf.name: centre_and_radius(leaf) for leaf in leaves if isinstance(leaf.space, Box)}
        self._width = sum(sum(leaf.choices) or leaf.size for leaf in leaves)
        self.noise_kind: Hashable = ("uniform", self._width)

    def noise(self, generator: np.random.Generator | None, count: int, rank: float) -> np.ndarray:
        return generator.random((count, self._width)) if generator else np.zeros((count, self._width))

    def act(
        self, frames: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray, places: Sequence[int] = ()
    ) -> Decisions:
        spaces = self._spaces
        column = 0
        option = 0
        actions = []
        for leaf in spaces.action.leaves:
            draws = noise[:, column : (column := column + (sum(leaf.choices) or leaf.size))]
            if leaf.choices:  # the legal option with the highest draw wins
                scores = draws + frames[-1][:, option : (option := option + draws.shape[1])] if spaces.masked else draws
                ends = itertools.pairwise(itertools.accumulate(leaf.choices, initial=0))
                chosen = np.array([scores[:, start:stop].argmax(1) for start, stop in ends]).T
            elif leaf.name in self._ranges:
                centre, radius = self._ranges[leaf.name]
                chosen = centre + (2 * draws - 1) * (radius + 0.5 * (leaf.space.dtype.kind != "f"))
            else:
                chosen = (draws < 0.5).astype(np.int32)
            actions.append(chosen.reshape(len(noise), *leaf.shape))
        return Decisions(*spaces.both_forms(actions), np.zeros(len(noise)), None)


class RandomTeam:
    """A set of policies with which every agent of a multi-agent env acts at random."""

    def __init__(self) -> None:
        self._player_for = cache(RandomPlayer)

    def load(self, snapshot: Snapshot) -> None:
        """Does nothing, since a random player has no weights."""

    def player_of(self, agent: str, spaces: Spaces) -> Player:
        return self._player_for(spaces)


def opponents_to_files(opponents: Mapping[str, tuple[Programs, Snapshot] | None]) -> dict[str, bytes]:
    """Packs an evaluation's opponents, by name, as files for an evaluator. None stands for the random opponent."""
    files = {"opponents.json": json.dumps(list(opponents)).encode()}
    for number, opponent in enumerate(opponents.values()):
        if opponent:
            programs, snapshot = opponent
            own = {**programs.to_files(), "snapshot.bin": snapshot.data}
            files |= {f"opponents/{number}/{name}": data for name, data in own.items()}
    return files


def opponents_from_files(files: Mapping[str, bytes]) -> dict[str, Team]:
    teams: dict[str, Team] = {}
    for number, name in enumerate(json.loads(files.get("opponents.json", "[]"))):
        if own := files_under(files, f"opponents/{number}/"):
            teams[name] = PolicyTeam(Programs.from_files(own), fixed_rows=True)
            teams[name].load(Snapshot.unpack(own["snapshot.bin"]))
        else:
            teams[name] = RandomTeam()
    return teams
