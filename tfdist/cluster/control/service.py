"""The chief's gRPC service for one run: a thin shell round the coordinator's state machines."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections.abc import Mapping, Sequence

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.control.members import Lane, Member
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.scheduler import Job
from tfdist.cluster.ps.store import WeightStore
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import POLL_SECONDS, BadReport, Refused
from tfdist.cluster.wire.connection import PROTOCOL, refuse_another_protocol
from tfdist.cluster.wire.reports import read_report
from tfdist.core.errors import ConfigError
from tfdist.envs.multiagent.roster import AnySpaces, read_spaces
from tfdist.live.trainer.service import AgentService
from tfdist.policy.policy_set import AnyProgram, PolicySet

_MOST_WARNINGS = 64
_SHOWN_ENV_RESTARTS = 10


class ChiefService:
    def __init__(self, plan: RunPlan, coordinator: Coordinator, weights: WeightStore, log: logging.Logger) -> None:
        self.coordinator, self._weights, self._log = coordinator, weights, log
        self._membership, self._scheduler = coordinator.membership, coordinator.scheduler
        self._source_job = plan.source_job
        self._spaces_job = "evaluator" if plan.source_job == "data" else "worker"
        self.env_spaces: AnySpaces | None = None
        """Those of the first worker to be ready, or in a run on data, of the evaluator. The chief makes no env."""
        self.env_attributes: set[str] = set()
        """Those that its envs let `set_env` set. Empty if that is not known."""
        self._program: AnyProgram | None = None
        self._program_reply, self._has_program = pb.PrepareReply(), threading.Event()
        self._agents: AgentService | None = None
        self._shown_warnings: set[str] = set()
        self._env_restarts = 0
        # Reports queue here. Hundreds of threads that compete for the GIL spend more time on that than on their work.
        self._accepting = threading.Lock()

    @property
    def needs_spaces(self) -> bool:
        return self._source_job == "worker" and self.env_spaces is None and self._program is None

    def offer_program(
        self, program: AnyProgram, agents: AgentService | None = None, more_files: Mapping[str, bytes] | None = None
    ) -> None:
        """Lets the members that wait in Prepare go on."""
        self._program, self._agents = program, agents
        self._program_reply = pb.PrepareReply(files={**program.to_files(), **(more_files or {})})
        self._has_program.set()

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        with self.coordinator.changing() if request.exits or request.leaving else self.coordinator.locked():
            return self._membership.heartbeat(request)

    def join(self, request: pb.JoinRequest) -> pb.Welcome:
        if request.job == "agent":  # any other member must be of this very release, which the membership checks
            self._refuse_another_protocol(request)
        with self.coordinator.changing():
            welcome = self._membership.join(request)
        welcome.protocol = PROTOCOL
        return welcome

    def _refuse_another_protocol(self, request: pb.JoinRequest) -> None:
        who = f"the agent of tfdist {request.host.tfdist_version:.40} on {request.host.name:.100}"
        try:
            refuse_another_protocol(request.protocol, who)
        except Refused as error:
            with self.coordinator.locked():
                self._warn_once([str(error)])
            raise

    def prepare(self, request: pb.PrepareRequest) -> pb.PrepareReply:
        with self.coordinator.locked():
            member = self._membership.member(request.member)
            if member.task.job == "agent":  # it has no host to send heartbeats while the trainer starts
                self._membership.renew_lease(member)
        try:
            spaces = read_spaces(json.loads(request.spaces))
        except Exception as error:
            raise BadReport(f"its spaces cannot be read: {error!r:.200}") from None
        with self.coordinator.changing():
            if self.env_spaces is None and member.task.job == self._spaces_job:
                self.env_spaces, self.env_attributes = spaces, set(request.env_attributes)
        if not (self._has_program.wait(POLL_SECONDS) and self._program):
            return pb.PrepareReply()
        self._refuse_unfit(self._program, spaces, is_evaluator=member.task.job == "evaluator")
        with self.coordinator.changing():
            self._membership.note_ready(member)
            member.count_steps(time.monotonic(), 0)
        is_agent = member.task.job == "agent"
        return pb.PrepareReply(trainer=self._agent_service().trainer) if is_agent else self._program_reply

    def _refuse_unfit(self, program: AnyProgram, spaces: AnySpaces, is_evaluator: bool) -> None:
        which = "evaluation env" if is_evaluator else "env"
        if isinstance(program, PolicySet):
            try:
                program.cast.refuse_unfit(spaces, for_training=not is_evaluator)
            except ConfigError as error:
                raise Refused(f"its {which} does not suit the run: {error}") from None
            return
        ours = program.spaces  # a live agent's policy takes masks whether or not an env would give any
        if not (ours.can_play(spaces) if is_evaluator and self._source_job != "worker" else ours.fits(spaces)):
            raise Refused(f"its {which} has {spaces}, but the policy is for {ours}; {ours.how_to_fit(spaces)}")

    def report(self, request: pb.ReportRequest) -> pb.Assignment:
        with self.coordinator.locked():
            lane = self._membership.lane(request.member, request.lane)
            job = self._scheduler.job_of(lane)
            self._warn_once(request.warnings)
        if job and job.message.id == request.assignment:
            with self._accepting:
                self._accept(lane, job, request)
        job = self.coordinator.wait_for_job(lane)
        return _with_graph(job, request.function_id) if job else pb.Assignment()

    def _accept(self, lane: Lane, job: Job, request: pb.ReportRequest) -> None:
        newest, member = self._weights.read(), lane.member
        assert self._program
        assert newest
        try:
            report = read_report(  # outside the lock: it may be large
                request,
                job.message,
                self._program,
                env_indices=[lane.slots[env].index for env in job.work.envs],
                lane_envs={slot.index for slot in lane.slots},
                newest_version=newest.version,
                outputs=job.function.outputs if job.function else (),
            )
        except BadReport as error:
            with self.coordinator.changing():
                if self._scheduler.job_of(lane) is job:
                    self._membership.refuse_report(member, str(error))
            raise
        with self.coordinator.locked():
            if self._scheduler.job_of(lane) is not job:  # a retry, or the end of its lease, came first
                return
            self._log_env_restarts(member, request.env_restarts)
            member.count_steps(time.monotonic(), report.steps)
            if self._scheduler.complete(lane, report):
                self.coordinator.wake_learner()
            if self._scheduler.is_delivering(member):
                self._membership.note_progress(member)

    def _warn_once(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning[:1000] not in self._shown_warnings and len(self._shown_warnings) < _MOST_WARNINGS:
                self._shown_warnings.add(warning[:1000])
                self._log.warning(warning[:1000])

    def _log_env_restarts(self, member: Member, causes: Sequence[str]) -> None:
        for cause in causes:
            self._env_restarts += 1
            text = f"{member}: {cause[:1000]}, so it was replaced (restart_on)."
            if self._env_restarts == _SHOWN_ENV_RESTARTS:
                text += " Later ones are only in the chief's log."
            self._log.log(logging.WARNING if self._env_restarts <= _SHOWN_ENV_RESTARTS else logging.DEBUG, text)

    def progress(self, request: pb.ProgressRequest) -> pb.ProgressReply:
        with self.coordinator.locked():
            self._scheduler.note_progress(
                self._membership.lane(request.member, request.lane), min(request.steps, 2**40)
            )
        return pb.ProgressReply()

    def read_snapshot(self, request: pb.SnapshotRequest) -> pb.SnapshotReply:
        with self.coordinator.locked():
            self._membership.member(request.member)
            snapshot = self._weights.read(request.version if request.HasField("version") else None)
        if snapshot is None:
            raise Refused("that version has not been published, or is not kept")
        return pb.SnapshotReply(snapshot=snapshot.data)

    def feed(self, request: pb.FeedRequest) -> pb.FeedReply:
        with self.coordinator.locked():
            self._membership.member(request.member)  # after a restart of the chief, the agent must join again
        return self._agent_service().feed(request)

    def pin(self, request: pb.PinRequest) -> pb.PinReply:
        return self._agent_service().pin(request)

    def _agent_service(self) -> AgentService:
        if not self._agents:
            raise Refused("it serves no live agents, or has not finished starting")
        return self._agents


def _with_graph(job: Job, held_function: str) -> pb.Assignment:
    if not job.function or job.function.id == held_function:
        return job.message
    message = pb.Assignment()
    message.CopyFrom(job.message)
    message.function.graph.update(job.function.graph.to_files())
    return message
