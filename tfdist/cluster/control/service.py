"""The chief's gRPC service for one run. It decodes and checks each call, and passes it on to the coordinator."""

import json
import threading
from functools import cached_property

from tfdist.cluster.control.coordinator import AgentCalls, Coordinator
from tfdist.cluster.control.members import LaneRecord
from tfdist.cluster.control.scheduler import Job
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import POLL_SECONDS, BadReport, Refused
from tfdist.cluster.wire.connection import PROTOCOL, refuse_another_protocol
from tfdist.cluster.wire.reports import read_report
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError


class ChiefService:
    """Has one method for each call in chief.proto, except for Status."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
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

    def report(self, request: pb.ReportRequest) -> pb.Assignment:
        with self.coordinator.locked():
            lane = self._membership.lane(request.member, request.lane)
            job = self._scheduler.job_of(lane)
        for warning in request.warnings:
            self.coordinator.warn_once(warning)
        if job and job.message.id == request.assignment:
            with self._accepting:
                self._accept(lane, job, request)
        job = self.coordinator.wait_for_job(lane)
        return job.message_for(request.function_id) if job else pb.Assignment()

    def _accept(self, lane: LaneRecord, job: Job, request: pb.ReportRequest) -> None:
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
            )
        except BadReport as error:
            with self.coordinator.changing():
                if self._scheduler.job_of(lane) is job:
                    self._membership.refuse_report(lane.member, str(error))
            raise
        self.coordinator.accept(lane, job, chunk)

    def progress(self, request: pb.ProgressRequest) -> pb.ProgressReply:
        with self.coordinator.locked():
            lane = self._membership.lane(request.member, request.lane)
            self._scheduler.note_progress(lane, min(request.steps, 2**40))
        return pb.ProgressReply()

    def read_snapshot(self, request: pb.SnapshotRequest) -> pb.SnapshotReply:
        with self.coordinator.locked():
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

    def _agents(self) -> AgentCalls:
        if not self.coordinator.agents:
            raise Refused("it serves no live agents, or has not finished starting")
        return self.coordinator.agents
