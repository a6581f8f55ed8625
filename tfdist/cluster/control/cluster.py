"""The chief's side of a cluster: it starts the server and the child processes, and answers the tasks' calls."""

import contextlib
import json
import logging
import queue
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Protocol

from google.protobuf.message import Message

from tfdist.cluster.control.coordinator import AgentCalls, Coordinator
from tfdist.cluster.control.members import LaneRecord
from tfdist.cluster.control.membership import ClusterIdentity
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.report_calls import ReportCall
from tfdist.cluster.control.scheduler import Job
from tfdist.cluster.launch.manifests import health_port
from tfdist.cluster.local_tasks import LocalTasks
from tfdist.cluster.processes.child import Exit
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.processes.supervised_tasks import make_scratch
from tfdist.cluster.ps.publisher import Publisher
from tfdist.cluster.ps.variables import PsConnector
from tfdist.cluster.spec import Placement
from tfdist.cluster.task_start import CHIEF_SOCKET, OPEN_WARNING, Launch, PackedEnv
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import (
    CHIEF,
    MAX_LANES,
    METHOD_NAMES,
    POLL_SECONDS,
    BadReport,
    Forgotten,
    NotReady,
    Refused,
)
from tfdist.cluster.wire.connection import PROTOCOL, refuse_another_protocol
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.framing import split_reports
from tfdist.cluster.wire.reports import read_report
from tfdist.cluster.wire.server import LOOPBACK, Server, is_every_interface, listen_hosts, local_host, serving_health
from tfdist.config.schema import Config
from tfdist.config.values import join_address, split_address
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError
from tfdist.core.threads import start_thread
from tfdist.reporting.log import printable
from tfdist.store.files import strict_json

Outcome = Literal["finished", "failed", "stopped"]
ReadStatus = Callable[[], Mapping[str, Any]]

_TICK_SECONDS = 0.25
_ANNOUNCING_SECONDS = {"finished": 10.0, "failed": 3.0}


class Cluster(Protocol):
    """The interface to a set of tasks (workers, evaluators, parameter servers) that serve one run or several in turn.

    To the tasks, a new run looks like a restart of the chief: they join again, and keep their envs if they can. A later
    run must have the same env as the first, or an env that can be made by name.
    """

    address: str
    listen_host: str
    """The host name or IP address at which the chief listens, or an empty string for every network interface."""
    local_tasks: LocalTasks | None
    """The processes that the chief starts itself, if there are any."""

    def new_coordinator(self, plan: RunPlan, log: logging.Logger) -> Coordinator:
        """Returns the object that connects one run's learner with the tasks. Tasks reach it only after `serve`."""

    def serve(self, coordinator: Coordinator, status: ReadStatus) -> None:
        """Routes the calls that the cluster's tasks make to `coordinator` from now on, in place of any earlier one."""

    def close(self, outcome: Outcome, reason: str = "") -> None:
        """Stops the tasks, and tells other hosts how the run ended. If it was `stopped`, they wait for a restart."""


