"""How a worker gets the weights that an assignment asks for."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from tfdist.policy.snapshot import Snapshot
from tfdist.reporting.log import package_log
from tfdist.tasks.weights.store import NEWEST_VARIABLE
from tfdist.tasks.weights.variable import ServerLost, SnapshotVariables
from tfdist.wire import chief_pb2 as pb

_AVOID_SECONDS = 30.0

_Address = tuple[str, int, int]
"""A server's host, port and task index."""


def satisfies(version: int, assignment: pb.Assignment) -> bool:
    return version == assignment.policy_version or (
        version > assignment.policy_version and not assignment.exact_version
    )


class SnapshotReader:
    """Reads from the parameter servers. A worker's lanes share one, so it reads each version once."""

    def __init__(self, chief_host: str) -> None:
        self._chief_host = chief_host
        self._servers: dict[_Address, SnapshotVariables] = {}
        self._avoid_until: dict[_Address, float] = {}
        self._last_read: dict[str, Snapshot] = {}  # by variable
        self._lock = threading.Lock()

    def read(self, assignment: pb.Assignment, welcome: pb.Welcome, from_chief: Callable[[], Snapshot]) -> Snapshot:
        """It calls `from_chief` while no server can be reached."""
        name = assignment.variable or NEWEST_VARIABLE
        with self._lock:
            if not _suits(self._last_read.get(name), assignment, welcome):
                self._last_read[name] = self._from_servers(name, assignment, welcome) or from_chief()
            return self._last_read[name]

    def _from_servers(self, name: str, assignment: pb.Assignment, welcome: pb.Welcome) -> Snapshot | None:
        listed = [(s.host or self._chief_host, s.port, s.index) for s in assignment.parameter_servers]
        for gone in self._servers.keys() - listed:
            self._servers.pop(gone).close()
        for address in listed:
            if time.monotonic() < self._avoid_until.get(address, 0):
                continue
            if address not in self._servers:
                self._servers[address] = SnapshotVariables(*address, welcome.lease_seconds)
            try:
                snapshot = self._servers[address].read(name, assignment.snapshot_bytes)
            except ServerLost as error:
                package_log.warning(f"Cannot read from ps-{address[2]} ({error}); trying elsewhere.")
                self._avoid_until[address] = time.monotonic() + _AVOID_SECONDS
                continue
            if _suits(snapshot, assignment, welcome):
                return snapshot
        return None

    def close(self) -> None:
        """Left to the garbage collector, a session would wait for a server that has gone."""
        for server in list(self._servers.values()):
            server.close()


def _suits(snapshot: Snapshot | None, assignment: pb.Assignment, welcome: pb.Welcome) -> bool:
    return snapshot is not None and snapshot.session == welcome.session and satisfies(snapshot.version, assignment)
