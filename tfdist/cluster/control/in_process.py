"""Runs the envs in the learner's own thread, for `workers: 0`. It starts no process, and opens no port.

The worker and the evaluator join the usual coordinator and get the usual assignments, so the weights are the same as
on a cluster. Where the learner would wait for them, it does their work.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import socket
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from tfdist.cluster.control.cluster import Outcome, ReadStatus
from tfdist.cluster.control.coordinator import WAIT_SECONDS, Coordinator, WhileWaiting
from tfdist.cluster.control.membership import ClusterIdentity
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.scheduler import Job
from tfdist.cluster.local_tasks import LocalTasks
from tfdist.cluster.ps.publisher import Location, WeightStore
from tfdist.cluster.spec import Task
from tfdist.cluster.task_start import WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.server import LOOPBACK
from tfdist.cluster.worker.worker import Worker
from tfdist.core.chunk import Chunk
from tfdist.core.errors import Warn
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory
from tfdist.envs.watchdog import ProcessWatchdog, close_or_warn
from tfdist.policy.engines import TensorFlowEngine
from tfdist.sampling.sampler import OnStep

T = TypeVar("T")


class InProcessCluster:
    """A `Cluster` whose tasks all live in the caller's process."""

    address = ""
    listen_host = LOOPBACK
    local_tasks: LocalTasks | None = None

    def __init__(self) -> None:
        # Unless TensorFlow is running already, each session then has threads of its own, so that one can have just one.
        os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
        self._current: Coordinator | None = None

    def new_coordinator(self, plan: RunPlan, log: logging.Logger) -> Coordinator:
        return _InProcessCoordinator(plan, ClusterIdentity("", uuid.uuid4().hex), _WeightsInMemory(), log)

    def serve(self, coordinator: Coordinator, status: ReadStatus) -> None:
        self.close("stopped")
        self._current = coordinator

    def close(self, outcome: Outcome, reason: str = "") -> None:
        if self._current:
            self._current.close()


class _InProcessCoordinator(Coordinator):
    def __init__(self, plan: RunPlan, cluster: ClusterIdentity, weights: WeightStore, log: logging.Logger) -> None:
        super().__init__(plan, cluster, weights, log)
        self._tasks = {task.job: _InProcessTask(self, task, cluster.local_secret) for task in plan.placement.local}

    def wait_for(self, look: Callable[[], T | None], while_waiting: WhileWaiting) -> T:
        while True:
            while_waiting()
            if not self.scheduler.evaluations.is_empty:
                self._tasks["evaluator"].advance(while_waiting)
                continue
            with self.locked():
                if (found := self._look(look)) is not None:
                    return found
            has_worked = any(task.advance(while_waiting) for task in self._tasks.values())
            assert has_worked, "the learner waits for something that no task will deliver"

    def close(self) -> None:
        for task in self._tasks.values():
            task.close()
        super().close()


