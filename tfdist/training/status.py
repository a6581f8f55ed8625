"""A run's status: for the progress display, status.json, `tfdist status` and Prometheus."""

from __future__ import annotations

import os
import socket
import threading
import time
from typing import Any

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.source import Source
from tfdist.config.values import split_address
from tfdist.core.threads import start_thread
from tfdist.reporting.log import RunLog
from tfdist.reporting.progress import Progress
from tfdist.reporting.statistics import RunStatistics
from tfdist.store.directory import RunDirectory

_REDRAW_SECONDS, _WRITE_SECONDS = 0.25, 1.0
_MOST_CPU_SHARE = 0.005  # so the status of a large cluster is read less often


class RunStatus:
    """It only reads the others' state. A thread of its own shows it, until `close`."""

    def __init__(
        self,
        about: dict[str, str],
        statistics: RunStatistics,
        coordinator: Coordinator,
        source: Source,
        directory: RunDirectory | None,
        log: RunLog,
    ) -> None:
        """`about` holds the run's id and the chief's address."""
        self._plan = coordinator.plan
        self._about = about
        self._statistics = statistics
        self._coordinator = coordinator
        self._source = source
        self._directory = directory
        self._log = log
        self._state = "starting"
        self._closing = threading.Event()
        self._thread = start_thread("status", self._show, coordinator.fail)

    def note_running(self) -> None:
        self._state = "running"

    def read(self) -> dict[str, Any]:
        statistics, config = self._statistics, self._plan.config
        with self._coordinator.locked():
            tasks, waiting_for = self._tasks(), self._coordinator.deadlines.waiting_for
            restarts = self._coordinator.membership.worker_restarts
            sampled_steps = self._coordinator.scheduler.sampled_steps
        bottleneck = statistics.stopwatch.bottleneck(overlapped=config.policy_lag > 0)
        if not waiting_for and statistics.stopwatch.activity == "evaluation":
            waiting_for = "the evaluations that are due"
        status = {
            "state": self._state,
            **self._about,
            "time": time.time(),
            "source": config.source.name,
            **vars(statistics.counters),
            "worker_restarts": statistics.earlier_restarts + restarts,
            "total_steps": config.steps,
            "policy_version": statistics.policy_version,
            "steps_per_second": statistics.recent_rate,
            "mean_return": statistics.mean_return,
            "mean_reward": None,
            "evaluation_return": statistics.evaluation_return,
            "win_rate": statistics.win_rate,
            "rating": statistics.rating,
            "sampled_steps": sampled_steps,
            "bottleneck": config.source.bottleneck if bottleneck == "envs" else bottleneck,
            "waiting_for": waiting_for,
            "tasks": tasks,
        }
        return status | self._source.status(status)

    def _tasks(self) -> list[dict[str, Any]]:
        now, members, scheduler = time.monotonic(), self._coordinator.members, self._coordinator.scheduler
        tasks = [_task("chief", 0, "chief", socket.gethostname(), os.getpid(), self._statistics.recent_rate)]
        for member in sorted(members.by_id.values(), key=lambda member: member.task.number):
            task = member.task
            rate = None if task.job == "ps" else member.steps_per_second(now, scheduler.unreported_steps(member))
            index = task.number if member.index < 0 else member.index
            tasks.append(_task(task.job, index, task.name, member.hostname, member.pid, rate))
        for server in self._plan.placement.tasks("ps"):
            if server.address and server.name not in members.by_name:  # a stock server never joins
                tasks.append(_task("ps", server.index, server.name, split_address(server.address)[0], None, None))
        return tasks

    def _show(self) -> None:
        progress, written_at, cost = Progress(self._log), 0.0, 0.0
        while not self._closing.wait(max(_REDRAW_SECONDS, min(cost / _MOST_CPU_SHARE, _WRITE_SECONDS))):
            started = time.thread_time()
            status = self.read()
            cost = time.thread_time() - started
            progress.show(status)
            if self._directory and time.monotonic() - written_at >= _WRITE_SECONDS:
                self._directory.write_status(status)
                written_at = time.monotonic()

    def close(self, state: str, reason: str) -> None:
        self._state = state
        self._closing.set()
        self._thread.join(5)
        self._log.terminal.stop_drawing()
        if self._directory:
            self._directory.write_status({**self.read(), "waiting_for": "", "reason": reason})


def _task(job: str, index: int, name: str, host: str, pid: int | None, rate: float | None) -> dict[str, Any]:
    return {"job": job, "index": index, "name": name, "host": host, "pid": pid, "steps_per_second": rate}
