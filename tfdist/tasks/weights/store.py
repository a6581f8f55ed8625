"""The seam between those who make weights and those who read them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from tfdist.policy.snapshot import Snapshot
from tfdist.wire import chief_pb2 as pb

SINGLE_POLICY = ""
"""The name of the policy of a run that has only one."""


class Location(NamedTuple):
    """Where workers can read one version."""

    version: int
    variable: str
    servers: list[pb.ParameterServer]
    snapshot_bytes: int


class WeightStore(Protocol):
    """Publishes and reads snapshots by policy name and version. A `version` of None is the newest. Thread-safe."""

    def publish(self, policy: str, snapshot: Snapshot) -> None:
        """Makes `snapshot` the policy's newest version. It does not wait for the parameter servers."""

    def hold(self, policy: str) -> int:
        """Keeps the newest version readable, whatever follows it, until `release`. Returns its number."""

    def release(self, policy: str, version: int) -> None: ...

    def read(self, policy: str, version: int | None = None) -> Snapshot | None:
        """From the chief's own memory."""

    def locate(self, policy: str, version: int | None = None) -> Location | None:
        """None until the parameter servers have it."""


def variable_name(policy: str, held: int | None = None) -> str:
    """That of a policy's newest version on a parameter server, or of one of the variables for held versions."""
    name = "tfdist/snapshot" if held is None else f"tfdist/held/{held}"
    return name if policy == SINGLE_POLICY else f"{name}/{policy}"
