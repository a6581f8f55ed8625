"""A worker's end of its link to the host's relay, which takes its reports and brings it work and weights."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, cast

from tfdist.cluster.relay.channel import Channel, Finished, Hello, StepsSoFar
from tfdist.cluster.relay.memory import ReportBuffer, SharedFile, map_to_read, size_of
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import MAX_MESSAGE_BYTES, Refused
from tfdist.cluster.wire.client import LONG_SECONDS
from tfdist.cluster.wire.framing import Attachment, frame_report
from tfdist.cluster.wire.reports import write_report
from tfdist.core.chunk import Chunk
from tfdist.core.errors import EnvCrash
from tfdist.core.snapshot import Snapshot
from tfdist.envs.watchdog import Watchdog

_PROGRESS_SECONDS = 1.0


class LaneLink:
    """The connection to the chief for one lane, which is a group of a worker's envs that are stepped together."""

    def __init__(self, to_relay: socket.socket, welcome: pb.Welcome, number: int, watchdog: Watchdog) -> None:
        """Opens a private socket to the relay for one group of envs, by sending its other end through `to_relay`."""
        self.buffer = ReportBuffer()
        self.snapshot: Snapshot | None = None
        """The weights for the current assignment, unless that is an evaluation, which brings its own."""
        self._member = welcome.member
        self._number = number
        self._watchdog = watchdog
        self._sent_file: SharedFile | None = None
        self._assignment_id = 0
        self._steps = 0
        self._next_progress = 0.0
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs, _crashing_without_relay():  # macOS drops a socket that is closed before it has been received
            socket.send_fds(to_relay, [b"."], [theirs.fileno()])
            ours.settimeout(LONG_SECONDS)
            self._ask(Hello(welcome.SerializeToString(), number))
            ours.settimeout(None)

    def work(self, do: Callable[[pb.Assignment], Chunk], warnings: Sequence[str]) -> NoReturn:
        """Loops forever: gets work from the chief, runs `do` on it, and reports the result with any new `warnings`."""
        chunk = Chunk()
        sent_warnings = 0
        finished = time.monotonic()
        while True:
            new_warnings = warnings[sent_warnings:]
            sent_warnings += len(new_warnings)
            assignment = self._exchange(chunk, new_warnings)
            started = time.monotonic()
            self._assignment_id = assignment.id
            self._steps = 0
            self._next_progress = started + _PROGRESS_SECONDS
            chunk = do(assignment)
            chunk.sums.add("seconds/idle", started - finished)
            finished = time.monotonic()
            chunk.sums.add("seconds/busy", finished - started)

    def _exchange(self, chunk: Chunk, warnings: Sequence[str]) -> pb.Assignment:
        """Hands in a result, and waits for the next assignment. By then the relay has finished with the buffer."""
        attachment = Attachment()
        report = write_report(chunk, attachment)
        report.member = self._member
        report.lane = self._number
        report.assignment = self._assignment_id
        report.warnings.extend(warnings)
        parts = frame_report(report, attachment)
        if (size := size_of(parts)) > MAX_MESSAGE_BYTES:
            raise Refused(
                f"a report of {size / 2**20:,.0f} MiB is over the limit of {MAX_MESSAGE_BYTES // 2**20:,} MiB; "
                "lower algorithm.unroll_steps or envs_per_worker"
            )
        spans = self.buffer.write(parts)
        new_file = None if self.buffer.file is self._sent_file else self.buffer.file
        self._sent_file = self.buffer.file
        reply, weights = self._ask(Finished(self._assignment_id, spans), new_file)
        if weights is not None:
            self.snapshot = Snapshot.unpack(cast(bytes, map_to_read(weights)))
        return pb.Assignment.FromString(reply.assignment)

    def count_steps(self, steps: int) -> None:
        """Counts env steps, and tells the chief about once a second. Raises if the chief has dropped this worker."""
        self._steps += steps
        if time.monotonic() >= self._next_progress:
            self._watchdog.disarm()
            self._ask(StepsSoFar(self._assignment_id, self._steps))
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def _ask(self, message: Hello | Finished | StepsSoFar, file: SharedFile | None = None) -> tuple[Any, int | None]:
        """Sends the relay a message, and returns the answer and any file's descriptor. Raises an error that it gets."""
        with _crashing_without_relay():
            self._channel.send(message, file)
            answer, descriptor = self._channel.receive()
        if isinstance(answer, Exception):
            raise answer
        return answer, descriptor

    def close(self) -> None:
        self._channel.close()


@contextlib.contextmanager
def _crashing_without_relay() -> Iterator[None]:
    """Makes a worker's process crash, and so be replaced, if its host's relay process has gone."""
    try:
        yield
    except OSError:
        raise EnvCrash("lost its host's relay") from None
