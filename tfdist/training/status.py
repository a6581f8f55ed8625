"""Gathers a run's status for the progress display, status.json, `tfdist status` and Prometheus."""

import os
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.source import Source
from tfdist.config.values import split_address
from tfdist.core.threads import start_thread
from tfdist.reporting.log import RunLog
from tfdist.reporting.progress import AT_REST, Progress
from tfdist.reporting.statistics import RunStatistics
from tfdist.store.directory import RunDirectory

_REDRAW_SECONDS = 0.25
_WRITE_SECONDS = 1.0
_MOST_CPU_SHARE = 0.005  # so the status of a large cluster is read less often


@dataclass
class RunStatus:
    """Reads a run's status from its parts. Until `close`, a thread shows that status and writes it to status.json."""

    run_id: str
    address: str
    statistics: RunStatistics
    coordinator: Coordinator
    source: Source
    directory: RunDirectory | None
    log: RunLog
    state: str = "starting"

    def __post_init__(self) -> None:
        self._closing = threading.Event()
        self._thread = start_thread("status", self._show, self.coordinator.fail)

    def read(self) -> dict[str, Any]:
        statistics = self.statistics
        coordinator = self.coordinator
        config = coordinator.plan.config
        with coordinator.locked():
            tasks = self._tasks()
            waiting_for = coordinator.deadlines.waiting_for
            restarts = coordinator.membership.worker_restarts
            sampled_steps = coordinator.scheduler.sampled_steps
        bottleneck = statistics.bottleneck(overlapped=config.policy_lag > 0)
        if not waiting_for and statistics.stopwatch.activity == "evaluation":
            waiting_for = "the evaluations that are due"
        status = {
            "state": self.state,
            "run_id": self.run_id,
            "address": self.address,
            "time": time.time(),
            "source": config.source.name,
            **vars(statistics.counters),
            "worker_restarts": statistics.earlier_restarts + restarts,
            "total_steps": config.steps,
            "policy_version": statistics.policy_version,
            "steps_per_second": statistics.recent_rate,
            "mean_return": statistics.mean_return,
            "mean_reward": None,
            "evaluation_return": statistics.last_evaluation.get("mean_return"),
            "win_rate": statistics.last_evaluation.get("win_rate"),
            "rating": statistics.rating,
            "sampled_steps": sampled_steps,
            "bottleneck": config.source.bottleneck if bottleneck == "envs" else bottleneck,
            "network_share": statistics.network_share(),
            "waiting_for": waiting_for,
            "tasks": tasks,
        }
        return status | self.source.status(status)

    def _tasks(self) -> list[dict[str, Any]]:
        members = self.coordinator.members
        unreported = self.coordinator.scheduler.unreported_steps
        tasks = [_task("chief", 0, "chief", socket.gethostname(), os.getpid(), self.statistics.recent_rate)]
        if self.coordinator.plan.placement.is_in_process:
            return tasks
        for member in sorted(members.by_id.values(), key=lambda member: member.task.number):
            task = member.task
            rate = None if task.job == "ps" else member.steps_per_second(time.monotonic(), unreported(member))
            index = task.number if member.index < 0 else member.index
            tasks.append(_task(task.job, index, task.name, member.hostname, member.pid, rate))
        for server in self.coordinator.plan.placement.tasks("ps"):
            if server.address and server.name not in members.by_name:  # a stock server never joins
                tasks.append(_task("ps", server.index, server.name, split_address(server.address)[0], None, None))
        return tasks

    def _show(self) -> None:
        progress = Progress(self.log)
        written_at = cost = 0.0
        while not self._closing.wait(max(_REDRAW_SECONDS, min(cost / _MOST_CPU_SHARE, _WRITE_SECONDS))):
            started = time.thread_time()
            status = self.read()
            cost = time.thread_time() - started
            progress.show(status)
            if self.directory and time.monotonic() - written_at >= _WRITE_SECONDS:
                self.directory.write_status(status)
                written_at = time.monotonic()

    def close(self, state: str, reason: str) -> None:
        self.state = state
        self._closing.set()
        self._thread.join(5)
        self.log.terminal.stop_drawing()
        if self.directory:
            status = self.read()
            tasks = [{**task, "steps_per_second": None} for task in status["tasks"]]
            self.directory.write_status({**status, **AT_REST, "tasks": tasks, "reason": reason})


def _task(job: str, index: int, name: str, host: str, pid: int | None, rate: float | None) -> dict[str, Any]:
    return {"job": job, "index": index, "name": name, "host": host, "pid": pid, "steps_per_second": rate}
