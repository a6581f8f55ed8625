"""A worker or an evaluator: it makes its envs, gets the acting graph, and does what the chief assigns."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import IO, Any

import numpy as np

from tfdist.config import tagged
from tfdist.config.schema import split_address
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvPool
from tfdist.envs.sampler import Sample, Sampler, open_pool, play, seed_globals
from tfdist.envs.watchdog import Watchdog
from tfdist.errors import TfdistError
from tfdist.experience import flatten, take_columns, weighted_mean
from tfdist.policy.engines import Runner, TensorFlowEngine
from tfdist.policy.program import Graph
from tfdist.policy.snapshot import Snapshot
from tfdist.tasks.link import Link, Posting
from tfdist.tasks.ps_client import ServerLost, SnapshotVariable
from tfdist.wire.reports import write_report

_SHUN_SECONDS = 30.0


def main(posting: Posting, stacks: IO[str], cleanup: contextlib.ExitStack) -> None:
    link = Link(posting)
    worker = Worker(posting, link, stacks)
    cleanup.callback(worker.close)
    link.serve(worker.session)


class SnapshotReader:
    """Reads from the parameter servers, and through the chief while none of them can be reached."""

    def __init__(self, link: Link, chief_host: str) -> None:
        self._link, self._chief_host = link, chief_host
        self._variables: dict[tuple[str, int, int], SnapshotVariable] = {}
        self._shunned: dict[tuple[str, int, int], float] = {}

    def read(self, assignment: Any) -> Snapshot:
        welcome = self._link.welcome
        listed = {(s.host or self._chief_host, s.port, s.index): s for s in assignment.parameter_servers}
        for gone in self._variables.keys() - listed.keys():
            self._variables.pop(gone).close()
        for key, server in listed.items():
            if time.monotonic() < self._shunned.get(key, 0):
                continue
            if key not in self._variables:
                self._variables[key] = SnapshotVariable(*key, welcome.lease_seconds)
            try:
                snapshot = self._variables[key].read(assignment.snapshot_bytes)
            except ServerLost as error:
                print(f"Cannot read from ps-{server.index} ({error}); trying elsewhere.", file=sys.stderr)
                self._shunned[key] = time.monotonic() + _SHUN_SECONDS
                continue
            if snapshot.session == welcome.session and snapshot.version >= assignment.policy_version:
                return snapshot
        return Snapshot.unpack(self._link.read_snapshot())


class Worker:
    def __init__(self, posting: Posting, link: Link, stacks: IO[str]) -> None:
        self._posting, self._link, self._stacks = posting, link, stacks
        self._reader = SnapshotReader(link, split_address(posting.chief)[0])
        self._pool: EnvPool | None = None
        self._pool_key: Any = None

    def session(self) -> None:
        welcome = self._link.welcome
        if not welcome.env_indices:
            self._link.idle()
        generator = np.random.default_rng(list(welcome.seed))
        seed_globals(generator)
        self._envs = pool = self._open_envs(welcome, generator.integers(2**31, size=len(welcome.env_indices)).tolist())
        self._runner = Runner(self._link.prepare(pool.spaces, pool.warnings), pool.size, list(welcome.env_ranks))
        self._sampler = Sampler(pool, self._runner, generator, self._stepped)
        self._link.work(self._do)

    def _open_envs(self, welcome: Any, seeds: list[int]) -> EnvPool:
        """Envs may take minutes to start, so they are kept across a restart of the chief."""
        key = (welcome.env, list(welcome.env_indices))
        if self._pool and key == self._pool_key:
            self._pool.reset(range(len(seeds)), seeds, [None] * len(seeds))
            self._pool.watchdog.rest()
            return self._pool
        self.close()
        watchdog = Watchdog(welcome.env_timeout_seconds, self._stacks)
        watchdog.pet()  # importing a simulator can hang too
        payload = self._posting.env
        factory = EnvFactory.from_pickle(payload) if payload else EnvFactory.from_text(welcome.env).resolved()
        first = welcome.env_indices[0] if self._posting.task.job == "worker" else 0
        self._pool, self._pool_key = open_pool(factory, welcome.env_indices, seeds, watchdog, first), key
        return self._pool

    def _stepped(self, steps: int) -> None:
        self._link.stepped(steps, self._envs.watchdog.rest)

    def _do(self, assignment: Any) -> Any:
        work = assignment.WhichOneof("work")
        if work == "evaluation":
            return write_report(self._evaluate(assignment.evaluation), self._runner.version)
        if self._runner.version < assignment.policy_version:
            self._snapshot = self._reader.read(assignment)
            self._runner.load(self._snapshot)
        envs = list(assignment.envs)
        if work == "unroll_steps":
            sample = self._sampler.unrolls(envs, assignment.unroll_steps)
        else:
            options = [tagged.loads(text) for text in assignment.episodes.reset_options]
            sample = self._sampler.episodes(envs, seeds=[None] * len(envs), options=options)
        outputs = self._compute(assignment, sample) if assignment.HasField("function") else None
        return write_report(sample, self._runner.version, outputs)

    def _compute(self, assignment: Any, sample: Sample) -> list[np.ndarray]:
        """The mean of the chief's function over the batch, or over each episode."""
        function = assignment.function
        if function.id != self._link.function_id:
            self._function, self._link.function_id = (
                TensorFlowEngine(Graph.from_files(function.graph.files)),
                function.id,
            )
        self._function.load(self._snapshot.weights)
        batches = [unrolls.experience(self._envs.spaces) for unrolls in sample.unrolls]
        parts = batches if assignment.unroll_steps else [take_columns(batch, 0) for batch in batches]
        results = [self._function.run([*flatten(part), np.array(function.arguments, np.float32)]) for part in parts]
        outputs = weighted_mean(results, [1] * len(results))
        if not all(np.isfinite(output).all() for output in outputs):
            raise TfdistError(
                f"the loss or its gradient is NaN or infinite at policy version {self._runner.version}, so it was not "
                "sent. Lower the learning rate, or check the loss and the size of the observations and rewards."
            )
        return outputs

    def _evaluate(self, work: Any) -> Sample:
        self._runner.load(Snapshot.unpack(work.snapshot))
        options = {"max_steps": work.max_steps, "deterministic": work.deterministic}
        return play(self._envs, self._runner, work.episodes, list(work.seed), on_step=self._stepped, **options)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()
