"""Keeps the newest snapshot on every parameter server, without holding up the learner."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tfdist.cluster.spec import Task
from tfdist.config.addresses import join_address, split_address
from tfdist.policy.snapshot import Snapshot
from tfdist.run.console import Console
from tfdist.tasks.background import OnError, start_thread
from tfdist.tasks.ps_client import ServerLost, SnapshotVariable
from tfdist.wire import chief_pb2 as pb

_CHECK_SECONDS = 1.0
_RETRY_SECONDS = 0.2
_CLOSING_SECONDS = 1.0


@dataclass(eq=False)
class _Server:
    task: Task
    host: str
    """Empty for the chief's own child."""
    port: int
    holds: Snapshot | None = None
    problem: str | None = None
    wake: threading.Event = field(default_factory=threading.Event)

    def __str__(self) -> str:
        where = f" at {join_address(self.host, self.port)}" if self.host else ""
        return f"{self.task.name}{where}" + (f" ({self.problem})" if self.problem and self.host else "")


class Publisher:
    """One thread for each server, so that a dead one delays no other. They call `on_change`."""

    def __init__(
        self,
        tasks: Sequence[Task],
        lease_seconds: float,
        console: Console,
        on_change: Callable[[], None],
        on_error: OnError,
    ) -> None:
        self._lease_seconds, self._console, self._on_change = lease_seconds, console, on_change
        self._servers = [_Server(task, *(split_address(task.address) if task.address else ("", 0))) for task in tasks]
        self._snapshot: Snapshot | None = None
        self._closed = False
        self._threads = [
            start_thread("publisher", partial(self._keep_filled, server), on_error) for server in self._servers
        ]

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        for server in self._servers:
            server.wake.set()

    def joined(self, index: int, port: int) -> None:
        """A server has started, perhaps on a new port."""
        for server in self._servers:
            if server.task.index == index:
                server.port = server.port if server.host else port
                server.wake.set()

    def holders(self, snapshot: Snapshot | None) -> list[Any]:
        """The servers to read `snapshot` from. None until every healthy one holds it, so that readers spread."""
        healthy = [(server, held) for server in self._servers if (held := server.holds)]
        if any(held is not snapshot for _, held in healthy):
            return []
        return [pb.ParameterServer(index=s.task.index, host=s.host, port=s.port) for s, _ in healthy]

    def lost(self) -> list[str]:
        """All the servers, if there is something to publish and none of them takes it."""
        if self._snapshot is None or any(server.holds for server in self._servers):
            return []
        return [str(server) for server in self._servers]

    def _keep_filled(self, server: _Server) -> None:
        variable, port = None, 0
        while not self._closed:
            server.wake.wait(_CHECK_SECONDS if server.holds else _RETRY_SECONDS)
            server.wake.clear()
            snapshot = self._snapshot
            if self._closed or snapshot is None or not server.port:
                continue
            if variable is None or port != server.port:
                if variable:
                    variable.close()
                port = server.port
                variable = SnapshotVariable(server.host or "127.0.0.1", port, server.task.index, self._lease_seconds)
            self._fill(server, variable, snapshot)
        if variable:
            variable.close(_CLOSING_SECONDS)

    def _fill(self, server: _Server, variable: SnapshotVariable, snapshot: Snapshot) -> None:
        try:
            if server.holds is snapshot and variable.holds(snapshot):
                return
            variable.write(snapshot)
        except ServerLost as error:
            was_healthy, server.holds, server.problem = server.holds, None, str(error)
            if was_healthy and not self._closed:
                self._console.warn(f"lost {server}. It is filled again when it is back; 0 steps were lost.")
        else:
            if server.problem:
                server.problem = None
                self._console.record(f"{server} holds version {snapshot.version}.")
            server.holds = snapshot
        self._on_change()

    def close(self) -> None:
        self._closed = True
        for server, thread in zip(self._servers, self._threads, strict=True):
            server.wake.set()
            thread.join(_CLOSING_SECONDS)
