"""A worker or an evaluator: it makes its envs, gets the acting graph, and does what the chief assigns."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial

from tfdist.cluster.processes.child import Supervised
from tfdist.cluster.ps.client import PsConnector
from tfdist.cluster.ps.reader import SnapshotReader
from tfdist.cluster.task_start import Launch
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.connection import Connection
from tfdist.cluster.wire.reports import write_report
from tfdist.cluster.worker.connection import LaneConnection
from tfdist.cluster.worker.envs import WorkerEnvs, env_generators
from tfdist.cluster.worker.game_lane import GameLane
from tfdist.cluster.worker.lane import EnvLane, Lane
from tfdist.core.snapshot import Snapshot
from tfdist.envs.lanes import EnvLanes
from tfdist.envs.multiagent.pool import GamePool
from tfdist.envs.pool import EnvPool
from tfdist.policy.engines import Runner
from tfdist.policy.policy_set import PolicySet, read_program
from tfdist.sampling.evaluation import join_shares


def main(launch: Launch, process: Supervised, cleanup: contextlib.ExitStack) -> None:
    connection = launch.connect()
    reader = SnapshotReader(PsConnector(launch.credentials, launch.ps_host, launch.scratch))
    cleanup.callback(reader.close)
    envs = cleanup.enter_context(contextlib.closing(WorkerEnvs(process, launch.task.job, launch.env)))
    connection.serve(partial(_work, launch, connection, envs, reader))


def _work(
    launch: Launch, connection: Connection, envs: WorkerEnvs, reader: SnapshotReader, welcome: pb.Welcome
) -> None:
    """Runs until the chief has forgotten this member."""
    if not welcome.env_indices:
        envs.close()
        connection.idle(welcome)
    generators = env_generators(welcome)
    env_lanes, pools = envs.open(welcome, generators)
    attributes = set.intersection(*(pool.settable_names() for pool in pools))
    files = connection.prepare(welcome, pools[0].spaces, attributes)
    program = read_program(files)
    with contextlib.ExitStack() as stack:
        lanes: list[Lane] = []
        for number, (pool, part) in enumerate(zip(pools, env_lanes.parts, strict=True)):
            own_connection = stack.enter_context(
                contextlib.closing(LaneConnection(launch.new_client(), welcome, number, pool.watchdog))
            )
            noise, ranks = generators[:1] if pool.steps_together else generators[part], welcome.env_ranks[part]
            if isinstance(program, PolicySet):  # the chief has checked that the program suits the envs
                assert isinstance(pool, GamePool)
                lanes.append(GameLane(pool, program, files, noise, ranks, own_connection, reader))
            else:
                assert isinstance(pool, EnvPool)
                if launch.task.job == "evaluator":  # it explores as a `Policy` does, whatever its envs' ranks
                    ranks = [0.0] * pool.size
                runner = Runner(program, pool.size, ranks, pool.env_indices if welcome.fixed_rows else ())
                lanes.append(EnvLane(pool, runner, noise, own_connection, reader))
        if launch.task.job == "evaluator":
            evaluate = partial(_evaluate, env_lanes, lanes)
            lanes[0].connection.work(evaluate, lambda: [text for pool in pools for text in pool.warnings])
        env_lanes.run([lane.work for lane in lanes])


def _evaluate(env_lanes: EnvLanes, lanes: Sequence[Lane], assignment: pb.Assignment) -> pb.ReportRequest:
    """The lanes share the episodes of one assignment."""
    work, snapshot = assignment.evaluation, Snapshot.unpack(assignment.evaluation.snapshot)
    count, first = len(lanes), work.first_env % len(lanes)
    calls = [partial(lane.evaluate, snapshot, work, ((i - first) % count, count)) for i, lane in enumerate(lanes)]
    shares = env_lanes.run(calls)
    return write_report(join_shares(shares[first:] + shares[:first]), snapshot.version)
