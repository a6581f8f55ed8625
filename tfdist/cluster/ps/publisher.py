"""Publishes the chief's weights to every parameter server, in the background."""

import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

from tfdist.cluster.ps.variables import HEAD_BYTES, PsConnector, ServerLost, Variables
from tfdist.cluster.spec import Task
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES, NotEncrypted
from tfdist.config.values import join_address, split_address
from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.core.threads import OnError, start_thread

NEWEST_VARIABLE = "tfdist/snapshot"
"""The name of the ps variable that holds the newest snapshot."""

_CHECK_SECONDS = 1.0
_RETRY_SECONDS = 0.2
_CLOSING_SECONDS = 1.0


class Location(NamedTuple):
    """The servers and the variable from which workers can read one version of the weights."""

    version: int
    variable: str
    servers: list[pb.ParameterServer]
    snapshot_bytes: int


class WeightStore(Protocol):
    """A thread-safe store of weight snapshots by version. A version of None stands for the newest."""

    def publish(self, snapshot: Snapshot) -> None:
        """Makes `snapshot` the newest version, without waiting for the parameter servers."""

    def hold(self) -> int:
        """Keeps the newest version readable until `release` is called, and returns its number."""

    def release(self, version: int) -> None: ...

    def read(self, version: int | None = None) -> Snapshot | None:
        """Returns a version's snapshot from the chief's own memory, or None if that version is not kept."""

    def locate(self, version: int | None = None) -> Location | None:
        """Returns where workers can read a version, or None until the parameter servers have it."""


@dataclass(eq=False)
class _PsState:
    """The chief's record of one parameter server: its address, the weights that it holds, and its last error."""

    task: Task
    host: str
    """The server's host, or "" for a ps that the chief has started itself."""
    port: int
    contents: dict[str, Snapshot] = field(default_factory=dict)
    """The snapshot in each of the server's variables. The mapping is empty while the server is unreachable."""
    problem: str | None = None
    was_ever_filled: bool = False
    wake: threading.Event = field(default_factory=threading.Event)

    @property
    def message(self) -> pb.ParameterServer:
        return pb.ParameterServer(index=self.task.index, host=self.host, port=self.port)

    def __str__(self) -> str:
        where = f" at {join_address(self.host, self.port)}" if self.host else ""
        return f"{self.task.name}{where}" + (f" ({self.problem})" if self.problem and self.host else "")


