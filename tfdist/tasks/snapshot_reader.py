"""How a worker gets the weights that an assignment asks for."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

from tfdist.policy.snapshot import Snapshot
from tfdist.tasks.link import Link
from tfdist.tasks.ps_client import ServerLost, SnapshotVariable

_SHUN_SECONDS = 30.0


class SnapshotReader:
    """Reads from the parameter servers, and through the chief while none of them can be reached.

    A worker's lanes share one, so it reads each version once.
    """

    def __init__(self, chief_host: str) -> None:
        self._chief_host = chief_host
        self._variables: dict[tuple[str, int, int], SnapshotVariable] = {}
        self._shunned: dict[tuple[str, int, int], float] = {}
        self._held: Snapshot | None = None
        self._lock = threading.Lock()

    def read(self, assignment: Any, link: Link) -> Snapshot:
        with self._lock:
            if not (self._held and _will_do(self._held, assignment, link)):
                self._held = self._from_servers(assignment, link) or Snapshot.unpack(link.read_snapshot())
            return self._held

    def _from_servers(self, assignment: Any, link: Link) -> Snapshot | None:
        listed = [(s.host or self._chief_host, s.port, s.index) for s in assignment.parameter_servers]
        for gone in self._variables.keys() - listed:
            self._variables.pop(gone).close()
        for key in listed:
            if time.monotonic() < self._shunned.get(key, 0):
                continue
            if key not in self._variables:
                self._variables[key] = SnapshotVariable(*key, link.welcome.lease_seconds)
            try:
                snapshot = self._variables[key].read(assignment.snapshot_bytes)
            except ServerLost as error:
                print(f"Cannot read from ps-{key[2]} ({error}); trying elsewhere.", file=sys.stderr)
                self._shunned[key] = time.monotonic() + _SHUN_SECONDS
                continue
            if _will_do(snapshot, assignment, link):
                return snapshot
        return None


def _will_do(snapshot: Snapshot, assignment: Any, link: Link) -> bool:
    return bool(snapshot.session == link.welcome.session and snapshot.version >= assignment.policy_version)
