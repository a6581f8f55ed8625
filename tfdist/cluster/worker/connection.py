"""One lane's calls to the chief."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.core.snapshot import Snapshot
from tfdist.envs.watchdog import Watchdog

_PROGRESS_SECONDS = 1.0


class LaneConnection:
    def __init__(self, client: Client, welcome: pb.Welcome, lane: int, watchdog: Watchdog) -> None:
        self._client, self.welcome, self._lane, self._watchdog = client, welcome, lane, watchdog
        self._steps, self._next_progress = 0, 0.0

    def work(self, do: Callable[[pb.Assignment], pb.ReportRequest], warnings: Callable[[], Sequence[str]]) -> NoReturn:
        """Turns each assignment into a report. Each of `warnings` is sent once."""
        report, sent, function_id = pb.ReportRequest(), set[str](), ""
        while True:
            report.warnings.extend(text for text in warnings() if text not in sent)
            sent.update(report.warnings)
            report.member, report.lane, report.function_id = self.welcome.member, self._lane, function_id
            assignment = self._client.call_until_answered("Report", report)
            self.restart_progress()
            report = do(assignment) if assignment.id else pb.ReportRequest()
            report.assignment, function_id = assignment.id, assignment.function.id or function_id

    def restart_progress(self) -> None:
        self._steps, self._next_progress = 0, time.monotonic() + _PROGRESS_SECONDS

    def count_steps(self, steps: int) -> None:
        """Tells the chief now and then how far the assignment has got."""
        self._steps += steps
        if time.monotonic() >= self._next_progress:
            self._watchdog.disarm()
            request = pb.ProgressRequest(member=self.welcome.member, lane=self._lane, steps=self._steps)
            with contextlib.suppress(Unreachable):
                self._client.call("Progress", request, 0.5)
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def read_snapshot(self, assignment: pb.Assignment) -> Snapshot:
        version = assignment.policy_version if assignment.exact_version else None
        request = pb.SnapshotRequest(member=self.welcome.member, version=version)
        return Snapshot.unpack(self._client.call_until_answered("ReadSnapshot", request).snapshot)

    def close(self) -> None:
        """Another thread may call this, to end a lane that is still at work."""
        self._client.close()