class Publisher:
    """A `WeightStore` that copies its snapshots to every parameter server.

    Each server has its own thread, so that a dead one delays no other. `on_change` is called after each write.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        connector: PsConnector,
        lease_seconds: float,
        log: logging.Logger,
        on_change: Callable[[], None],
        on_error: OnError,
    ) -> None:
        self._lease_seconds = lease_seconds
        self._log = log
        self._on_change = on_change
        self._connector = connector
        self.refusal: ConfigError | None = None
        """The error to raise if this run can never use one of its listed parameter servers, and otherwise None."""
        self._servers = [_PsState(task, *(split_address(task.address) if task.address else ("", 0))) for task in tasks]
        self._lock = threading.Lock()
        self._wanted: dict[str, Snapshot] = {}  # what each variable should hold
        self._held: dict[int, str] = {}  # the variable of each version that is held
        self._holds = Counter[int]()
        self._closed = False
        self._threads = [
            start_thread("publisher", partial(self._keep_filled, server), on_error) for server in self._servers
        ]

    def publish(self, snapshot: Snapshot) -> None:
        if len(snapshot.data) > MAX_MESSAGE_BYTES - 2**20:
            raise ConfigError(
                f"model: its variables take {len(snapshot.data) / 2**20:,.0f} MiB, but a snapshot must be under "
                f"{MAX_MESSAGE_BYTES // 2**20 - 1:,} MiB; use a smaller model"
            )
        with self._lock:
            self._wanted[NEWEST_VARIABLE] = snapshot
        self._wake_all()

    def hold(self) -> int:
        with self._lock:
            snapshot = self._wanted[NEWEST_VARIABLE]
            if snapshot.version not in self._held:  # the first free variable, so that the servers' memory is reused
                names = (f"tfdist/held/{number}" for number in itertools.count())
                self._held[snapshot.version] = name = next(name for name in names if name not in self._wanted)
                self._wanted[name] = snapshot
            self._holds[snapshot.version] += 1
        self._wake_all()
        return snapshot.version

    def release(self, version: int) -> None:
        with self._lock:
            self._holds[version] -= 1
            if not self._holds[version]:
                del self._holds[version], self._wanted[self._held.pop(version)]

    def read(self, version: int | None = None) -> Snapshot | None:
        return self._find(version)[1]

    def locate(self, version: int | None = None) -> Location | None:
        """Returns where workers can read a version of the weights, or None until every healthy server has it."""
        name, snapshot = self._find(version)
        healthy = [server for server in self._servers if server.contents]
        if not (snapshot and healthy) or any(server.contents.get(name) is not snapshot for server in healthy):
            return None
        return Location(snapshot.version, name, [server.message for server in healthy], len(snapshot.data))

    def _find(self, version: int | None) -> tuple[str, Snapshot | None]:
        with self._lock:
            name = NEWEST_VARIABLE if version is None else self._held.get(version, "")
            return name, self._wanted.get(name)

    def server_started(self, index: int, port: int) -> None:
        """Records that a parameter server has joined, with its new `port` if the chief has started it."""
        for server in self._servers:
            if server.task.index == index:
                server.port = server.port if server.host else port
                server.wake.set()

    def unreachable(self) -> list[str]:
        """Returns a description of each parameter server if none accepts the weights, and otherwise an empty list."""
        if not self._wanted or any(server.contents for server in self._servers):
            return []
        return [str(server) for server in self._servers]

    def _wake_all(self) -> None:
        for server in self._servers:
            server.wake.set()

    def _keep_filled(self, server: _PsState) -> None:
        """Writes each new snapshot to one server, and writes them all again after the server restarts."""
        variables = None
        port = 0
        while not self._closed:
            was_woken = server.wake.wait(_CHECK_SECONDS if server.contents else _RETRY_SECONDS)
            server.wake.clear()
            if self._closed or not self._wanted or not server.port:
                continue
            if variables is None or port != server.port:
                if variables:
                    variables.close()
                port = server.port
                server.contents = {}
                variables = self._connector.connect(server.message, self._lease_seconds)
            try:
                self._fill(server, variables, verify=not was_woken)
            except ServerLost as error:
                was_healthy = bool(server.contents)
                server.contents = {}
                server.problem = str(error)
                if isinstance(error.__cause__, NotEncrypted) and not server.was_ever_filled:
                    self.refusal = ConfigError(f"cluster.ps: {error} A plain tf.distribute.Server needs that.")
                if was_healthy and not self._closed:
                    self._log.warning(f"lost {server}. It is filled again when it is back; 0 steps were lost.")
                self._on_change()
        if variables:
            variables.close(_CLOSING_SECONDS)

    def _fill(self, server: _PsState, variables: Variables, verify: bool) -> None:
        written = server.contents.items()
        if verify and any(variables.read_head(name) != held.data[:HEAD_BYTES] for name, held in written):
            server.contents = {}  # the server has restarted
        with self._lock:
            wanted = sorted(self._wanted.items())  # held versions first, since workers wait for those
        for name, snapshot in wanted:
            if server.contents.get(name) is not snapshot:
                variables.write(name, snapshot.data)
                server.was_ever_filled = True
                server.contents = {**server.contents, name: snapshot}
                self._on_change()
        if server.problem:
            server.problem = None
            self._log.debug(f"{server} is filled again.")

    def close(self) -> None:
        self._closed = True
        self._wake_all()
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)
