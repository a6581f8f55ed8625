"""The seam between those who make weights and those who read them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.snapshot import Snapshot

NEWEST_VARIABLE = "tfdist/snapshot"
"""Holds the newest version on a parameter server."""


class Location(NamedTuple):
    """Where workers can read one version."""

    version: int
    variable: str
    servers: list[pb.ParameterServer]
    snapshot_bytes: int


class WeightStore(Protocol):
    """Publishes and reads snapshots by version, or with None the newest. Thread-safe."""

    def publish(self, snapshot: Snapshot) -> None:
        """Makes `snapshot` the newest version. It does not wait for the parameter servers."""

    def hold(self) -> int:
        """Keeps the newest version readable, whatever follows it, until `release`. Returns its number."""

    def release(self, version: int) -> None: ...

    def read(self, version: int | None = None) -> Snapshot | None:
        """From the chief's own memory."""

    def locate(self, version: int | None = None) -> Location | None:
        """None until the parameter servers have it."""
