"""Batches that are filled first come, first served, while the learner works on earlier ones."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from tfdist.cluster.control.work import Batch, BatchRequest, Work
from tfdist.core.experience import Report

MAX_QUEUED_BYTES = 2**30


class Stream:
    """A plain state machine. Workers run ahead by as much as can still be used."""

    def __init__(self, request: BatchRequest, lag: int, unroll_bytes: int = 1) -> None:
        self.request, self._lag, self._unroll_bytes = request, lag, unroll_bytes
        self._batch_size = 1 if request.each_report else request.size
        self._queue: deque[Report] = deque()
        self._dropped: list[Report] = []
        self._queued = self._in_flight = 0  # unrolls
        self.learner_is_waiting = True

    @property
    def has_work(self) -> bool:
        size, promised = self.request.size, self._queued + self._in_flight
        has_room = promised < size * self._lag and not (self.request.each_report and self._queued)  # or it goes stale
        # While the learner waits, work that a slow worker has in hand must not keep a quick one idle.
        is_wanted = has_room or (self.learner_is_waiting and not self.has_batch)
        return is_wanted and (promised - size) * self._unroll_bytes < MAX_QUEUED_BYTES

    @property
    def has_batch(self) -> bool:
        return self._queued >= self._batch_size

    @property
    def sampled_steps(self) -> int:
        return self._queued * (self.request.unroll_steps or 0)

    def start(self, envs: int, first: int) -> Work | None:
        """Work for a lane with this many envs, from env `first` on."""
        if not self.has_work:
            return None
        count = min(envs, self.request.size)
        self._in_flight += count
        return Work(sorted((first + env) % envs for env in range(count)))

    def complete(self, work: Work, report: Report) -> None:
        self._in_flight -= len(work.envs)
        self._queue.append(report)
        self._queued += report.columns

    def release(self, work: Work) -> None:
        self._in_flight -= len(work.envs)

    def take(self, version: int) -> Batch | None:
        """The next batch for a learner that is at `version`."""
        if self.request.drops_stale:
            self._drop_older_than(version - self._lag)
        self.learner_is_waiting = not self.has_batch
        if self.learner_is_waiting:
            return None
        reports, missing = [], self._batch_size
        while missing > 0:
            report = self._queue.popleft()
            if report.columns > missing and not self.request.function:  # a gradient cannot be split
                report, rest = report.split(missing)
                self._queue.appendleft(rest)
            reports.append(report)
            self._queued -= report.columns
            missing -= report.columns
        dropped, self._dropped = self._dropped, []
        return Batch(reports, dropped)

    def _drop_older_than(self, version: int) -> None:
        stale = [report for report in self._queue if report.version < version]
        if stale:
            self._queue = deque(report for report in self._queue if report.version >= version)
        for report in stale:
            self._queued -= report.columns
            self._dropped.append(replace(report, experience=(), outputs=(), tracks=(), dropped=True))
