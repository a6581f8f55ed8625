"""The chief's service: one lock round the state machines, and the waiting on both sides of it."""

from __future__ import annotations

import contextlib
import json
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tfdist.envs.spaces import Spaces
from tfdist.errors import TfdistError
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.files import strict_json
from tfdist.tasks.dispatch import Dispatch, Job
from tfdist.tasks.membership import Membership
from tfdist.tasks.roster import Lane
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import POLL_SECONDS, BadReport, Refused
from tfdist.wire.reports import read_report

T = TypeVar("T")


class Coordinator:
    def __init__(
        self, membership: Membership, status: Callable[[], dict[str, Any]], ps_joined: Callable[[int, int], None]
    ) -> None:
        self.membership, self._status, self._ps_joined = membership, status, ps_joined
        self._dispatch = membership.dispatch
        self._changed = threading.Condition()
        self._idle: dict[Lane, threading.Event] = {}
        self._traced = threading.Event()
        self._closed = False
        self.spaces: Spaces | None = None
        self.snapshot: Snapshot | None = None

    # The chief's side

    @contextlib.contextmanager
    def changing(self) -> Iterator[Dispatch]:
        """Holds the lock, and afterwards wakes everyone to whom the change matters."""
        with self._changed:
            try:
                yield self._dispatch
            finally:
                self._hand_out()
                self._changed.notify_all()

    @contextlib.contextmanager
    def looking(self) -> Iterator[Dispatch]:
        with self._changed:
            yield self._dispatch

    def _hand_out(self) -> None:
        self._dispatch.deal()
        for lane in list(self._idle) if self._closed or self._dispatch.has_work else ():
            if self._closed or lane.member.id not in self.membership.roster.members or self._dispatch.offer(lane):
                self._idle.pop(lane).set()
                if not (self._closed or self._dispatch.has_work):
                    break

    def poll(self, look: Callable[[Dispatch], T | None], seconds: float) -> T | None:
        """What `look` finds now, or after the next change within `seconds`. Raises if the run has failed."""
        with self._changed:
            for last in (False, True):
                if self.membership.failure:
                    raise self.membership.failure
                found = look(self._dispatch)
                self._hand_out()
                if found is not None or last or self._dispatch.evaluated:
                    break
                self._changed.wait(seconds)
            return found

    def offer_program(self, program: Program) -> None:
        self._program, self._files = program, pb.PrepareReply(files=program.to_files())
        self._traced.set()

    def fail(self, where: str, error: BaseException) -> None:
        """Ends the run for an error that nothing expected, which no retry would mend."""
        trace = "".join(traceback.format_exception(error)).rstrip()
        with self._changed:
            self.membership.fail(TfdistError(f"{where} failed, which is a fault in tfdist; please report it.\n{trace}"))
            self._changed.notify_all()

    def close(self) -> None:
        with self.changing():
            self._closed = True

    # The calls

    def heartbeat(self, request: Any) -> Any:
        with self.changing() if request.exits or request.leaving or self.membership.ending else self._changed:
            return self.membership.heartbeat(request)

    def join(self, request: Any) -> Any:
        with self.changing():
            member, welcome = self.membership.join(request)
            if member.seat.job == "ps":
                member.seat.failures = 0
        if member.seat.job == "ps":
            self._ps_joined(request.index, request.port)
        return welcome

    def prepare(self, request: Any) -> Any:
        with self._changed:
            member = self.membership.member(request.member)
        try:
            spaces = Spaces.from_json(json.loads(request.spaces))
        except Exception as error:
            raise BadReport(f"its spaces cannot be read: {error!r:.200}") from None
        with self.changing():
            if self.spaces is None and member.seat.job == "worker":
                self.spaces = spaces
        if not self._traced.wait(POLL_SECONDS):
            return pb.PrepareReply()
        ours = self._program.spaces
        if not (
            ours.can_play(spaces) if member.seat.job == "evaluator" and self.membership.live else ours.fits(spaces)
        ):
            which = "evaluation env" if member.seat.job == "evaluator" else "env"
            raise Refused(f"its {which} has {spaces}, but the policy is for {self._program.spaces}; make them equal")
        with self.changing():
            member.ready = True
            member.count(time.monotonic(), 0)
        return self._files

    def report(self, request: Any) -> Any:
        with self._changed:
            lane = self.membership.lane(request)
            job = lane.job
            self.membership.warn_once(request.warnings)
        if job and job.message.id == request.assignment:
            self._accept(lane, job, request)
        event = threading.Event()
        with self._changed:
            self.membership.member(request.member)
            if not self._dispatch.offer(lane):
                self._idle[lane] = event
        if not lane.job:
            event.wait(POLL_SECONDS)
        with self._changed:
            if self._idle.get(lane) is event:
                del self._idle[lane]
            job = self.membership.lane(request).job
        return _with_graph(job, request.function_id) if job else pb.Assignment()

    def _accept(self, lane: Lane, job: Job, request: Any) -> None:
        function, member = job.function, lane.member
        try:
            delivery = read_report(  # outside the lock: it may be large
                request,
                job.message,
                self._program,
                env_indices=[lane.env_indices[env] for env in job.work.envs],
                lane_envs=lane.env_indices,
                newest_version=self._dispatch.version,
                outputs=function.outputs if function else (),
            )
        except BadReport as error:
            with self.changing():
                if lane.job is job:
                    self.membership.refuse_report(member, str(error))
            raise
        with self._changed:
            if lane.job is job:  # or a retry, or the end of its lease, came first
                self.membership.note_env_restarts(member, request.env_restarts)
                if self._dispatch.complete(lane, delivery):
                    self._changed.notify_all()
                lane.has_delivered = True
                if all(other.has_delivered or not other.job for other in member.lanes):  # one may hang each time
                    member.seat.failures = 0
                member.count(time.monotonic(), delivery.steps)

    def progress(self, request: Any) -> Any:
        with self._changed:
            lane = self.membership.lane(request)
            lane.progress = min(request.steps, 2**40) if lane.job else 0
        return pb.ProgressReply()

    def read_snapshot(self, request: Any) -> Any:
        with self._changed:
            self.membership.member(request.member)
        if self.snapshot is None:
            raise Refused("nothing has been published yet")
        return pb.SnapshotReply(snapshot=self.snapshot.data)

    def status(self, request: Any) -> Any:
        return pb.StatusReply(json=strict_json(self._status()))


def _with_graph(job: Job, held: str) -> Any:
    if not job.function or job.function.id == held:
        return job.message
    message = pb.Assignment()
    message.CopyFrom(job.message)
    message.function.graph.update(job.function.graph.to_files())
    return message
