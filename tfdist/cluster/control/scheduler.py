"""Gives work to idle groups of envs ("lanes"): sampling for workers, and evaluation episodes for an evaluator."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tfdist.cluster.control.members import LOCAL, LaneRecord, Member, MemberTable
from tfdist.cluster.control.queues import Conditions, EvaluationQueue, ReadyEnv, Round, Stream, Work, WorkQueue
from tfdist.cluster.ps.publisher import Location, WeightStore
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.reports import write_episode_request
from tfdist.core.chunk import Chunk
from tfdist.envs.pool import EnvState
from tfdist.policy.program import Function
from tfdist.sampling.batches import BatchRequest


@dataclass(eq=False)
class Job:
    """A piece of sampling or evaluation work that one group of a process's envs is doing, or will do next."""

    message: pb.Assignment
    queue: WorkQueue
    work: Work
    function: Function | None = None
    env_state: EnvState | None = None
    steps_so_far: int = 0
    sent_at: float = 0.0
    """The `time.monotonic()` at which the job was first sent to its host."""


@dataclass
class _LaneState:
    """The scheduler's record of what one lane (a group of a process's envs) has done and has been sent."""

    number: int
    has_reported: bool = False
    next_env: int = 0
    """The position of the env that samples first in this group's next job, so that the group's envs take turns."""
    env_state: EnvState | None = None
    """The env attributes that were last sent to this group of envs, so that they are sent again only if changed."""
    opponents: Sequence[int] = ()
    """The past policy versions whose weights this group of envs already holds, as opponents for self-play."""
    function_id: str = ""
    """Identifies the last TensorFlow graph, such as one for gradients, that was sent to this lane's worker."""