class _InProcessTask:
    """Does the work of one worker or evaluator, a step at a time."""

    def __init__(self, coordinator: Coordinator, task: Task, host_id: str) -> None:
        self._coordinator = coordinator
        host = pb.Host(id=host_id, name=socket.gethostname())
        self._request = pb.JoinRequest(host=host, name=task.name, job=task.job, pid=os.getpid())
        self._worker = Worker(self._find_env, lambda _: _NoDeadlines(coordinator.warn_once), coordinator.warn_once)
        self._has_joined = False
        self._other_globals = (random.getstate(), np.random.get_state(), True)
        self._while_waiting: WhileWaiting = lambda: None
        self._next_look = 0.0

    def _find_env(self, setup: WorkerSetup) -> EnvFactory:
        return EnvFactory.by_job(self._coordinator.plan.config)[self._request.job].resolved()

    def advance(self, while_waiting: WhileWaiting) -> bool:
        """Does this task's next piece of work: making envs, loading policies, or sampling. Returns False if idle."""
        self._while_waiting = while_waiting
        self._learner_thread = threading.current_thread()
        with self._other_sides_globals():
            if not self._has_joined:
                self._join()
                return True
            return self._do_jobs() if self._member.ready else self._prepare()

    def _join(self) -> None:
        coordinator = self._coordinator
        with coordinator.changing():
            welcome = coordinator.membership.join(self._request)
            self._member = coordinator.membership.member(welcome.member)
        self._worker.open(WorkerSetup.model_validate_json(welcome.setup))
        coordinator.note_spaces(self._member, self._worker.spaces, self._worker.settable_attributes())
        self._has_joined = True

    def _prepare(self) -> bool:
        coordinator = self._coordinator
        if not (coordinator.programs and coordinator.admit(self._member, self._worker.spaces, 0)):
            return False
        on_steps = [self._step_counter(number) for number in range(len(self._member.lanes))]
        self._lanes = self._worker.start(coordinator.programs, coordinator.opponent_files, on_steps)
        return True

    def _do_jobs(self) -> bool:
        coordinator = self._coordinator
        records = self._member.lanes
        with coordinator.locked():
            jobs = [coordinator.scheduler.offer(record) for record in records]
        if jobs[0] and jobs[0].message.HasField("evaluation"):
            coordinator.accept(records[0], jobs[0], self._worker.evaluate(self._lanes, jobs[0].message))
            return True
        chunks = self._worker.run([partial(self._sample, number, job) for number, job in enumerate(jobs)])
        for record, job, chunk in zip(records, jobs, chunks, strict=True):
            if job and chunk:
                coordinator.accept(record, job, chunk)
        return any(jobs)

    def _sample(self, number: int, job: Job | None) -> Chunk | None:
        if job is None:
            return None
        lane = self._lanes[number]
        message = job.message
        snapshot = self._coordinator.weights.read(message.policy_version if message.exact_version else None)
        assert snapshot
        return lane.sample(message, snapshot)

    def _step_counter(self, number: int) -> OnStep:
        """Returns a callback that counts env steps for the run's status, and lets Ctrl-C end long sampling."""

        def count(steps: int) -> None:
            if job := self._coordinator.scheduler.job_of(self._member.lanes[number]):
                job.steps_so_far += steps
            if time.monotonic() >= self._next_look and threading.current_thread() is self._learner_thread:
                self._next_look = time.monotonic() + WAIT_SECONDS
                with self._other_sides_globals():
                    self._while_waiting()

        return count

    @contextlib.contextmanager
    def _other_sides_globals(self) -> Iterator[None]:
        """Swaps the caller's and this task's global state, such as random generators, for a `with` block."""
        self._swap_globals()
        try:
            yield
        finally:
            self._swap_globals()

    def _swap_globals(self) -> None:
        python_state, numpy_state, imitates_a_worker = self._other_globals
        self._other_globals = (random.getstate(), np.random.get_state(), TensorFlowEngine.imitates_a_worker)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        TensorFlowEngine.imitates_a_worker = imitates_a_worker

    def close(self) -> None:
        self._worker.close()


class _NoDeadlines(ProcessWatchdog):
    """A watchdog that never fires, since the process is the user's own, and may be paused in a debugger."""

    stacks = sys.stderr
    renew_at = math.inf

    def __init__(self, warn: Warn) -> None:
        self.warn = warn
        super().__init__(self, math.inf, threading.TIMEOUT_MAX)

    def arm(self) -> None: ...

    def disarm(self) -> None: ...

    def note_env_thread(self) -> None: ...

    def set_deadline(self, seconds: float | None, overdue: str = "") -> None: ...

    def close_env(self, name: str, close: Callable[[], None]) -> None:
        close_or_warn(name, close, self)


class _WeightsInMemory:
    """Keeps versions of the policy's weights in this process's memory, in place of a parameter server."""

    def __init__(self) -> None:
        self._snapshots: dict[int | None, Snapshot] = {}  # None is the key of the newest
        self._holds = Counter[int]()

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshots[None] = snapshot

    def hold(self) -> int:
        newest = self._snapshots[None]
        self._snapshots[newest.version] = newest
        self._holds[newest.version] += 1
        return newest.version

    def release(self, version: int) -> None:
        self._holds[version] -= 1
        if not self._holds[version]:
            del self._holds[version], self._snapshots[version]

    def read(self, version: int | None = None) -> Snapshot | None:
        return self._snapshots.get(version)

    def locate(self, version: int | None = None) -> Location | None:
        snapshot = self.read(version)
        return Location(snapshot.version, "", [], 0) if snapshot else None
