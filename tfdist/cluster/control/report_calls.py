"""Keeps track of which host's Report call serves each lane, and of the replies that wait to be sent on it."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator

from tfdist.cluster.control.members import LaneRecord, Member
from tfdist.cluster.control.scheduler import Job, Scheduler
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import Forgotten, Refused

_FULL_REPLY_BYTES = 2**22
_CALL_NUMBERS = itertools.count()


class ReportCall:
    """The chief's end of one host's Report call. Iterating yields a reply whenever there is something to say."""

    def __init__(self, lock: threading.RLock) -> None:
        """Opens a call with no replies. `lock` is the coordinator's, which must be held while a reply is added to."""
        self.number = next(_CALL_NUMBERS)
        self.known_version = -1
        """The newest version of the weights that the host has been told of."""
        self.is_closed = False
        self._replies: deque[pb.ReportReply] = deque()
        self._last_reply_bytes = 0
        self._error: Exception | None = None
        self._changed = threading.Condition(lock)

    def _next_reply(self) -> pb.ReportReply:
        if not self._replies or self._last_reply_bytes >= _FULL_REPLY_BYTES:
            self._replies.append(pb.ReportReply())
            self._last_reply_bytes = 0
            self._changed.notify()
        return self._replies[-1]

    def assign(self, assignment: pb.Assignment) -> None:
        """Sends the host an assignment for one of its lanes."""
        self._next_reply().assignments.append(assignment)
        self._last_reply_bytes += assignment.ByteSize()  # large if it holds the weights of self-play's opponents
        if not assignment.exact_version:
            self.known_version = max(self.known_version, assignment.policy_version)

    def announce(self, newest: pb.Assignment) -> None:
        """Tells the host where to read the newest weights, unless it knows of them."""
        if self.known_version < newest.policy_version:
            self.known_version = newest.policy_version
            self._next_reply().newest.CopyFrom(newest)

    def dismiss(self, member_id: str, lane: int, reason: Forgotten | Refused) -> None:
        """Tells the host that the chief has no more work for one of its lanes."""
        refusal = str(reason) if isinstance(reason, Refused) else ""
        self._next_reply().dismissals.add(member=member_id, lane=lane, refusal=refusal)

    def close(self, error: Exception | None = None) -> None:
        """Ends the call, after any reply that waits. With an `error`, iterating raises that."""
        with self._changed:
            self.is_closed = True
            self._error = self._error or error
            self._changed.notify()

    def __iter__(self) -> Iterator[pb.ReportReply]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._replies or self.is_closed)
                if not self._replies:
                    break
                reply = self._replies.popleft()
            yield reply
        if self._error:
            raise self._error


class ReportCalls:
    """Sends the scheduler's jobs to the hosts of their lanes. Use it only with the coordinator's lock."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.open: set[ReportCall] = set()
        self._scheduler = scheduler
        self._calls: dict[LaneRecord, ReportCall] = {}
        # The lanes with no job, and those with one, as sets that keep the order of arrival.
        self._wanting: tuple[dict[LaneRecord, None], ...] = ({}, {})
        self._newest_version = -1

    def attach(self, lane: LaneRecord, call: ReportCall) -> None:
        """Makes `call` the one that serves `lane`, and sends it the lane's jobs, unless a later call serves it."""
        serving = self._calls.get(lane)
        # A call that its host has given up on may still deliver reports, after the next call has begun.
        if not call.is_closed and (serving is None or serving.number < call.number):
            self._calls[lane] = call
            for job in self._scheduler.jobs_of(lane):
                call.assign(job.message)
            self.note_jobs(lane)

    def remove(self, call: ReportCall) -> None:
        """Forgets a call that has ended. Its lanes keep their jobs, and get no more until they are attached again."""
        self.open.discard(call)
        for lane in [lane for lane, own in self._calls.items() if own is call]:
            self._detach(lane)

    def note_jobs(self, lane: LaneRecord) -> None:
        """Records that the number of a lane's jobs has changed."""
        count = len(self._scheduler.jobs_of(lane)) if lane in self._calls else None
        for held, lanes in enumerate(self._wanting):
            if held == count:
                lanes[lane] = None
            else:
                lanes.pop(lane, None)

    def dismiss(self, member: Member, reason: Forgotten | Refused) -> None:
        """Tells the host of a process that has been removed from the run."""
        for number, lane in enumerate(member.lanes):
            if call := self._calls.get(lane):
                call.dismiss(member.id, number, reason)
                self._detach(lane)

    def hand_out(self) -> None:
        """Gives out work, first to the lanes that are idle, and tells hosts of new weights for the work that waits."""
        for held, lanes in enumerate(self._wanting):
            for lane in list(lanes):
                if job := self._scheduler.add_job(lane):
                    self._send(lane, job)
                elif not self._scheduler.has_work(ahead=held > 0):
                    break
        newest = self._scheduler.newest_weights(self._newest_version)
        if newest:
            self._newest_version = newest.policy_version
            for call in {self._calls.get(lane) for lane in self._scheduler.lanes_with_next_job()}:
                if call:
                    call.announce(newest)

    def _send(self, lane: LaneRecord, job: Job) -> None:
        job.sent_at = time.monotonic()
        self._calls[lane].assign(job.message)
        self.note_jobs(lane)

    def _detach(self, lane: LaneRecord) -> None:
        del self._calls[lane]
        self.note_jobs(lane)
