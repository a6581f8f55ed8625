"""Fetches the weights that a worker's assignment asks for."""

import time
from collections.abc import Callable

from tfdist.cluster.ps.variables import PsConnector, ServerLost, Variables
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.snapshot import Snapshot
from tfdist.reporting.log import package_log

_FIRST_AVOID_SECONDS = 30.0
_LONGEST_AVOID_SECONDS = 1000.0

_Address = tuple[str, int, int]
"""A server's host, port and task index."""


class SnapshotReader:
    """Reads snapshots of the weights from the parameter servers, for all the workers of a host. Not thread-safe."""

    def __init__(self, connector: PsConnector) -> None:
        self._connector = connector
        self._servers: dict[_Address, Variables] = {}
        self._avoid_seconds: dict[_Address, float] = {}
        self._avoid_until: dict[_Address, float] = {}

    def read(self, assignment: pb.Assignment, welcome: pb.Welcome, from_chief: Callable[[], Snapshot]) -> Snapshot:
        """Returns the weights that a sampling request needs, from a parameter server or else from `from_chief`."""
        return self._from_servers(assignment.variable, assignment, welcome) or from_chief()

    def _from_servers(self, name: str, assignment: pb.Assignment, welcome: pb.Welcome) -> Snapshot | None:
        listed = {(server.host, server.port, server.index): server for server in assignment.parameter_servers}
        for gone in self._servers.keys() - listed:
            self._servers.pop(gone).close()
        for address, server in listed.items():
            if time.monotonic() < self._avoid_until.get(address, 0):
                continue
            if address not in self._servers:
                self._servers[address] = self._connector.connect(server, welcome.lease_seconds)
            try:
                snapshot = _unpack(self._servers[address].read(name, assignment.snapshot_bytes), name)
            except ServerLost as error:
                package_log.warning(f"Cannot read from ps-{server.index} ({error}); trying elsewhere.")
                self._avoid(address)
                continue
            self._avoid_seconds.pop(address, None)
            if suits(snapshot.session, snapshot.version, assignment, welcome):
                return snapshot
        return None

    def _avoid(self, address: _Address) -> None:
        """Skips a server for a while, twice as long after each failure, since each failed attempt costs seconds."""
        seconds = self._avoid_seconds.get(address, _FIRST_AVOID_SECONDS)
        self._avoid_until[address] = time.monotonic() + seconds
        self._avoid_seconds[address] = min(2 * seconds, _LONGEST_AVOID_SECONDS)

    def close(self) -> None:
        """Closes the connections to the parameter servers, since garbage collection would wait for a dead one."""
        for server in list(self._servers.values()):
            server.close()


def _unpack(data: bytes, name: str) -> Snapshot:
    try:
        return Snapshot.unpack(data)
    except (ValueError, KeyError, TypeError):
        raise ServerLost(f"{name} does not hold a snapshot") from None


def suits(session: str, version: int, assignment: pb.Assignment, welcome: pb.Welcome) -> bool:
    """Checks that weights are from the chief's current start, and have a version that the sampling request accepts."""
    wanted = assignment.policy_version
    return session == welcome.session and (version == wanted if assignment.exact_version else version >= wanted)
