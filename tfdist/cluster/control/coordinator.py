"""One lock guards all of a run's shared state. The learner and the workers' calls wait on it for each other."""

from __future__ import annotations

import contextlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tfdist.cluster.control.deadlines import Deadlines
from tfdist.cluster.control.evaluation_queue import EvaluationQueue
from tfdist.cluster.control.members import Lane, MemberTable
from tfdist.cluster.control.membership import ClusterIdentity, Membership
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.scheduler import Job, Scheduler
from tfdist.cluster.ps.store import WeightStore
from tfdist.cluster.wire.calls import POLL_SECONDS
from tfdist.core.errors import TfdistError

T = TypeVar("T")

_WAIT_SECONDS = 0.1


class Coordinator:
    """Use its state machines only inside `locked` or `changing`."""

    def __init__(self, plan: RunPlan, cluster: ClusterIdentity, weights: WeightStore, log: logging.Logger) -> None:
        self.members = MemberTable(plan.placement.envs, plan.config.timeouts.lease)
        self.evaluations = EvaluationQueue()
        self.scheduler = Scheduler(self.members, weights, self.evaluations, plan.env_state)
        self.membership = Membership(plan, cluster, self.members, self.scheduler, log)
        self.deadlines = Deadlines(plan, self.members, self.membership, log)
        self._changed = threading.Condition()
        self._idle: dict[Lane, threading.Event] = {}
        self._closed = False

    def locked(self) -> contextlib.AbstractContextManager[bool]:
        return self._changed

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock, and afterwards wakes everyone to whom the change matters."""
        with self._changed:
            try:
                yield
            finally:
                self._hand_out_work()
                self._changed.notify_all()

    def wake_learner(self) -> None:
        """Call it with the lock held."""
        self._changed.notify_all()

    def wait_for(self, look: Callable[[], T | None], while_waiting: Callable[[], None]) -> T:
        """The learner's wait: the first thing that `look` finds. The deadlines fail the run if nothing can come.

        `look` is called with the lock held, and `while_waiting` without it, at least ten times a second.
        """
        while True:
            while_waiting()
            with self._changed:
                if self.membership.failure:
                    raise self.membership.failure
                found = look()
                self._hand_out_work()
                if found is not None:
                    return found
                self._changed.wait(_WAIT_SECONDS)

    def wait_for_job(self, lane: Lane) -> Job | None:
        """A lane's wait, for a few seconds at most."""
        has_job = threading.Event()
        with self._changed:
            self.membership.member(lane.member.id)
            if job := self.scheduler.offer(lane):
                return job
            self._idle[lane] = has_job
        has_job.wait(POLL_SECONDS)
        with self._changed:
            if self._idle.get(lane) is has_job:
                del self._idle[lane]
            self.membership.member(lane.member.id)
            return self.scheduler.job_of(lane)

    def _hand_out_work(self) -> None:
        if self.scheduler.has_unassigned_columns and self.membership.has_assembled():
            self.scheduler.assign_columns()
        for lane in list(self._idle):
            if not (self._closed or self.scheduler.has_work):
                break
            if self._closed or lane.member.id not in self.members.by_id or self.scheduler.offer(lane):
                self._idle.pop(lane).set()

    def pass_time(self, seconds: float, needs_spaces: bool, lost_servers: Sequence[str]) -> None:
        with self.changing():
            self.membership.pass_time(seconds)
            self.deadlines.pass_time(
                seconds,
                needs_spaces=needs_spaces,
                needs_workers=self.scheduler.needs_workers,
                has_rounds=self.scheduler.has_rounds,
                needs_evaluator=not self.evaluations.is_empty,
                lost_servers=lost_servers,
            )

    def fail(self, where: str, error: BaseException) -> None:
        """Ends the run for an error that nothing expected, which no retry would mend."""
        trace = "".join(traceback.format_exception(error)).rstrip()
        with self._changed:
            self.membership.fail(TfdistError(f"{where} failed, which is a fault in tfdist; please report it.\n{trace}"))
            self._changed.notify_all()

    def close(self) -> None:
        with self.changing():
            self._closed = True
