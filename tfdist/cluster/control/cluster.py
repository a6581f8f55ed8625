"""Starts and stops the chief's server, its child processes and its links to the parameter servers."""

import contextlib
import logging
import queue
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

from google.protobuf.message import Message

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.control.membership import ClusterIdentity
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.service import ChiefService
from tfdist.cluster.launch.manifests import health_port
from tfdist.cluster.processes.exits import Exit
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.processes.supervised_tasks import make_scratch
from tfdist.cluster.ps.publisher import Publisher
from tfdist.cluster.ps.variables import PsConnector
from tfdist.cluster.spec import Placement
from tfdist.cluster.task_start import CHIEF_SOCKET, OPEN_WARNING, Launch, PackedEnv, start_tasks
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import CHIEF, MAX_LANES, METHOD_NAMES, NotReady
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.server import LOOPBACK, Server, is_every_interface, listen_hosts, local_host, serving_health
from tfdist.config.schema import Config
from tfdist.config.values import join_address, split_address
from tfdist.core.threads import start_thread
from tfdist.reporting.log import printable
from tfdist.store.files import strict_json

Outcome = Literal["finished", "failed", "stopped"]
ReadStatus = Callable[[], Mapping[str, Any]]

_TICK_SECONDS = 0.25
_ANNOUNCING_SECONDS = {"finished": 10.0, "failed": 3.0}


class Cluster(Protocol):
    """The tasks that serve one run, or several runs that have the same tasks, one after another.

    To the tasks, a new run looks like a restart of the chief: they join again, and keep their envs if they can. A later
    run must have the same env as the first, or an env that can be made by name.
    """

    address: str
    listen_host: str
    """The host at which the chief listens, or an empty text for every interface."""

    def new_coordinator(self, plan: RunPlan, log: logging.Logger) -> Coordinator:
        """Returns the coordinator for one run. No task reaches it until `serve` is called."""

    def serve(self, coordinator: Coordinator, status: ReadStatus) -> None:
        """Sends the tasks' calls to this coordinator from now on."""

    def close(self, outcome: Outcome, reason: str = "") -> None:
        """Stops the tasks, and tells other hosts the outcome. After `stopped`, they wait for the chief to return."""


class GrpcCluster:
    """A `Cluster` of processes, which reach the chief over gRPC."""

    def __init__(
        self,
        config: Config,
        placement: Placement,
        cluster_id: str,
        envs: Mapping[str, PackedEnv],
        log: logging.Logger,
        logs: Path | None,
        is_for_many_runs: bool = False,
    ) -> None:
        """Starts the tasks of `placement`. `envs` are for the chief's children, by job."""
        self._identity = ClusterIdentity(cluster_id, uuid.uuid4().hex, is_for_many_runs)
        credentials = Credentials.of(config.security, chief=True).with_keys()
        self._current: tuple[ChiefService, ReadStatus] | None = None
        self._exits: queue.Queue[Exit | None] = queue.Queue()
        self._stopping = threading.Event()
        host, port = split_address(placement.chief) if placement.chief else ("localhost", 0)
        hosts = listen_hosts(host)
        self.listen_host = "" if is_every_interface(hosts[0]) else hosts[0]
        ps_hosts = hosts if config.source.has_envs else (LOOPBACK,)  # only workers read the ps
        if credentials.token is None:
            log.warning(OPEN_WARNING)
        else:
            level = logging.DEBUG if placement.private else logging.INFO
            log.log(level, f"Other hosts need the token that is in {credentials.token.place}.")

        with contextlib.ExitStack() as stack:
            scratch = make_scratch() if placement.local else None
            if scratch:
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            connector = PsConnector(credentials, local_host(ps_hosts), scratch)
            lease = config.timeouts.lease
            self.weights = Publisher(placement.tasks("ps"), connector, lease, log, self._wake, self._fail)
            stack.callback(self.weights.close)
            allow_open_files(3 * MAX_LANES)
            unix_socket = scratch and scratch / CHIEF_SOCKET
            server = Server(CHIEF, self._answer, hosts, port, credentials, on_error=self._fail, unix_socket=unix_socket)
            stack.callback(server.close)
            stack.callback(self._close_service)
            if not placement.private and (probed_port := health_port()):
                stack.enter_context(serving_health(CHIEF, probed_port))
            self.address = placement.chief or join_address(LOOPBACK, server.port)
            if scratch:
                launch = partial(
                    Launch,
                    chief=server.own_address,
                    host_id=self._identity.local_secret,
                    credentials=credentials.for_ps(),
                    scratch=scratch,
                    ps_host=connector.child_host,
                    ps_listen_hosts=ps_hosts,
                    is_chiefs_child=True,
                )
                launches = [launch(task=task, env=envs.get(task.job)) for task in placement.local]
                stack.callback(start_tasks(launches, config, self._exits.put, log, logs).close)
            self._stack = stack.pop_all()
        self._clock: threading.Thread | None = None

    def new_coordinator(self, plan: RunPlan, log: logging.Logger) -> Coordinator:
        return Coordinator(plan, self._identity, self.weights, log)

    def serve(self, coordinator: Coordinator, status: ReadStatus) -> None:
        earlier = self._current
        self._current = (ChiefService(coordinator), status)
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
            coordinator = self._current[0].coordinator
            now = time.monotonic()
            if exit:
                with coordinator.changing():
                    coordinator.membership.note_exit(exit)
            if refusal := self.weights.refusal:
                with coordinator.changing():
                    coordinator.membership.fail(refusal)
            seconds = min(now - last, 1.0)  # a chief that was frozen must not blame the others
            last = now
            coordinator.pass_time(seconds, self.weights.unreachable())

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
