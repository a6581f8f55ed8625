"""The process of a worker or an evaluator, which gets work from the chief over gRPC, and sends back experience."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from tfdist.cluster.processes.child import SupervisorLink, stop_on_sigterm
from tfdist.cluster.ps.reader import SnapshotReader
from tfdist.cluster.ps.variables import PsConnector
from tfdist.cluster.task_start import Launch, PackedEnv, WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.connection import Connection
from tfdist.cluster.wire.reports import write_report
from tfdist.cluster.worker.worker import Lane, Worker
from tfdist.core.chunk import Chunk
from tfdist.core.errors import Warn
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory
from tfdist.envs.watchdog import ProcessWatchdog, Watchdog
from tfdist.policy.program import Programs

_PROGRESS_SECONDS = 1.0


def main(launch: Launch, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    connection = launch.connect()
    reader = SnapshotReader(PsConnector(launch.credentials, launch.ps_host, launch.scratch))
    cleanup.callback(reader.close)
    warnings: list[str] = []
    worker = cleanup.enter_context(contextlib.closing(supervised_worker(process, launch.env, warnings.append)))
    connection.serve(partial(_work, launch, connection, worker, reader, warnings))


def supervised_worker(process: SupervisorLink, packed: PackedEnv | None, warn: Warn) -> Worker:
    """Returns a `Worker` whose process is ended if an env hangs. `packed` is the env that the parent has sent."""

    def find_env(setup: WorkerSetup) -> EnvFactory:
        if packed and packed.text == setup.env:  # a later run of the cluster may name another env
            return EnvFactory.from_pickle(packed.pickled)
        return EnvFactory.from_text(setup.env).resolved()

    def new_watchdog(setup: WorkerSetup) -> ProcessWatchdog:
        return ProcessWatchdog(process, setup.env_timeout_seconds, setup.close_timeout_seconds)

    return Worker(find_env, new_watchdog, warn)


def _work(
    launch: Launch,
    connection: Connection,
    worker: Worker,
    reader: SnapshotReader,
    warnings: Sequence[str],
    welcome: pb.Welcome,
) -> None:
    """Makes the envs, and does the sampling or evaluation that the chief asks for, until it must join again."""
    setup = WorkerSetup.model_validate_json(welcome.setup)
    if not setup.slots:
        worker.close()
        connection.idle(welcome)
    worker.open(setup)
    stop_on_sigterm()
    files = connection.prepare(welcome, worker.spaces, worker.settable_attributes())
    with contextlib.ExitStack() as stack:
        links = [
            _LaneLink(stack.enter_context(contextlib.closing(launch.new_client())), welcome, number, pool.watchdog)
            for number, pool in enumerate(worker.pools)
        ]
        lanes = worker.start(Programs.from_files(files), files, [link.count_steps for link in links])
        if not setup.trains:
            links[0].work(lanes[0], partial(worker.evaluate, lanes), warnings)

        def sample(lane: Lane, link: _LaneLink, assignment: pb.Assignment) -> Chunk:
            worker.warn_of_global_draws()
            return lane.sample(assignment, reader.read(assignment, welcome, partial(link.read_snapshot, assignment)))

        pairs = zip(lanes, links, strict=True)
        worker.run([partial(link.work, lane, partial(sample, lane, link), warnings) for lane, link in pairs])


class _LaneLink:
    """The connection to the chief for one lane, which is a group of a worker's envs that are stepped together."""

    def __init__(self, client: Client, welcome: pb.Welcome, number: int, watchdog: Watchdog) -> None:
        self._client = client
        self._member = welcome.member
        self._number = number
        self._watchdog = watchdog
        self._steps = 0
        self._next_progress = 0.0

    def work(self, lane: Lane, do: Callable[[pb.Assignment], Chunk], warnings: Sequence[str]) -> NoReturn:
        """Loops forever: gets work from the chief, runs `do` on it, and reports the result with any new `warnings`."""
        report = pb.ReportRequest()
        sent_warnings = 0
        while True:
            report.warnings.extend(warnings[sent_warnings:])
            sent_warnings += len(report.warnings)
            report.member = self._member
            report.lane = self._number
            report.function_id = lane.function_id
            assignment = self._client.call_until_answered("Report", report)
            self._steps = 0
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            report = write_report(do(assignment)) if assignment.id else pb.ReportRequest()
            report.assignment = assignment.id

    def count_steps(self, steps: int) -> None:
        """Counts the env steps of the current work, and sends the count to the chief about once a second."""
        self._steps += steps
        if time.monotonic() >= self._next_progress:
            self._watchdog.disarm()
            request = pb.ProgressRequest(member=self._member, lane=self._number, steps=self._steps)
            with contextlib.suppress(Unreachable):
                self._client.call("Progress", request, 0.5)
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def read_snapshot(self, assignment: pb.Assignment) -> Snapshot:
        version = assignment.policy_version if assignment.exact_version else None
        request = pb.SnapshotRequest(member=self._member, version=version)
        return Snapshot.unpack(self._client.call_until_answered("ReadSnapshot", request).snapshot)
