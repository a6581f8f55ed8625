"""Does the assignments of a lane whose envs have several agents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from tfdist.cluster.ps.reader import SnapshotReader
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.worker.connection import LaneConnection
from tfdist.cluster.worker.lane import Lane
from tfdist.core.snapshot import Snapshot
from tfdist.envs.multiagent.pool import GamePool
from tfdist.envs.multiagent.sampler import GameEvaluator, GameSampler, PastOpponents
from tfdist.envs.multiagent.teams import Team
from tfdist.policy.players import PolicyTeam, read_opponents
from tfdist.policy.policy_set import PolicySet
from tfdist.sampling.evaluation import episode_seeds, join_rounds
from tfdist.sampling.sampler import Sample, episode_cap


class GameLane(Lane):
    def __init__(
        self,
        pool: GamePool,
        policies: PolicySet,
        files: Mapping[str, bytes],
        generators: Sequence[np.random.Generator],
        ranks: Sequence[float],
        connection: LaneConnection,
        reader: SnapshotReader,
    ) -> None:
        """`files` are those that the chief prepared it with."""
        super().__init__(pool, connection, reader)
        self._games, self._policies, self._files, self._generators, self._ranks = (
            pool,
            policies,
            files,
            generators,
            ranks,
        )
        self._team = PolicyTeam(policies, connection.welcome.fixed_rows)
        self._past: dict[str, Team] = {}
        self._sampler: GameSampler | None = None  # an evaluator's lane never needs one

    def _act_with(self, snapshot: Snapshot) -> None:
        self._team.load(snapshot)

    def _collect(self, assignment: pb.Assignment) -> Sample:
        self._sampler = self._sampler or GameSampler(
            self._games, self._policies.cast, self._team, self._generators, self._ranks, self.connection.count_steps
        )
        past = self._past_opponents(assignment.past_opponents)
        return self._sampler.unrolls(list(assignment.envs), assignment.unroll_steps, past)

    def _past_opponents(self, message: pb.PastOpponents) -> PastOpponents:
        fixed_rows = self.connection.welcome.fixed_rows
        for version, data in message.snapshots.items():
            self._past[str(version)] = PolicyTeam(self._policies, fixed_rows, Snapshot.unpack(data))
        self._past = {name: self._past[name] for name in map(str, message.versions)}
        return PastOpponents(self._past, message.share)

    def _play(self, work: pb.EvaluationWork, share: tuple[int, int]) -> Sample:
        opponents: Mapping[str, Team] = {
            str(number): PolicyTeam(self._policies, True, Snapshot.unpack(data))
            for number, data in enumerate(work.rivals)
        }
        evaluator = GameEvaluator(
            self._games, self._policies.cast, self._team, opponents or self._opponents, self.connection.count_steps
        )
        rounds = evaluator.rounds(
            episode_seeds(list(work.seed), work.episodes, work.skipped)[share[0] :: share[1]],
            work.first_env + share[0],
            share[1],
            max_steps=work.max_steps or episode_cap(self._games, work.longest_episode),
            deterministic=work.deterministic,
        )
        return join_rounds(rounds)

    @cached_property
    def _opponents(self) -> Mapping[str, Team]:
        return read_opponents(self._files)
