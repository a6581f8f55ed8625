"""A worker or an evaluator: it makes its envs, gets the acting graph, and does what the chief assigns."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tfdist.cluster.child import Supervised, stop_on_sigterm
from tfdist.cluster.resources import allow_open_files
from tfdist.config.addresses import split_address
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import EnvLanes
from tfdist.envs.pool import EnvPool
from tfdist.envs.sampler import join_shares, seed_globals
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.policy.engines import Runner
from tfdist.policy.snapshot import Snapshot
from tfdist.tasks.link import Link, Posting
from tfdist.tasks.player import Player
from tfdist.tasks.snapshot_reader import SnapshotReader
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.reports import write_report


def main(posting: Posting, process: Supervised, cleanup: contextlib.ExitStack) -> None:
    link = Link(posting)
    envs = cleanup.enter_context(contextlib.closing(WorkerEnvs(process, posting.task.job, posting.env)))
    link.serve(Worker(posting, link, envs).session)


class WorkerEnvs:
    """The envs of this process. They may take minutes to start, so they are kept across a restart of the chief."""

    def __init__(self, process: Supervised, job: str, pickled_factory: bytes | None) -> None:
        self._process, self._job, self._pickled_factory = process, job, pickled_factory
        self._made_for: Any = None
        self.lanes: EnvLanes

    def open(self, welcome: pb.Welcome, generator: np.random.Generator) -> list[EnvPool]:
        indices = list(welcome.env_indices)
        allow_open_files(1024 + 4 * len(indices))
        seed_globals(generator)
        if (key := (welcome.env, indices, welcome.env_threads)) != self._made_for:
            self.close()
            watchdog = ProcessWatchdog(self._process, welcome.env_timeout_seconds, welcome.close_timeout_seconds)
            watchdog.pet()  # importing a simulator can hang too
            pickled = self._pickled_factory
            factory = EnvFactory.from_pickle(pickled) if pickled else EnvFactory.from_text(welcome.env).resolved()
            first = indices[0] if self._job == "worker" else 0
            self.lanes, self._made_for = EnvLanes(factory, indices, first, welcome.env_threads, watchdog), key
        pools = self.lanes.open(generator.integers(2**31, size=len(indices)).tolist())
        stop_on_sigterm()
        if welcome.scored:
            for pool in pools:
                pool.warnings += [text for text in pool.return_warnings if text not in pool.warnings]
        return pools

    def close(self) -> None:
        if self._made_for:
            self._made_for = None
            self.lanes.close()


class Worker:
    def __init__(self, posting: Posting, link: Link, envs: WorkerEnvs) -> None:
        self._posting, self._link, self._envs = posting, link, envs
        self._reader = SnapshotReader(split_address(posting.chief)[0])

    def session(self) -> None:
        welcome = self._link.welcome
        if not welcome.env_indices:
            self._link.idle()
        generator = np.random.default_rng(list(welcome.seed))
        pools = self._envs.open(welcome, generator)
        program = self._link.prepare(pools[0].spaces)
        generators = generator.spawn(len(pools)) if welcome.env_threads else [generator]
        with contextlib.ExitStack() as stack:  # closing its link ends a lane that is still at work
            players = []
            for number, (pool, part) in enumerate(zip(pools, self._envs.lanes.parts, strict=True)):
                link = stack.enter_context(contextlib.closing(self._link.for_lane(number)))
                runner = Runner(program, pool.size, welcome.env_ranks[part])
                players.append(Player(pool, runner, link, self._reader, generators[number]))
            if self._posting.task.job == "evaluator":
                self._link.work(partial(self._evaluate, players), [pool.warnings for pool in pools])
            self._envs.lanes.run([player.work for player in players])

    def _evaluate(self, players: Sequence[Player], assignment: pb.Assignment) -> pb.ReportRequest:
        work, snapshot = assignment.evaluation, Snapshot.unpack(assignment.evaluation.snapshot)
        count, first = len(players), work.first_env % len(players)
        shares = self._envs.lanes.run(
            [
                partial(player.evaluate, snapshot, work, ((lane - first) % count, count))
                for lane, player in enumerate(players)
            ]
        )
        return write_report(join_shares(shares[first:] + shares[:first]), snapshot.version)
