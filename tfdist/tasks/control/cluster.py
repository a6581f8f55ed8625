"""The chief's server, its own child processes and the parameter servers. They can serve one run after another."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

from google.protobuf.message import Message

from tfdist.cluster.exits import Exit
from tfdist.cluster.resources import allow_open_files
from tfdist.cluster.spec import is_loopback
from tfdist.config.addresses import split_address
from tfdist.errors import ConfigError
from tfdist.reporting.log import printable
from tfdist.run.files import strict_json
from tfdist.tasks.control.coordinator import Coordinator
from tfdist.tasks.control.membership import ClusterIdentity
from tfdist.tasks.control.plan import RunPlan
from tfdist.tasks.control.service import ChiefService
from tfdist.tasks.launch import SECURED_PS, Launch, PackedEnv, start_tasks
from tfdist.tasks.threads import start_thread
from tfdist.tasks.weights.publisher import Publisher
from tfdist.tasks.weights.store import WeightStore
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import MAX_LANES, METHOD_NAMES, NotReady
from tfdist.wire.credentials import Credentials
from tfdist.wire.server import Server

Outcome = Literal["finished", "failed", "stopped"]
ReadStatus = Callable[[], Mapping[str, Any]]

_TICK_SECONDS = 0.25
_ANNOUNCING_SECONDS = {"finished": 10.0, "failed": 3.0}


class Cluster(Protocol):
    """To its tasks, a new run looks like a restart of the chief: they join again, and keep their envs if they can.

    A later run has the same tasks as the first, and either the same env or one that can be made by name.
    """

    address: str
    listen_host: str
    """Empty for every interface."""

    @property
    def weights(self) -> WeightStore: ...

    def new_service(self, plan: RunPlan, log: logging.Logger) -> ChiefService:
        """The control plane for one run. No call reaches it until `serve`."""

    def serve(self, service: ChiefService, status: ReadStatus) -> None:
        """From now on, this run gets the tasks' calls."""

    def close(self, outcome: Outcome, reason: str = "") -> None:
        """Tells the other hosts, unless the run was only `stopped`: then they wait for its chief to come back."""


class GrpcCluster:
    def __init__(
        self,
        plan: RunPlan,
        cluster_id: str,
        envs: Mapping[str, PackedEnv],
        log: logging.Logger,
        logs: Path | None,
        is_for_many_runs: bool = False,
    ) -> None:
        """Starts the tasks for `plan`'s placement. `envs` are for the chief's children, by job."""
        config, placement = plan.config, plan.placement
        self._identity = ClusterIdentity(cluster_id, uuid.uuid4().hex, is_for_many_runs)
        self._credentials = Credentials.of(config.security, chief=True)
        if self._credentials.secured and any(task.address for task in placement.tasks("ps")):
            raise ConfigError(f"cluster.ps: {SECURED_PS}")
        self._current: tuple[ChiefService, ReadStatus] | None = None
        self._exits: queue.Queue[Exit | None] = queue.Queue()
        self._stopping = threading.Event()
        host, port = split_address(placement.chief) if placement.chief else ("localhost", 0)
        self.listen_host = "" if not placement.private else "127.0.0.1" if host.lower() == "localhost" else host

        with contextlib.ExitStack() as stack:
            self.weights = Publisher(placement.tasks("ps"), config.timeouts.lease, log, self._wake, self._fail)
            stack.callback(self.weights.close)
            allow_open_files(3 * MAX_LANES)
            server = Server(self._answer, self.listen_host, port, self._credentials, self._fail)
            stack.callback(server.close)
            stack.callback(self._close_service)
            self.address = placement.chief or server.own_address
            if placement.local:
                launches = self._launches(plan, server.own_address, envs)
                stack.callback(start_tasks(launches, config, self._exits.put, log, logs).close)
            self._stack = stack.pop_all()
        self._clock: threading.Thread | None = None

    def _launches(self, plan: RunPlan, address: str, envs: Mapping[str, PackedEnv]) -> list[Launch]:
        others_read_ps = not plan.placement.private and not self._credentials.secured and plan.source_job == "worker"
        return [
            Launch(
                task,
                address,
                self._identity.local_secret,
                Credentials(self._credentials.token),
                private=is_loopback(task.address) if task.address else not others_read_ps,
                env=envs.get(task.job),
            )
            for task in plan.placement.local
        ]

    def new_service(self, plan: RunPlan, log: logging.Logger) -> ChiefService:
        coordinator = Coordinator(plan, self._identity, self.weights, self._credentials.secured, log)
        return ChiefService(plan, coordinator, self.weights, log)

    def serve(self, service: ChiefService, status: ReadStatus) -> None:
        earlier, self._current = self._current, (service, status)
        if earlier:
            earlier[0].coordinator.close()
        self._clock = self._clock or start_thread("clock", self._keep_time, self._fail)

    def _answer(self, name: str, request: Message) -> Message:
        if self._current is None:
            raise NotReady("the chief is starting")
        service, status = self._current
        if name == "Status":
            return pb.StatusReply(json=strict_json(status()))
        reply: Message = getattr(service, METHOD_NAMES[name])(request)
        if isinstance(request, pb.JoinRequest) and request.job == "ps":
            self.weights.server_started(request.index, request.port)
        return reply

    def _keep_time(self) -> None:
        last = time.monotonic()
        while self._current and not self._stopping.is_set():
            exit = None
            with contextlib.suppress(queue.Empty):
                exit = self._exits.get(timeout=_TICK_SECONDS)
            service, now = self._current[0], time.monotonic()
            if exit:
                with service.coordinator.changing():
                    service.coordinator.membership.note_exit(exit)
            seconds, last = min(now - last, 1.0), now  # a chief that was frozen must not blame the others
            service.coordinator.pass_time(seconds, service.needs_spaces, self.weights.unreachable())

    def _wake(self) -> None:
        if self._current:
            with self._current[0].coordinator.changing():
                pass

    def _fail(self, where: str, error: BaseException) -> None:
        if self._current:
            self._current[0].coordinator.fail(where, error)

    def _close_service(self) -> None:
        if self._current:
            self._current[0].coordinator.close()

    def close(self, outcome: Outcome, reason: str = "") -> None:
        with self._stack:
            self._stopping.set()
            self._exits.put(None)
            if self._clock:
                self._clock.join(5)
            self.weights.close()  # first, while its servers still answer
            if self._current and outcome in _ANNOUNCING_SECONDS:
                _announce(self._current[0].coordinator, outcome, reason)


def _announce(coordinator: Coordinator, outcome: Outcome, reason: str) -> None:
    with coordinator.changing():
        coordinator.membership.end(pb.HeartbeatReply(state=outcome.upper(), reason=printable(reason[-4000:])))
    deadline = time.monotonic() + _ANNOUNCING_SECONDS[outcome]
    while time.monotonic() < deadline:
        with coordinator.locked():
            if coordinator.membership.has_told_everyone():
                return
        time.sleep(0.05)
