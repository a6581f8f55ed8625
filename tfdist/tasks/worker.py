"""A worker or an evaluator: it makes its envs, gets the acting graph, and does what the chief assigns."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import IO, Any

import numpy as np

from tfdist.cluster.resources import allow_open_files
from tfdist.config.addresses import split_address
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvPool, refuse_unlike
from tfdist.envs.sampler import join_shares, open_pool, seed_globals
from tfdist.envs.threads import EnvThreads, MainThread
from tfdist.envs.watchdog import Watchdog
from tfdist.policy.engines import Runner
from tfdist.policy.snapshot import Snapshot
from tfdist.tasks.link import Link, Posting
from tfdist.tasks.player import Player
from tfdist.tasks.snapshot_reader import SnapshotReader
from tfdist.wire.reports import write_report


def main(posting: Posting, stacks: IO[str], cleanup: contextlib.ExitStack) -> None:
    link = Link(posting)
    worker = Worker(posting, link, stacks)
    cleanup.callback(worker.close)
    link.serve(worker.session)


class Worker:
    """Its envs make one lane, or with `env_threads` a lane each."""

    def __init__(self, posting: Posting, link: Link, stacks: IO[str]) -> None:
        self._posting, self._link, self._stacks = posting, link, stacks
        self._reader = SnapshotReader(split_address(posting.chief)[0])
        self._threads: MainThread | EnvThreads = MainThread(Watchdog())
        self._pools: list[EnvPool | None] = [None]
        self._pools_key: Any = None

    def session(self) -> None:
        welcome = self._link.welcome
        if not (count := len(welcome.env_indices)):
            self._link.idle()
        allow_open_files(1024 + 4 * count)
        generator = np.random.default_rng(list(welcome.seed))
        seed_globals(generator)
        parts = [slice(env, env + 1) for env in range(count)] if welcome.env_threads else [slice(0, count)]
        pools = self._open_envs(welcome, parts, generator.integers(2**31, size=count).tolist())
        program = self._link.prepare(pools[0].spaces)
        generators = generator.spawn(count) if welcome.env_threads else [generator]
        with contextlib.ExitStack() as stack:  # closing its link ends a lane that is still at work
            players = []
            for number, (pool, part) in enumerate(zip(pools, parts, strict=True)):
                link = stack.enter_context(contextlib.closing(self._link.for_lane(number)))
                runner = Runner(program, pool.size, welcome.env_ranks[part])
                players.append(Player(pool, runner, link, self._reader, generators[number]))
            if self._posting.task.job == "evaluator":
                self._link.work(partial(self._evaluate, players))
            self._threads.run([player.work for player in players])

    def _open_envs(self, welcome: Any, parts: Sequence[slice], seeds: list[int]) -> list[EnvPool]:
        """Envs may take minutes to start, so they are kept across a restart of the chief."""
        key = (welcome.env, list(welcome.env_indices), welcome.env_threads)
        if key != self._pools_key:
            self.close()
            seconds, payload = welcome.env_timeout_seconds, self._posting.env
            watchdog = Watchdog(seconds, self._stacks)
            watchdog.pet()  # importing a simulator can hang too
            self._factory = EnvFactory.from_pickle(payload) if payload else EnvFactory.from_text(welcome.env).resolved()
            self._threads = EnvThreads(len(parts), watchdog, seconds) if welcome.env_threads else MainThread(watchdog)
            self._pools, self._pools_key = [None] * len(parts), key
        first = welcome.env_indices[0] if self._posting.task.job == "worker" else 0
        pools = self._threads.run(
            [
                partial(self._open_pool, lane, welcome.env_indices[part], seeds[part], first + part.start)
                for lane, part in enumerate(parts)
            ]
        )
        for pool in pools:
            refuse_unlike(pools[0].spaces, pool.spaces)
        return pools

    def _open_pool(self, lane: int, env_indices: Sequence[int], seeds: list[int], first: int) -> EnvPool:
        if pool := self._pools[lane]:
            pool.reset(range(len(seeds)), seeds, [None] * len(seeds))
            pool.watchdog.rest()
        else:
            pool = self._pools[lane] = open_pool(
                self._factory, env_indices, seeds, self._threads.watchdogs[lane], first
            )
        return pool

    def _evaluate(self, players: Sequence[Player], assignment: Any) -> Any:
        work, snapshot = assignment.evaluation, Snapshot.unpack(assignment.evaluation.snapshot)
        calls = [partial(player.evaluate, snapshot, work, (i, len(players))) for i, player in enumerate(players)]
        return write_report(join_shares(self._threads.run(calls)), snapshot.version)

    def close(self) -> None:
        self._threads.close([partial(self._close_pool, lane) for lane in range(len(self._pools))])
        self._threads, self._pools, self._pools_key = MainThread(Watchdog()), [None], None

    def _close_pool(self, lane: int) -> None:
        if pool := self._pools[lane]:
            self._pools[lane] = None
            pool.close()
