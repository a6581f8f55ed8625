"""Does the assignments of one lane: some of a worker's envs, with a policy and a connection of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from tfdist.cluster.ps.reader import SnapshotReader, satisfies
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.reports import write_report
from tfdist.cluster.worker.connection import LaneConnection
from tfdist.cluster.worker.waiting import WaitingShare
from tfdist.config import tagged
from tfdist.core.errors import TfdistError
from tfdist.core.experience import flatten, take_columns, weighted_mean
from tfdist.core.snapshot import Snapshot
from tfdist.envs.pool import EnvPool, EnvState, Pool
from tfdist.policy.engines import Runner, TensorFlowEngine
from tfdist.policy.program import Graph
from tfdist.sampling.evaluation import play
from tfdist.sampling.sampler import Sample, Sampler, SamplingOptions, episode_cap


class Lane(ABC):
    def __init__(self, pool: Pool, connection: LaneConnection, reader: SnapshotReader) -> None:
        self._pool, self.connection, self._reader = pool, connection, reader
        self._snapshot: Snapshot | None = None
        self._env_state: EnvState = dict(connection.welcome.env_state)
        self._waiting = WaitingShare()

    @abstractmethod
    def _act_with(self, snapshot: Snapshot) -> None: ...

    @abstractmethod
    def _collect(self, assignment: pb.Assignment) -> Sample: ...

    @abstractmethod
    def _play(self, work: pb.EvaluationWork, share: tuple[int, int]) -> Sample: ...

    def _outputs(self, assignment: pb.Assignment, sample: Sample, snapshot: Snapshot) -> Sequence[np.ndarray] | None:
        """What to report in place of the experience."""
        return None

    def work(self) -> NoReturn:
        self.connection.work(self._sample, lambda: self._pool.warnings)

    def _sample(self, assignment: pb.Assignment) -> pb.ReportRequest:
        snapshot = self._load(assignment)
        self._waiting.start()
        self._env_state = dict(assignment.env_state) or self._env_state
        if self._env_state:
            self._pool.set_state(list(assignment.envs), self._env_state)
        sample = self._collect(assignment)
        sample.waiting_seconds = self._waiting.of(sample.env_seconds)
        return write_report(sample, snapshot.version, self._outputs(assignment, sample, snapshot))

    def _load(self, assignment: pb.Assignment) -> Snapshot:
        if self._snapshot is None or not satisfies(self._snapshot.version, assignment):
            from_chief = partial(self.connection.read_snapshot, assignment)
            self._snapshot = self._reader.read(assignment, self.connection.welcome, from_chief)
            self._act_with(self._snapshot)
        return self._snapshot

    def evaluate(self, snapshot: Snapshot, work: pb.EvaluationWork, share: tuple[int, int]) -> Sample:
        """With a `share` of (i, n), it plays only every n-th episode, from the i-th."""
        self.connection.restart_progress()
        self._act_with(snapshot)
        return self._play(work, share)


class EnvLane(Lane):
    """For envs with one agent."""

    def __init__(
        self,
        pool: EnvPool,
        runner: Runner,
        generators: Sequence[np.random.Generator],
        connection: LaneConnection,
        reader: SnapshotReader,
    ) -> None:
        super().__init__(pool, connection, reader)
        self._envs, self._runner = pool, runner
        self._sampler = Sampler(pool, runner, generators, connection.count_steps)
        self._functions: dict[str, TensorFlowEngine] = {}  # only the last one is kept

    def _act_with(self, snapshot: Snapshot) -> None:
        self._runner.load(snapshot)

    def _collect(self, assignment: pb.Assignment) -> Sample:
        envs = list(assignment.envs)
        if assignment.unroll_steps:
            how = SamplingOptions(assignment.noise_correlation, assignment.hindsight_steps)
            return self._sampler.unrolls(envs, assignment.unroll_steps, how)
        options = [tagged.loads(text) for text in assignment.episodes.reset_options]
        return self._sampler.episodes(envs, seeds=[None] * len(envs), options=options)

    def _outputs(self, assignment: pb.Assignment, sample: Sample, snapshot: Snapshot) -> Sequence[np.ndarray] | None:
        """The mean of the chief's function over the batch, or over each episode."""
        if not assignment.HasField("function"):
            return None
        function = assignment.function
        if function.id not in self._functions:
            self._functions = {function.id: TensorFlowEngine(Graph.from_files(function.graph))}
        engine = self._functions[function.id]
        engine.load(snapshot.weights)
        batches = [unrolls.experience(self._envs.spaces) for unrolls in sample.unrolls]
        parts = batches if assignment.unroll_steps else [take_columns(batch, 0) for batch in batches]
        results = [engine.run([*flatten(part), np.array(function.arguments, np.float32)]) for part in parts]
        outputs = weighted_mean(results, [1] * len(results))
        if not all(np.isfinite(output).all() for output in outputs):
            raise TfdistError(
                f"the loss or its gradient is NaN or infinite at policy version {snapshot.version}, so it was not "
                "sent. Lower the learning rate, or check the loss and the size of the observations and rewards."
            )
        return outputs

    def _play(self, work: pb.EvaluationWork, share: tuple[int, int]) -> Sample:
        return play(
            self._envs,
            self._runner,
            work.episodes,
            list(work.seed),
            share=share,
            first_env=work.first_env,
            skipped=work.skipped,
            max_steps=work.max_steps or episode_cap(self._envs, work.longest_episode),
            deterministic=work.deterministic,
            on_step=self.connection.count_steps,
        )
