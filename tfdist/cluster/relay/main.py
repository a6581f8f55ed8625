"""The relay's process, which sends a host's workers' reports to the chief together, and reads the weights once.

A *lane* is a group of one worker's envs. The relay holds a lane's next assignment, and reads that assignment's weights,
while the lane still samples. So with a lag, a lane does not wait for a round trip.
"""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

from tfdist.cluster.processes.child import SupervisorLink
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.ps.reader import SnapshotReader, suits
from tfdist.cluster.ps.variables import PsConnector
from tfdist.cluster.relay.batcher import ReportBatcher
from tfdist.cluster.relay.channel import Channel, NextWork, StepsSoFar
from tfdist.cluster.relay.memory import SharedFile, map_to_read
from tfdist.cluster.task_start import Launch
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import MAX_LANES, Forgotten, Refused, Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.framing import NOTHING, frame_report
from tfdist.core.errors import ClusterError, ConfigError
from tfdist.core.snapshot import Snapshot

_LONGEST_DELAY_SECONDS = 0.02
_PROGRESS_DELAY_SECONDS = 0.25
_RETRY_SECONDS = 0.1
# A report waits for those of other lanes for at most this share of the time that it took to sample.
_DELAY_SHARE_WITH_WORK = 0.5
_DELAY_SHARE_WHEN_IDLE = 0.02


