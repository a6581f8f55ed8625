"""Connects a run's learner with its workers, evaluators and other tasks. One lock guards all their shared state."""

import contextlib
import dataclasses
import logging
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from tfdist.cluster.control.members import LOCAL, LaneRecord, Member, MemberTable
from tfdist.cluster.control.membership import ClusterIdentity, Deadlines, Membership
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.report_calls import ReportCall, ReportCalls
from tfdist.cluster.control.scheduler import Job, Scheduler
from tfdist.cluster.ps.publisher import WeightStore
from tfdist.cluster.spec import Placement
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import POLL_SECONDS, NotReady
from tfdist.config.limits import MAX_ENV_STATE_BYTES
from tfdist.core.chunk import Chunk
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.key_order import fits_in_any_order
from tfdist.core.spaces import Spaces
from tfdist.envs.attributes import no_such_attribute
from tfdist.envs.pool import EnvState
from tfdist.policy.mapping import require_evaluation_fit
from tfdist.policy.program import Programs
from tfdist.sampling.evaluation import Played
from tfdist.sampling.sampler import EpisodeRequest

T = TypeVar("T")

WhileWaiting = Callable[[], None]
"""A function that a waiting learner calls about ten times a second. It may end the wait by raising."""

WAIT_SECONDS = 0.1
_MOST_WARNINGS = 64
_SHOWN_ENV_RESTARTS = 10


class AgentCalls(Protocol):
    """The interface that answers calls from deployed agents, which send experience, and from their operators."""

    trainer: pb.Trainer

    def feed(self, request: pb.FeedRequest) -> pb.FeedReply: ...

    def pin(self, request: pb.PinRequest) -> pb.PinReply: ...


