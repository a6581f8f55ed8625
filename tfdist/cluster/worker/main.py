"""The process of a worker or an evaluator, which does the work that the chief sends through the host's relay."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Sequence
from functools import partial

from tfdist.cluster.processes.child import SupervisorLink, stop_on_sigterm
from tfdist.cluster.relay.link import LaneLink
from tfdist.cluster.task_start import Launch, PackedEnv, WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.connection import Connection
from tfdist.cluster.worker.worker import Lane, Worker
from tfdist.core.chunk import Chunk
from tfdist.core.errors import Warn
from tfdist.envs.factories import EnvFactory
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.policy.program import Programs


def main(launch: Launch, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    connection = launch.connect()
    warnings: list[str] = []
    worker = cleanup.enter_context(contextlib.closing(supervised_worker(process, launch.env, warnings.append)))
    connection.serve(partial(_work, process.to_relay, connection, worker, warnings))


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
    to_relay: socket.socket, connection: Connection, worker: Worker, warnings: Sequence[str], welcome: pb.Welcome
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
            stack.enter_context(contextlib.closing(LaneLink(to_relay, welcome, number, pool.watchdog)))
            for number, pool in enumerate(worker.pools)
        ]
        lanes = worker.start(Programs.from_files(files), files, [link.count_steps for link in links])
        if not setup.trains:
            links[0].work(partial(worker.evaluate, lanes), warnings)

        def sample(lane: Lane, link: LaneLink, assignment: pb.Assignment) -> Chunk:
            worker.warn_of_global_draws()
            assert link.snapshot
            return lane.sample(assignment, link.snapshot, link.buffer.empty)

        pairs = zip(lanes, links, strict=True)
        worker.run([partial(link.work, partial(sample, lane, link), warnings) for lane, link in pairs])
