"""Runs policies for a game's agents, whose number changes from step to step."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.envs.multiagent.teams import Player, RandomTeam, Team
from tfdist.policy.engines import Engine, FixedRows, LiteRTEngine, TensorFlowEngine, as_decisions, litert_is_installed
from tfdist.policy.policy_set import AnyProgram, PolicySet, files_under, read_program
from tfdist.policy.program import Program, draw_noise
from tfdist.sampling.recording import Decisions

RANDOM = "random"


class PolicyPlayer:
    def __init__(self, program: Program, fixed_rows: bool) -> None:
        self._program, self.state_size, self.version = program, program.state_size, -1
        self.noise_kind: Hashable = program.noise
        is_litert = bool(program.graph.litert) and litert_is_installed()
        self._engine: Engine
        self._engine = LiteRTEngine(program.graph, FixedRows.ROWS) if is_litert else TensorFlowEngine(program.graph)
        self._fixed_rows, self._runs_in_blocks = fixed_rows, fixed_rows or is_litert
        self._in_blocks = lru_cache(256)(partial(FixedRows, self._engine))

    def load(self, weights: Sequence[np.ndarray], version: int) -> None:
        self._engine.load(weights)
        self.version = version

    def noise(self, generator: np.random.Generator | None, count: int, rank: float) -> np.ndarray:
        return draw_noise(self._program.noise, generator, count, np.array([rank]))[:, 0]

    def act(
        self, frames: Sequence[np.ndarray], memory: np.ndarray | None, noise: np.ndarray, places: Sequence[int]
    ) -> Decisions:
        engine = self._engine
        if self._runs_in_blocks:
            engine = self._in_blocks(tuple(places) if self._fixed_rows else range(len(places)))
        outputs = engine.run((*frames, noise) if memory is None else (*frames, noise, memory))
        return as_decisions(self._program.spaces, outputs, memory is not None)


class PolicyTeam:
    """One version of a run's policies. The policy of a run with one agent plays any agent that it fits."""

    def __init__(self, program: AnyProgram, fixed_rows: bool = False, snapshot: Snapshot | None = None) -> None:
        self._program = program
        programs = program.programs if isinstance(program, PolicySet) else {"": program}
        self._players = {name: PolicyPlayer(own, fixed_rows) for name, own in programs.items()}
        if snapshot:
            self.load(snapshot)

    def load(self, snapshot: Snapshot) -> None:
        for name, player in self._players.items():
            player.load(snapshot.weights_of(name) if name else snapshot.weights, snapshot.version)

    def player_of(self, agent: str, spaces: Spaces) -> Player:
        if isinstance(self._program, PolicySet):
            return self._players[self._program.cast.policy_of(agent, spaces)]
        if not self._program.spaces.fits(spaces):
            raise ConfigError(
                f"the agent {agent} has {spaces}, but its opponent's policy is for {self._program.spaces}"
            )
        return self._players[""]


def opponent_files(number: int, program: AnyProgram, snapshot: Snapshot) -> dict[str, bytes]:
    """How the opponent at that position travels beside a run's program."""
    files = {**program.to_files(), "snapshot.bin": snapshot.data}
    return {f"opponents/{number}/{name}": data for name, data in files.items()}


def read_opponents(files: Mapping[str, bytes]) -> dict[str, Team]:
    teams: dict[str, Team] = {}
    for number, name in enumerate(json.loads(files["opponents.json"])):
        own = files_under(files, f"opponents/{number}/")
        teams[name] = PolicyTeam(read_program(own), True, Snapshot.unpack(own["snapshot.bin"])) if own else RandomTeam()
    return teams