class Coordinator:
    """Connects a learner with its tasks. Use its members, scheduler and deadlines only in `locked` or `changing`."""

    def __init__(self, plan: RunPlan, cluster: ClusterIdentity, weights: WeightStore, log: logging.Logger) -> None:
        self.plan = plan
        self.weights = weights
        self.members = MemberTable(plan.placement.envs, plan.config.timeouts.lease)
        self.scheduler = Scheduler(self.members, weights, plan.env_state)
        self.membership = Membership(plan, cluster, self.members, self.scheduler, log)
        self.deadlines = Deadlines(self.membership)
        self.report_calls = ReportCalls(self.scheduler)
        self.programs: Programs | None = None
        self.opponent_files: Mapping[str, bytes] = {}
        self.agents: AgentCalls | None = None
        self._log = log
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._member_left = threading.Condition(self._lock)
        self._may_start = {job: threading.Event() for job in ("worker", "evaluator", "agent")}
        self._env_spaces: EnvSpaces | None = None
        self._env_attributes: Collection[str] = ()
        self._shown_warnings: set[str] = set()
        self._env_restarts = 0
        self._closed = False

    def locked(self) -> contextlib.AbstractContextManager[bool]:
        return self._lock

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the coordinator's lock for a `with` block, then hands out work and wakes the waiting threads."""
        with self._changed:
            try:
                yield
            finally:
                self.hand_out_work()
                self._changed.notify_all()

    # What the learner calls

    def wait_for(self, look: Callable[[], T | None], while_waiting: WhileWaiting) -> T:
        """Calls `look` until it returns a value other than None, and returns that. Raises if the run fails first.

        `look` is called with the lock held, and `while_waiting` without it.
        """
        while True:
            while_waiting()
            with self._changed:
                if (found := self._look(look)) is not None:
                    return found
                self._changed.wait(WAIT_SECONDS)

    def _look(self, look: Callable[[], T | None]) -> T | None:
        if self.membership.failure:
            raise self.membership.failure
        found = look()
        self.hand_out_work()
        return found

    def lay_out(self, placement: Placement) -> None:
        """Replaces a provisional placement with the chosen one, and lets its tasks join. The caller holds the lock."""
        is_other = placement.planned_workers != self.plan.placement.planned_workers
        placement = dataclasses.replace(placement, is_provisional=False)
        self.plan = dataclasses.replace(self.plan, placement=placement, is_chosen_by_timing=is_other)
        self.membership.replan(self.plan)
        self.scheduler.evaluations.spread_over(len(placement.tasks("evaluator")) or 1)

    def know_env(self, spaces: EnvSpaces, settable_attributes: Collection[str]) -> None:
        """Records the spaces and settable attributes of the env that the policies are built for, unless known."""
        with self.changing():
            if self._env_spaces is None:
                self._env_spaces = spaces
                self._env_attributes = settable_attributes

    def wait_for_env_spaces(self, while_waiting: WhileWaiting) -> EnvSpaces:
        """Returns the spaces of the first training env to be made, or in a run with none, of the evaluation env."""
        return self.wait_for(lambda: self._env_spaces, while_waiting)

    def wait_for_learners(self, while_waiting: WhileWaiting) -> list[Member]:
        """Returns the learner tasks' processes by rank, once all have started their servers."""

        def look() -> list[Member] | None:
            self.deadlines.needs_learners = bool(self.members.awaited("learner"))
            return None if self.deadlines.needs_learners else self.members.present("learner")

        return self.wait_for(look, while_waiting)

    def hand_out(self, programs: Programs, opponent_files: Mapping[str, bytes]) -> None:
        """Makes the policies' graphs and the opponents' files available, so that workers and evaluators can start."""
        self.programs = programs
        self.opponent_files = opponent_files
        self._may_start["worker"].set()
        self._may_start["evaluator"].set()

    def serve_agents(self, agents: AgentCalls) -> None:
        self.agents = agents
        self._may_start["agent"].set()

    def env_state_with(self, attributes: EnvState) -> EnvState:
        """Returns the training envs' state with `attributes` added. Raises `ConfigError` if they cannot take those."""
        source = self.plan.config.source
        if not source.has_envs:
            raise ConfigError(f"set_env: this run learns from {source.description}, so it has no training env")
        for name in attributes:
            if self._env_attributes and name not in self._env_attributes:
                raise no_such_attribute(name, set(self._env_attributes))
        state = {**self.scheduler.env_state, **attributes}
        if (size := sum(map(len, state.values()))) > MAX_ENV_STATE_BYTES:
            raise ConfigError(
                f"set_env: the values take {size / 2**20:,.1f} MiB as text, over the limit of "
                f"{MAX_ENV_STATE_BYTES // 2**20} MiB; keep data in a file, and set its path"
            )
        return state

    def set_env_state(self, state: EnvState) -> None:
        if state != self.scheduler.env_state:
            with self._changed:
                self.scheduler.env_state = state

    def request_episodes(self, request: EpisodeRequest) -> None:
        with self.changing():
            self.scheduler.evaluations.add(request)

    def take_episodes(self) -> Played | None:
        """Removes and returns the episodes of the requested evaluation, or None until all have been played."""
        with self._changed:
            return self.scheduler.evaluations.take()

    def stop_sampling(self) -> None:
        with self.changing():
            self.scheduler.stop_sampling()

    # What the tasks call

    def note_spaces(self, member: Member, spaces: EnvSpaces, settable_attributes: Collection[str]) -> None:
        """Records the first reported spaces and settable attributes of the env that the policies are built for."""
        if member.task.job == (self.plan.config.source.job or "evaluator"):
            self.know_env(spaces, settable_attributes)

    def admit(self, member: Member, spaces: EnvSpaces, seconds: float) -> bool:
        """Marks a joined process as ready for work. Returns False if the policies are not built within `seconds`.

        Raises `ConfigError` if the policies cannot act in that process's envs.
        """
        may_start = self._may_start.get(member.task.job)
        if not (may_start and may_start.wait(seconds) and self.programs):
            return False
        if member.task.job == "evaluator":
            require_evaluation_fit(self.plan.config, self.programs.mapping, spaces, "its evaluation env")
        else:  # a live agent converts between the orders of a Dict's keys itself
            fits = fits_in_any_order if member.task.job == "agent" else Spaces.fits
            self.programs.mapping.require_fit(spaces, "its env", trains=True, fits=fits)
        with self.changing():
            self.membership.note_ready(member)
            member.count_steps(time.monotonic(), 0)
        return True

    def idle(self, member_id: str) -> None:
        """Waits for a few seconds, but raises as soon as the process with this id is not in the run."""
        with self._lock:
            member = self.membership.member(member_id)
            if member.task.job == "learner" and not member.ready:  # it calls only once its server has started
                self.membership.note_ready(member)
                self.wake_learner()
            self._member_left.wait(POLL_SECONDS)
            self.membership.member(member_id)

    def open_report_call(self) -> ReportCall:
        """Registers a host's new Report call, which `close` ends if it is still open then."""
        with self._lock:
            if self._closed:
                raise NotReady("the run has ended")
            call = ReportCall(self._lock)
            self.report_calls.open.add(call)
            return call

    def accept(self, lane: LaneRecord, job: Job, chunk: Chunk) -> None:
        """Passes a finished job's result to the scheduler, unless the job is done already or has been taken back."""
        member = lane.member
        with self._changed:
            if self.scheduler.job_of(lane) is not job:
                return
            self._log_env_restarts(member, chunk.env_restarts)
            now = time.monotonic()
            member.count_steps(now, chunk.steps)
            if member.host != LOCAL:  # of the time for which the lane was idle, this part was not the learner's doing
                in_transit = max(now - job.sent_at - chunk.sums.total("seconds/busy"), 0.0)
                chunk.sums.add("seconds/network", min(chunk.sums.total("seconds/idle"), in_transit))
            if self.scheduler.complete(lane, chunk):
                self.wake_learner()
            self.report_calls.note_jobs(lane)
            if self.scheduler.is_delivering(member):
                self.membership.note_progress(member)

    def wake_learner(self) -> None:
        """Ends the learner's current wait early. The caller must hold the lock."""
        self._changed.notify_all()

    def warn_once(self, warning: str) -> None:
        """Shows a task's warning, unless some task has given the same one before."""
        with self._changed:
            if warning[:1000] not in self._shown_warnings and len(self._shown_warnings) < _MOST_WARNINGS:
                self._shown_warnings.add(warning[:1000])
                self._log.warning(warning[:1000])

    def _log_env_restarts(self, member: Member, causes: Sequence[str]) -> None:
        for cause in causes:
            self._env_restarts += 1
            text = f"{member}: {cause[:1000]}, so it was replaced (restart_on)."
            if self._env_restarts == _SHOWN_ENV_RESTARTS:
                text += " Later ones are only in the chief's log."
            self._log.log(logging.WARNING if self._env_restarts <= _SHOWN_ENV_RESTARTS else logging.DEBUG, text)

    def hand_out_work(self) -> None:
        """Gives waiting work to the lanes that can take it. The caller must hold the lock."""
        for member in self.scheduler.take_released():
            self.report_calls.dismiss(member, self.membership.why_unknown(member.id))
            self._member_left.notify_all()
        if any(round.unassigned for round in self.scheduler.rounds) and self.membership.has_assembled():
            self.scheduler.assign_columns()
        self.report_calls.hand_out()

    # What the cluster calls

    def pass_time(self, seconds: float, lost_servers: Sequence[str]) -> None:
        with self.changing():
            self.membership.pass_time(seconds)
            needs_spaces = self.plan.config.source.has_envs and not (self._env_spaces or self.programs)
            self.deadlines.pass_time(seconds, needs_spaces, self.programs is not None, lost_servers)

    def fail(self, where: str, error: BaseException) -> None:
        """Ends the run because of an unexpected error in one of the chief's threads."""
        trace = "".join(traceback.format_exception(error)).rstrip()
        with self._changed:
            self.membership.fail(TfdistError(f"{where} failed, which is a fault in tfdist; please report it.\n{trace}"))
            self._changed.notify_all()

    def close(self) -> None:
        with self.changing():
            self._closed = True
            self.scheduler.close()
            self._member_left.notify_all()
            for call in self.report_calls.open:
                call.close()
