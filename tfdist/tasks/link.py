"""A member's side of the conversation with its chief."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tfdist.cluster.child import Child
from tfdist.cluster.spec import Task
from tfdist.config.schema import TimeoutSettings
from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError
from tfdist.policy.program import Program
from tfdist.version import __version__
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import Forgotten, Refused, Unreachable
from tfdist.wire.client import Client
from tfdist.wire.credentials import Credentials

_PROGRESS_SECONDS = 1.0


@dataclass(frozen=True)
class Posting:
    """What a supervisor's child is told."""

    task: Task
    chief: str
    host_id: str
    credentials: Credentials
    private: bool = True
    """Whether a parameter server is held to loopback."""
    env: bytes | None = None
    """A pickled factory, from the chief to its own children. Other members get names from the chief."""

    def child(self, timeouts: TimeoutSettings) -> Child:
        if self.task.job == "ps":
            return Child(self.task.name, "tfdist.tasks.ps:main", self, stops_last=True)
        return Child(self.task.name, "tfdist.tasks.worker:main", self, timeouts.close)


def host_message(host_id: str, run_id: str) -> Any:
    return pb.Host(id=host_id, name=socket.gethostname(), run_id=run_id, tfdist_version=__version__)


class Link:
    """Its calls wait for a chief that is away. The process's supervisor ends it when that has been too long."""

    def __init__(self, posting: Posting, lane: int = 0) -> None:
        self._posting, self._lane = posting, lane
        self._client = Client(posting.chief, posting.credentials)
        self.welcome: Any = pb.Welcome()
        self.function_id = ""
        self._steps, self._next_progress = 0, 0.0

    def serve(self, session: Callable[[], None], **about: Any) -> None:
        """Joins and runs `session`, and does so again each time that the chief has forgotten this member."""
        task = self._posting.task
        while True:
            try:
                host = host_message(self._posting.host_id, self.welcome.run_id)
                index = -1 if task.label and task.job == "worker" else task.index
                request = pb.JoinRequest(host=host, name=task.name, job=task.job, index=index, pid=os.getpid(), **about)
                self.welcome = self._client.insist("Join", request)
                session()
            except Forgotten:
                time.sleep(0.1)
            except Refused as error:
                raise ConfigError(str(error)) from None

    def for_lane(self, lane: int) -> Link:
        """A link of its own, as the same member."""
        link = Link(self._posting, lane)
        link.welcome = self.welcome
        return link

    def prepare(self, spaces: Spaces) -> Program:
        request = pb.PrepareRequest(member=self.welcome.member, spaces=json.dumps(spaces.to_json()))
        while not (files := self._client.insist("Prepare", request).files):
            pass
        return Program.from_files(files)

    def work(self, do: Callable[[Any], Any], warnings: Sequence[Sequence[str]] = ()) -> None:
        """Turns each assignment into a report, for ever. The lists in `warnings` may grow meanwhile."""
        report, sent = pb.ReportRequest(), set[str]()
        while True:
            report.warnings.extend(text for texts in warnings for text in texts if text not in sent)
            sent.update(report.warnings)
            report.member, report.lane, report.function_id = self.welcome.member, self._lane, self.function_id
            assignment = self._client.insist("Report", report)
            self.begin()
            report = do(assignment) if assignment.id else pb.ReportRequest()
            report.assignment = assignment.id

    def idle(self, warnings: Sequence[str] = ()) -> None:
        self.work(lambda _: pb.ReportRequest(), [warnings])

    def begin(self) -> None:
        """Counts steps from 0 again."""
        self._steps, self._next_progress = 0, time.monotonic() + _PROGRESS_SECONDS

    def stepped(self, steps: int, before_call: Callable[[], None]) -> None:
        self._steps += steps
        if time.monotonic() >= self._next_progress:
            before_call()
            request = pb.ProgressRequest(member=self.welcome.member, lane=self._lane, steps=self._steps)
            with contextlib.suppress(Unreachable):
                self._client.call("Progress", request, 0.5)
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def read_snapshot(self) -> bytes:
        return self._client.insist("ReadSnapshot", pb.SnapshotRequest(member=self.welcome.member)).snapshot

    def close(self) -> None:
        self._client.close()