class Scheduler:
    """Gives each group of envs its jobs. Batches planned in advance go in order, before any other sampling.

    A group may hold a second job while it samples the first, so that it need not wait for the chief in between.
    """

    def __init__(self, members: MemberTable, weights: WeightStore, env_state: EnvState) -> None:
        self.evaluations = EvaluationQueue()
        self.stream: Stream | None = None
        self.env_state = env_state
        """The env attributes that the user has set with `set_env`, which apply to batches requested from now on."""
        self.tried_env_state = env_state
        """The env attributes of the last sampling that succeeded. A worker that joins makes its envs with these."""
        self.has_sampled = False
        """True once any training env has been given work."""
        self._members = members
        self._weights = weights
        self._ids = itertools.count(1)
        self._turn = 0
        self.rounds: list[Round] = []
        self._jobs: dict[LaneRecord, list[Job]] = {}
        self._released: list[Member] = []
        self._lanes: dict[LaneRecord, _LaneState] = {}

    # What the learner wants

    def open_round(self, request: BatchRequest, hold_version: bool) -> Round:
        """Starts collecting one batch. With `hold_version`, only the policy version that is newest now samples it."""
        version = self._weights.hold() if hold_version else None
        self.rounds.append(Round(request, self._conditions(request), version))
        return self.rounds[-1]

    def close_round(self, round: Round) -> None:
        """Stops giving out work for one batch. Its policy weights are kept until the jobs under way have reported."""
        if round in self.rounds:
            self.rounds.remove(round)
            self._release_version(round)

    def open_stream(self, request: BatchRequest, lag: int, column_bytes: int = 1) -> Stream:
        self.stream = Stream(request, partial(self._conditions, request), lag, column_bytes)
        return self.stream

    def stop_sampling(self) -> None:
        self.stream = None
        for round in list(self.rounds):
            self.close_round(round)

    def close(self) -> None:
        """Gives up all work, even jobs under way, so that the cluster's next run finds no version of this one held."""
        rounds = {*self.rounds, *(job.queue for job in self._all_jobs() if isinstance(job.queue, Round))}
        self.stream = None
        self.rounds.clear()
        self._jobs.clear()
        for round in rounds:
            self._release_version(round)

    def _conditions(self, request: BatchRequest) -> Conditions:
        return Conditions(self.env_state, request.arguments(), request.opponents())

    def _release_version(self, round: Round) -> None:
        if round.version is None or round in self.rounds:
            return
        if not any(job.queue is round for job in self._all_jobs()):
            self._weights.release(round.version)

    def assign_columns(self) -> None:
        lanes = [lane for member in self._members.present("worker") if member.ready for lane in member.lanes]
        turns = [(slot.turn, ReadyEnv(slot.index, lane, i)) for lane in lanes for i, slot in enumerate(lane.slots)]
        envs = [env for _, env in sorted(turns, key=lambda pair: (pair[0], pair[1].env_index))]
        for round in self.rounds:
            if envs and round.unassigned:
                self._turn = round.assign(envs, self._turn)

    # What the lanes do

    def has_work(self, ahead: bool) -> bool:
        """Returns False if no idle lane, or with `ahead`, no busy lane, could be given a job."""
        if self.evaluations.has_work and not ahead:
            return True
        if self.rounds:
            return any(round.has_work and self._weights.locate(round.version) for round in self.rounds)
        return self._stream_has_work(1, ahead) and bool(self._weights.locate(None))

    def _stream_has_work(self, envs: int, ahead: bool) -> bool:
        return self.stream is not None and (self.stream.has_work_ahead(envs) if ahead else self.stream.has_work)

    def jobs_of(self, lane: LaneRecord) -> Sequence[Job]:
        """Returns the jobs that a lane (a group of envs) has not handed in, in the order in which it does them."""
        return self._jobs.get(lane, ())

    def job_of(self, lane: LaneRecord) -> Job | None:
        """Returns the job that a lane must hand in next."""
        return next(iter(self.jobs_of(lane)), None)

    def _all_jobs(self) -> Iterator[Job]:
        return itertools.chain.from_iterable(self._jobs.values())

    def lanes_with_next_job(self) -> list[LaneRecord]:
        """Returns the groups of envs that hold a second job, which they have not started."""
        return [lane for lane, jobs in self._jobs.items() if len(jobs) > 1]

    def offer(self, lane: LaneRecord) -> Job | None:
        """Returns the current job of a lane (a group of envs), or else assigns it a new job. None means no work."""
        return self.job_of(lane) or self.add_job(lane)

    def add_job(self, lane: LaneRecord) -> Job | None:
        """Assigns a lane a job, which follows any that it has. Returns None if there is no work for that lane."""
        if not (lane.member.ready and lane.slots):
            return None
        if lane not in self._lanes:
            self._lanes[lane] = _LaneState(lane.member.lanes.index(lane))
        current = self.job_of(lane)
        if lane.member.task.job == "evaluator":
            is_first = lane is lane.member.lanes[0]  # which takes the work for all the evaluator's envs
            job = self._evaluation_for(lane.member) if is_first and not current else None
        else:
            job = self._sampling_for(lane, ahead=current is not None)
        if job:
            job.message.id = next(self._ids)
            job.message.member = lane.member.id
            job.message.lane = self._lanes[lane].number
            job.message.follows = current.message.id if current else 0
            self._jobs.setdefault(lane, []).append(job)
        return job

    def newest_weights(self, known_version: int) -> pb.Assignment | None:
        """Returns where to read the newest weights, if they are newer than `known_version` and any job may use them."""
        location = self.stream and self._weights.locate(None)
        return _where_to_read(location, 0) if location and location.version > known_version else None

    def _evaluation_for(self, member: Member) -> Job | None:
        if not self.evaluations.has_work:
            return None
        if member.host == LOCAL and any(m.host != LOCAL and m.ready for m in self._members.present("evaluator")):
            return None  # an evaluator task takes the work off the chief's machine
        if not (started := self.evaluations.start(member.index if member.host == LOCAL else None)):
            return None
        request, work = started
        return Job(write_episode_request(request), self.evaluations, work)

    def _sampling_for(self, lane: LaneRecord, ahead: bool) -> Job | None:
        if self.rounds:
            round = next((round for round in self.rounds if round.has_work_for(lane)), None)
            if round and (location := self._weights.locate(round.version)):
                return self._sampling_job(lane, round, round.start(lane), location)
        elif self.stream and self._stream_has_work(len(lane.slots), ahead) and (location := self._weights.locate(None)):
            state = self._lanes[lane]
            work = self.stream.start(len(lane.slots), state.next_env)
            state.next_env = (state.next_env + len(work.envs)) % len(lane.slots)
            return self._sampling_job(lane, self.stream, work, location)
        return None

    def _sampling_job(self, lane: LaneRecord, queue: Round | Stream, work: Work, location: Location) -> Job:
        self.has_sampled = True
        request = queue.request
        conditions = queue.conditions
        state = self._lanes[lane]
        message = _where_to_read(location, lane.member.task.number)
        message.exact_version = queue.version is not None
        message.envs.extend(work.envs)
        message.noise_correlation = request.options.noise_correlation
        message.hindsight_steps = request.options.hindsight_steps
        if request.unroll_steps:
            message.unroll_steps = request.unroll_steps
        else:
            message.episodes.reset_options.extend(request.reset_options[column] for column in work.columns)
        if request.function:
            message.function.id = request.function.id
            message.function.arguments.extend(conditions.arguments)
            if state.function_id != request.function.id:
                state.function_id = request.function.id
                message.function.graph.update(request.function.graph.to_files())
        if state.env_state is not conditions.env_state:
            state.env_state = conditions.env_state
            message.env_state.update(conditions.env_state)
        if conditions.opponents:
            new = {past.version: past.data for past in conditions.opponents if past.version not in state.opponents}
            state.opponents = [past.version for past in conditions.opponents]
            past = pb.PastOpponents(share=request.options.past_share, versions=state.opponents, snapshots=new)
            message.past_opponents.CopyFrom(past)
        return Job(message, queue, work, request.function, conditions.env_state)

    def complete(self, lane: LaneRecord, chunk: Chunk) -> bool:
        """Records the result of a job that a group of envs did. Returns True if a batch or evaluation is ready."""
        job = self._jobs[lane].pop(0)
        self._lanes[lane].has_reported = True
        if job.env_state is not None:
            self.tried_env_state = job.env_state
        job.queue.complete(job.work, chunk)
        if isinstance(job.queue, Round):
            if job.queue.is_ready and job.queue in self.rounds:
                self.rounds.remove(job.queue)
            self._release_version(job.queue)
        return job.queue.is_ready

    def is_delivering(self, member: Member) -> bool:
        """Returns True if each busy group of envs in a process has reported before, so that none hangs every time."""
        return all(not self.jobs_of(lane) or self._lanes[lane].has_reported for lane in member.lanes)

    def release(self, member: Member, has_crashed: bool = False) -> int:
        """Takes back the jobs of a process that has left the run, and returns how many env steps may be lost."""
        self._released.append(member)
        lost = 0
        for lane in member.lanes:
            self._lanes.pop(lane, None)
            for round in self.rounds:
                round.release_waiting(lane)
            while self.jobs_of(lane):
                job = self._jobs[lane].pop()
                job.queue.release(job.work, has_crashed)
                if job.work.envs:
                    lost += max(len(job.work.envs) * job.message.unroll_steps, job.steps_so_far)
                if isinstance(job.queue, Round):
                    self._release_version(job.queue)
            self._jobs.pop(lane, None)
        return lost

    def take_released(self) -> list[Member]:
        """Returns the processes that have left the run since the last call."""
        released = self._released
        self._released = []
        return released

    # What the status shows

    @property
    def needs_workers(self) -> bool:
        return bool(self.rounds or (self.stream and self.stream.learner_is_waiting))

    def unreported_steps(self, member: Member) -> int:
        return sum(job.steps_so_far for lane in member.lanes for job in self.jobs_of(lane))

    @property
    def sampled_steps(self) -> int:
        """The number of steps that workers have sampled, and that the learner has not taken yet."""
        in_hand = sum(job.steps_so_far for job in self._all_jobs() if job.work.envs)
        in_rounds = sum(round.sampled_steps for round in self.rounds)
        return in_hand + in_rounds + (self.stream.sampled_steps if self.stream else 0)


def _where_to_read(location: Location, reader: int) -> pb.Assignment:
    """Returns an assignment that says only where to read the weights. Each `reader` tries another server first."""
    first = reader % max(len(location.servers), 1)
    return pb.Assignment(
        policy_version=location.version,
        parameter_servers=location.servers[first:] + location.servers[:first],
        variable=location.variable,
        snapshot_bytes=location.snapshot_bytes,
    )
