"""Does the assignments of one lane: some of a worker's envs, with a policy and a link of their own."""

from __future__ import annotations

import time
from collections.abc import Sequence
from operator import sub
from typing import Any

import numpy as np

from tfdist.cluster.resources import seconds_blocked
from tfdist.config import tagged
from tfdist.envs.pool import EnvPool
from tfdist.envs.sampler import Sample, Sampler, play
from tfdist.errors import TfdistError
from tfdist.experience import flatten, take_columns, weighted_mean
from tfdist.policy.engines import Runner, TensorFlowEngine
from tfdist.policy.program import Graph
from tfdist.policy.snapshot import Snapshot
from tfdist.tasks.link import Link
from tfdist.tasks.snapshot_reader import SnapshotReader
from tfdist.wire.reports import write_report


def _idle_clocks() -> tuple[float, float]:
    """This thread's and the process's. A thread that is blocked while its process computes waits for the GIL."""
    return seconds_blocked(), time.monotonic() - time.process_time()


class Player:
    def __init__(
        self, pool: EnvPool, runner: Runner, link: Link, reader: SnapshotReader, generator: np.random.Generator
    ) -> None:
        self._pool, self._runner, self._link, self._reader = pool, runner, link, reader
        self._sampler = Sampler(pool, runner, generator, self._stepped)

    def work(self) -> None:
        self._link.work(self._sample, [self._pool.warnings])

    def evaluate(self, snapshot: Snapshot, work: Any, share: tuple[int, int]) -> Sample:
        self._link.begin()
        self._runner.load(snapshot)
        options = {"max_steps": work.max_steps, "deterministic": work.deterministic, "on_step": self._stepped}
        return play(
            self._pool, self._runner, work.episodes, list(work.seed), share=share, first_env=work.first_env, **options
        )

    def _stepped(self, steps: int) -> None:
        self._link.stepped(steps, self._pool.watchdog.rest)

    def _sample(self, assignment: Any) -> Any:
        if self._runner.version < assignment.policy_version:
            self._snapshot = self._reader.read(assignment, self._link)
            self._runner.load(self._snapshot)
        envs, before = list(assignment.envs), _idle_clocks()
        if assignment.unroll_steps:
            sample = self._sampler.unrolls(envs, assignment.unroll_steps)
        else:
            options = [tagged.loads(text) for text in assignment.episodes.reset_options]
            sample = self._sampler.episodes(envs, seeds=[None] * len(envs), options=options)
        sample.waiting_seconds = max(min(*map(sub, _idle_clocks(), before), sample.env_seconds), 0.0)
        outputs = self._compute(assignment, sample) if assignment.HasField("function") else None
        return write_report(sample, self._runner.version, outputs)

    def _compute(self, assignment: Any, sample: Sample) -> Sequence[np.ndarray]:
        """The mean of the chief's function over the batch, or over each episode."""
        function = assignment.function
        if function.id != self._link.function_id:
            self._function = TensorFlowEngine(Graph.from_files(function.graph))
            self._link.function_id = function.id
        self._function.load(self._snapshot.weights)
        batches = [unrolls.experience(self._pool.spaces) for unrolls in sample.unrolls]
        parts = batches if assignment.unroll_steps else [take_columns(batch, 0) for batch in batches]
        results = [self._function.run([*flatten(part), np.array(function.arguments, np.float32)]) for part in parts]
        outputs = weighted_mean(results, [1] * len(results))
        if not all(np.isfinite(output).all() for output in outputs):
            raise TfdistError(
                f"the loss or its gradient is NaN or infinite at policy version {self._runner.version}, so it was not "
                "sent. Lower the learning rate, or check the loss and the size of the observations and rewards."
            )
        return outputs