class ChiefService:
    """Answers the chief's gRPC calls: it decodes and checks each one, and passes it to the run's `Coordinator`."""

    def __init__(self, coordinator: Coordinator, read_status: ReadStatus) -> None:
        self.coordinator = coordinator
        self._read_status = read_status
        self._membership = coordinator.membership
        self._scheduler = coordinator.scheduler
        # Reports queue here. Hundreds of threads that compete for the GIL spend more time on that than on their work.
        self._accepting = threading.Lock()

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        with self.coordinator.changing() if request.exits or request.leaving else self.coordinator.locked():
            return self._membership.heartbeat(request)

    def join(self, request: pb.JoinRequest) -> pb.Welcome:
        if request.job == "agent":  # any other member must be of this very release, which the membership checks
            who = f"the agent of tfdist {request.host.tfdist_version:.40} on {request.host.name:.100}"
            try:
                refuse_another_protocol(request.protocol, who)
            except Refused as error:
                self.coordinator.warn_once(str(error))
                raise
        with self.coordinator.changing():
            welcome = self._membership.join(request)
        welcome.protocol = PROTOCOL
        return welcome

    def prepare(self, request: pb.PrepareRequest) -> pb.PrepareReply:
        with self.coordinator.locked():
            member = self._membership.member(request.member)
            is_agent = member.task.job == "agent"
            if is_agent:  # it has no host to send heartbeats while the trainer starts
                self._membership.renew_lease(member)
        try:
            spaces = EnvSpaces.from_json(json.loads(request.spaces))
        except Exception as error:
            raise BadReport(f"its spaces cannot be read: {error!r:.200}") from None
        self.coordinator.note_spaces(member, spaces, set(request.env_attributes))
        try:
            if not self.coordinator.admit(member, spaces, POLL_SECONDS):
                return pb.PrepareReply()
        except ConfigError as error:
            if is_agent:  # a task's host reports the refusal itself
                self.coordinator.warn_once(f"refused {member}: {error}")
            raise Refused(str(error)) from None
        return pb.PrepareReply(trainer=self._agents().trainer) if is_agent else self._files

    @cached_property
    def _files(self) -> pb.PrepareReply:
        assert self.coordinator.programs
        return pb.PrepareReply(files={**self.coordinator.programs.to_files(), **self.coordinator.opponent_files})

    def report(self, messages: Iterator[bytes]) -> Iterator[pb.ReportReply]:
        """Takes in one host's reports in a thread of its own, and yields the work for that host's lanes."""
        call = self.coordinator.open_report_call()
        threading.Thread(target=self._receive, args=(call, messages), name="tfdist-reports", daemon=True).start()
        return iter(call)

    def _receive(self, call: ReportCall, messages: Iterator[bytes]) -> None:
        coordinator = self.coordinator
        try:
            for message in messages:
                with self._accepting:
                    for request, attached in split_reports(message):
                        try:
                            self._take_report(call, request, attached)
                        except (Forgotten, Refused) as error:
                            with coordinator.locked():
                                call.dismiss(request.member, request.lane, error)
                    with coordinator.locked():
                        coordinator.hand_out_work()
        except Exception as error:
            call.close(error)
        with coordinator.locked():
            call.close()
            coordinator.report_calls.remove(call)

    def _take_report(self, call: ReportCall, request: pb.ReportRequest, attached: memoryview) -> None:
        with self.coordinator.locked():
            lane = self._membership.lane(request.member, request.lane)
            self.coordinator.report_calls.attach(lane, call)
            job = self._scheduler.job_of(lane)
        for warning in request.warnings:
            self.coordinator.warn_once(warning)
        if job is None or job.message.id != request.assignment:
            return
        if request.HasField("steps_so_far"):
            job.steps_so_far = min(request.steps_so_far, 2**40)
        else:
            self._accept(lane, job, request, attached)

    def _accept(self, lane: LaneRecord, job: Job, request: pb.ReportRequest, attached: memoryview) -> None:
        newest = self.coordinator.weights.read()
        assert self.coordinator.programs
        assert newest
        try:
            chunk = read_report(  # outside the lock, since it may be large
                request,
                job.message,
                self.coordinator.programs,
                lane_envs={slot.index for slot in lane.slots},
                newest_version=newest.version,
                outputs=job.function.outputs if job.function else (),
                attached=attached,
            )
        except BadReport as error:
            with self.coordinator.changing():
                if self._scheduler.job_of(lane) is job:
                    self._membership.refuse_report(lane.member, str(error))
        else:
            self.coordinator.accept(lane, job, chunk)

    def idle(self, request: pb.IdleRequest) -> pb.IdleReply:
        with self.coordinator.locked():
            self._membership.member(request.member)
        for warning in request.warnings:
            self.coordinator.warn_once(warning)
        self.coordinator.idle(request.member)
        return pb.IdleReply()

    def read_snapshot(self, request: pb.SnapshotRequest) -> pb.SnapshotReply:
        with self.coordinator.locked():
            if request.member:  # `read_weights` has the token, but has not joined
                self._membership.member(request.member)
            snapshot = self.coordinator.weights.read(request.version if request.HasField("version") else None)
        if snapshot is None:
            raise Refused("that version has not been published, or is not kept")
        return pb.SnapshotReply(snapshot=snapshot.data)

    def feed(self, request: pb.FeedRequest) -> pb.FeedReply:
        with self.coordinator.locked():
            self._membership.member(request.member)  # after a restart of the chief, the agent must join again
        return self._agents().feed(request)

    def pin(self, request: pb.PinRequest) -> pb.PinReply:
        return self._agents().pin(request)

    def status(self, request: pb.StatusRequest) -> pb.StatusReply:
        return pb.StatusReply(json=strict_json(self._read_status()))

    def _agents(self) -> AgentCalls:
        if not self.coordinator.agents:
            raise Refused("it serves no live agents, or has not finished starting")
        return self.coordinator.agents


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
        """Starts the chief's gRPC server and its child processes. `envs` holds the children's env factory, by job."""
        self._identity = ClusterIdentity(cluster_id, uuid.uuid4().hex, is_for_many_runs)
        credentials = Credentials.of(config.security, chief=True).with_keys()
        self._service: ChiefService | None = None
        self.local_tasks: LocalTasks | None = None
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
            server = Server(
                CHIEF,
                self._answer,
                hosts,
                port,
                credentials,
                on_error=self._fail,
                answer_stream=self._answer_stream,
                unix_socket=unix_socket,
            )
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
                self.local_tasks = LocalTasks(launch, config, self._exits.put, log, logs)
                stack.callback(self.local_tasks.close)
                self.local_tasks.run(placement.first_tasks, envs)
            self._stack = stack.pop_all()
        self._clock: threading.Thread | None = None

    def new_coordinator(self, plan: RunPlan, log: logging.Logger) -> Coordinator:
        return Coordinator(plan, self._identity, self.weights, log)

    def serve(self, coordinator: Coordinator, status: ReadStatus) -> None:
        earlier = self._service
        self._service = ChiefService(coordinator, status)
        if earlier:
            earlier.coordinator.close()
        self._clock = self._clock or start_thread("clock", self._keep_time, self._fail)

    def _answer(self, name: str, request: Message) -> Message:
        if self._service is None:
            raise NotReady("the chief is starting")
        if isinstance(request, pb.JoinRequest) and self._is_being_stopped(request):
            raise NotReady("this task served an earlier run, and is being stopped")
        reply: Message = getattr(self._service, METHOD_NAMES[name])(request)
        if isinstance(request, pb.JoinRequest) and request.job == "ps":
            self.weights.server_started(request.index, request.port)
        return reply

    def _is_being_stopped(self, request: pb.JoinRequest) -> bool:
        is_own_child = request.host.id == self._identity.local_secret
        return is_own_child and self.local_tasks is not None and not self.local_tasks.runs(request.name)

    def _answer_stream(self, messages: Iterator[bytes]) -> Iterator[Message]:
        if self._service is None:
            raise NotReady("the chief is starting")
        return self._service.report(messages)

    def _keep_time(self) -> None:
        last = time.monotonic()
        while self._service and not self._stopping.is_set():
            exit = None
            with contextlib.suppress(queue.Empty):
                exit = self._exits.get(timeout=_TICK_SECONDS)
            coordinator = self._service.coordinator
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
        if self._service:
            with self._service.coordinator.locked():
                self._service.coordinator.hand_out_work()

    def _fail(self, where: str, error: BaseException) -> None:
        if self._service:
            self._service.coordinator.fail(where, error)

    def _close_service(self) -> None:
        if self._service:
            self._service.coordinator.close()

    def close(self, outcome: Outcome, reason: str = "") -> None:
        with self._stack:
            self._stopping.set()
            self._exits.put(None)
            if self._clock:
                self._clock.join(5)
            self.weights.close()  # first, while its servers still answer
            if self._service and outcome in _ANNOUNCING_SECONDS:
                _announce(self._service.coordinator, outcome, reason)


def _announce(coordinator: Coordinator, outcome: Outcome, reason: str) -> None:
    with coordinator.changing():
        coordinator.membership.end(pb.HeartbeatReply(state=outcome.upper(), reason=printable(reason[-4000:])))
    deadline = time.monotonic() + _ANNOUNCING_SECONDS[outcome]
    while time.monotonic() < deadline:
        with coordinator.locked():
            if coordinator.membership.has_told_everyone():
                return
        time.sleep(0.05)