def main(launch: Launch, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    allow_open_files(4 * MAX_LANES)
    reader = SnapshotReader(PsConnector(launch.credentials, launch.ps_host, launch.scratch))
    cleanup.callback(reader.close)
    Relay(launch.new_client, reader).run(process.from_lanes)


class _SharedWeights(NamedTuple):
    """A snapshot in a file that never changes, so that any number of workers can map it."""

    session: str
    version: int
    file: SharedFile


@dataclass(eq=False)
class _RelayedLane:
    """The relay's record of one group of a worker's envs: its waiting work, and its unconfirmed reports."""

    welcome: pb.Welcome
    number: int
    changed: threading.Condition
    assignments: deque[pb.Assignment] = field(default_factory=deque)
    last_id: int = 0
    unconfirmed: dict[int, bytes] = field(default_factory=dict)  # by assignment
    ending: ClusterError | None = None
    sampling_since: float | None = None
    last_message: int = -1
    """The sequence number of the message to the chief that holds the last report from this group of envs."""

    @property
    def key(self) -> tuple[str, int]:
        return self.welcome.member, self.number

    def note(self, assignment: int = 0, steps_so_far: int | None = None) -> bytes:
        """Returns a report with no experience in it, which only asks for work or says how far some work has got."""
        report = pb.ReportRequest(
            member=self.welcome.member, lane=self.number, assignment=assignment, steps_so_far=steps_so_far
        )
        return b"".join(frame_report(report))  # type: ignore[arg-type, unused-ignore]

    def confirm_all_but(self, assignment: int) -> None:
        """Forgets the reports that have reached the chief: all but that of `assignment`, or with 0, all of them."""
        report = self.unconfirmed.get(assignment)
        self.unconfirmed = {assignment: report} if assignment and report else {}

    def end(self, error: ClusterError) -> None:
        self.ending = self.ending or error
        self.changed.notify()


class Relay:
    """Carries reports and work for the workers of a host. Each has a thread, so a frozen one blocks no other."""

    def __init__(self, new_client: Callable[[], Client], reader: SnapshotReader) -> None:
        self._new_client = new_client
        self._reader = reader
        self._lock = threading.Lock()
        self._lanes: dict[tuple[str, int], _RelayedLane] = {}
        self._has_lanes = threading.Event()
        self._batcher = ReportBatcher()
        self._weights: dict[str, _SharedWeights] = {}  # by variable
        self._to_read: queue.Queue[tuple[_RelayedLane, pb.Assignment]] = queue.Queue()
        self._errors: queue.Queue[Exception] = queue.Queue()

    def run(self, from_lanes: socket.socket) -> NoReturn:
        """Serves each worker that connects through the socket `from_lanes`, until one of the relay's threads fails."""
        for target in (partial(self._admit_lanes, from_lanes), self._talk_to_chief, self._read_weights):
            self._start(target)
        error = self._errors.get()
        raise ConfigError(str(error)) if isinstance(error, Refused) else error

    def _start(self, target: Callable[[], None]) -> None:
        def run() -> None:
            try:
                target()
            except Exception as error:
                self._errors.put(error)

        threading.Thread(target=run, name="tfdist-relay", daemon=True).start()

    # The lanes

    def _admit_lanes(self, from_lanes: socket.socket) -> None:
        while descriptors := socket.recv_fds(from_lanes, 1, 1)[1]:
            self._start(partial(self._serve_channel, Channel(socket.socket(fileno=descriptors[0]))))

    def _serve_channel(self, channel: Channel) -> None:
        with contextlib.closing(channel), contextlib.suppress(ConnectionError):  # the worker has ended, or joins again
            hello, _ = channel.receive()
            channel.send(None)
            lane = _RelayedLane(pb.Welcome.FromString(hello.welcome), hello.lane, threading.Condition(self._lock))
            with self._lock:
                self._lanes[lane.key] = lane
            self._has_lanes.set()
            try:
                self._serve_lane(lane, channel)
            finally:
                with self._lock:
                    del self._lanes[lane.key]

    def _serve_lane(self, lane: _RelayedLane, channel: Channel) -> None:
        buffer = NOTHING
        held = None
        while True:
            message, descriptor = channel.receive()
            if isinstance(message, StepsSoFar):
                self._batcher.add(lane.note(*message), _PROGRESS_DELAY_SECONDS)
                channel.send(lane.ending)
                continue
            if descriptor is not None:
                buffer = memoryview(map_to_read(descriptor))
            # The buffer is read only here, between the lane's word that it is whole and the answer that frees it.
            report = b"".join(buffer[start:end] for start, end in message.spans)
            with self._lock:
                self._hand_in(lane, message.assignment, report)
                lane.changed.wait_for(lambda: lane.ending or self._can_start(lane))
                if lane.ending:
                    break
                assignment = lane.assignments.popleft()
                weights = self._weights.get(assignment.variable)
                lane.sampling_since = time.monotonic() if weights else None
            new_weights = weights.file if weights and weights != held else None
            channel.send(NextWork(assignment.SerializeToString()), new_weights)
            held = weights
        channel.send(lane.ending)

    def _hand_in(self, lane: _RelayedLane, assignment: int, report: bytes) -> None:
        """Queues a worker's report for the chief, with a short delay if other workers' reports may then go with it."""
        seconds = 0.0 if lane.sampling_since is None else time.monotonic() - lane.sampling_since
        lane.sampling_since = None
        lane.unconfirmed[assignment] = report
        lane.last_message = message = self._batcher.messages
        expects_more = any(other.sampling_since and other.last_message != message for other in self._lanes.values())
        share = _DELAY_SHARE_WITH_WORK if lane.assignments else _DELAY_SHARE_WHEN_IDLE
        self._batcher.add(report, min(share * seconds, _LONGEST_DELAY_SECONDS) if expects_more else 0)

    def _can_start(self, lane: _RelayedLane) -> bool:
        return bool(lane.assignments) and self._has_weights(lane, lane.assignments[0])

    # The chief

    def _talk_to_chief(self) -> None:
        """Keeps a stream of reports open to the chief. A new stream first repeats those that the last may have lost."""
        client = self._new_client()
        self._has_lanes.wait()
        while True:
            with self._lock:
                self._batcher = batcher = ReportBatcher()
                for lane in self._lanes.values():
                    for report in lane.unconfirmed.values() or [lane.note()]:
                        batcher.add(report, 0)
            with contextlib.closing(batcher), contextlib.suppress(Unreachable):
                for reply in client.stream("Report", iter(batcher)):
                    with self._lock:
                        self._take(reply)
            time.sleep(_RETRY_SECONDS)

    def _take(self, reply: pb.ReportReply) -> None:
        for assignment in reply.assignments:
            lane = self._lanes.get((assignment.member, assignment.lane))
            if lane and assignment.id > lane.last_id:  # after a lost connection, the chief sends them again
                lane.last_id = assignment.id
                lane.confirm_all_but(assignment.follows)
                lane.assignments.append(assignment)
                if self._has_weights(lane, assignment):
                    lane.changed.notify()
                else:
                    self._to_read.put((lane, assignment))
        for dismissal in reply.dismissals:
            if lane := self._lanes.get((dismissal.member, dismissal.lane)):
                lane.end(Refused(f"the chief refused: {dismissal.refusal}") if dismissal.refusal else Forgotten())
        if reply.HasField("newest") and (lane := next((one for one in self._lanes.values() if one.assignments), None)):
            self._to_read.put((lane, reply.newest))

    # The weights

    def _has_weights(self, lane: _RelayedLane, assignment: pb.Assignment) -> bool:
        if assignment.HasField("evaluation"):
            return True
        weights = self._weights.get(assignment.variable)
        return weights is not None and suits(weights.session, weights.version, assignment, lane.welcome)

    def _read_weights(self) -> None:
        client = self._new_client()
        while True:
            lane, assignment = self._to_read.get()
            if lane.ending or self._has_weights(lane, assignment):
                continue
            try:
                snapshot = self._reader.read(assignment, lane.welcome, partial(_ask_chief, client, lane, assignment))
            except (Forgotten, Refused) as error:
                with self._lock:
                    lane.end(error)
                continue
            weights = _SharedWeights(snapshot.session, snapshot.version, SharedFile.holding(snapshot.data))
            with self._lock:
                self._weights[assignment.variable] = weights
                for waiting in self._lanes.values():
                    if waiting.assignments:
                        waiting.changed.notify()


def _ask_chief(client: Client, lane: _RelayedLane, assignment: pb.Assignment) -> Snapshot:
    version = assignment.policy_version if assignment.exact_version else None
    request = pb.SnapshotRequest(member=lane.welcome.member, version=version)
    return Snapshot.unpack(client.call_until_answered("ReadSnapshot", request).snapshot)
