"""Matches idle lanes with work: rounds and a stream for workers, and evaluations for an evaluator."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tfdist.cluster.control.evaluation_queue import EvaluationQueue
from tfdist.cluster.control.members import LOCAL, Lane, Member, MemberTable
from tfdist.cluster.control.rounds import ReadyEnv, Round
from tfdist.cluster.control.stream import Stream
from tfdist.cluster.control.work import BatchRequest, Work
from tfdist.cluster.ps.store import Location, WeightStore
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.experience import Report
from tfdist.core.snapshot import Snapshot
from tfdist.envs.pool import EnvState
from tfdist.policy.program import Function


@dataclass(eq=False)
class Job:
    """An assignment that a lane has in hand."""

    message: pb.Assignment
    source: Round | Stream | EvaluationQueue
    work: Work
    function: Function | None = None
    steps_so_far: int = 0


class Scheduler:
    """A plain state machine. Open rounds go before the stream, and each env does its rounds in order."""

    def __init__(
        self, members: MemberTable, weights: WeightStore, evaluations: EvaluationQueue, env_state: EnvState
    ) -> None:
        self._members = members
        self._weights = weights
        self._evaluations = evaluations
        self._ids, self._turn = itertools.count(1), 0
        self._rounds: list[Round] = []
        self._stream: Stream | None = None
        self._jobs: dict[Lane, Job] = {}
        self._next_envs: dict[Lane, int] = {}  # where each lane's next work from the stream starts
        self._have_reported: set[Lane] = set()
        self.env_state = env_state
        """For the work that is asked for from now on."""
        self.tried_env_state = env_state
        """That of the last sampling that succeeded. A worker that joins makes its envs with it."""
        self._sent_env_states: dict[Lane, EnvState] = {}
        self._sent_opponents: dict[Lane, list[int]] = {}
        self.has_sampled = False
        """Whether any training env has been given work."""

    # What the learner wants

    def open_round(self, request: BatchRequest, hold_version: bool) -> Round:
        """With `hold_version`, the version that is newest now samples it, whatever is published meanwhile."""
        version = self._weights.hold() if hold_version else None
        self._rounds.append(Round(request, version, self.env_state))
        return self._rounds[-1]

    def close_round(self, round: Round) -> None:
        """Its version stays readable until the lanes that are at work on it have reported."""
        if round in self._rounds:
            self._rounds.remove(round)
            self._release_version(round)

    def _release_version(self, round: Round) -> None:
        is_needed = round in self._rounds or any(job.source is round for job in self._jobs.values())
        if round.version is not None and not is_needed:
            self._weights.release(round.version)

    def set_env_state(self, state: EnvState) -> None:
        self.env_state = state

    def set_stream(self, stream: Stream | None) -> None:
        self._stream = stream

    @property
    def has_unassigned_columns(self) -> bool:
        return any(round.unassigned for round in self._rounds)

    def assign_columns(self) -> None:
        lanes = [lane for member in self._members.present("worker") if member.ready for lane in member.lanes]
        turns = [(slot.turn, ReadyEnv(slot.index, lane, i)) for lane in lanes for i, slot in enumerate(lane.slots)]
        envs = [env for _, env in sorted(turns, key=lambda pair: (pair[0], pair[1].env_index))]
        for round in self._rounds:
            if envs and round.unassigned:
                self._turn = round.assign(envs, self._turn)

    # What the lanes do

    @property
    def has_work(self) -> bool:
        """Spares asking each of thousands of idle lanes, at every report."""
        if self._evaluations.has_work:
            return True
        if self._rounds:
            return any(round.has_work and self._weights.locate(round.version) for round in self._rounds)
        return bool(self._stream and self._stream.has_work and self._weights.locate(None))

    def job_of(self, lane: Lane) -> Job | None:
        return self._jobs.get(lane)

    def offer(self, lane: Lane) -> Job | None:
        """The job that the lane has in hand, or else a new one, if there is one for it."""
        if lane not in self._jobs and lane.member.ready and lane.slots:
            job = self._evaluation_for(lane.member) if lane.member.task.job == "evaluator" else self._sampling_for(lane)
            if job:
                job.message.id, self._jobs[lane] = next(self._ids), job
        return self._jobs.get(lane)

    def _evaluation_for(self, member: Member) -> Job | None:
        """An evaluator task takes the work off the chief's own."""
        if not self._evaluations.has_work:
            return None
        if member.host == LOCAL and any(m.host != LOCAL and m.ready for m in self._members.present("evaluator")):
            return None
        return Job(self._evaluations.start(), self._evaluations, Work(()))

    def _sampling_for(self, lane: Lane) -> Job | None:
        if self._rounds:
            round = next((round for round in self._rounds if round.has_work_for(lane)), None)
            if round is None or (location := self._weights.locate(round.version)) is None:
                return None
            job = self._sampling_job(lane, round, round.start(lane), location, round.arguments)
            job.message.exact_version = round.version is not None
            return job
        stream, first = self._stream, self._next_envs.get(lane, 0)
        if stream and (location := self._weights.locate(None)) and (work := stream.start(len(lane.slots), first)):
            self._next_envs[lane] = (first + len(work.envs)) % len(lane.slots)
            return self._sampling_job(lane, stream, work, location, stream.request.arguments())
        return None

    def _sampling_job(
        self, lane: Lane, source: Round | Stream, work: Work, location: Location, arguments: Sequence[float]
    ) -> Job:
        self.has_sampled, request = True, source.request
        message = pb.Assignment(
            policy_version=location.version,
            variable=location.variable,
            snapshot_bytes=location.snapshot_bytes,
            envs=work.envs,
            noise_correlation=request.options.noise_correlation,
            hindsight_steps=request.options.hindsight_steps,
        )
        first = lane.member.task.number % len(location.servers)  # spreads the readers
        message.parameter_servers.extend(location.servers[first:] + location.servers[:first])
        if request.unroll_steps:
            message.unroll_steps = request.unroll_steps
        else:
            message.episodes.reset_options.extend(request.reset_options[column] for column in work.columns)
        if request.function:
            message.function.id = request.function.id
            message.function.arguments.extend(arguments)
        env_state = source.env_state if isinstance(source, Round) else self.env_state
        if self._sent_env_states.get(lane) is not env_state:
            self._sent_env_states[lane] = env_state
            message.env_state.update(env_state)
        if opponents := source.opponents if isinstance(source, Round) else request.opponents():
            self._add_opponents(lane, message.past_opponents, opponents, request.past_share)
        return Job(message, source, work, request.function)

    def _add_opponents(
        self, lane: Lane, message: pb.PastOpponents, opponents: Sequence[Snapshot], share: float
    ) -> None:
        held = self._sent_opponents.get(lane, ())
        self._sent_opponents[lane] = versions = [snapshot.version for snapshot in opponents]
        message.share = share
        message.versions.extend(versions)
        message.snapshots.update({past.version: past.data for past in opponents if past.version not in held})

    def note_progress(self, lane: Lane, steps: int) -> None:
        if job := self._jobs.get(lane):
            job.steps_so_far = steps

    def complete(self, lane: Lane, report: Report) -> bool:
        """Returns whether the learner now has something to take."""
        job = self._jobs.pop(lane)
        self._have_reported.add(lane)
        if isinstance(job.source, EvaluationQueue):
            job.source.complete(report)
            return job.source.has_result
        job.source.complete(job.work, report)
        self.tried_env_state = self._sent_env_states[lane]
        if isinstance(job.source, Stream):
            return job.source.has_batch
        if job.source.is_complete and job.source in self._rounds:
            self._rounds.remove(job.source)
        self._release_version(job.source)
        return job.source.is_complete

    def is_delivering(self, member: Member) -> bool:
        """Whether each of its busy lanes has reported at least once. One that has not may hang each time."""
        return all(lane in self._have_reported or lane not in self._jobs for lane in member.lanes)

    def release(self, member: Member, has_crashed: bool = False) -> int:
        """Takes back a lost member's work, and returns how many steps it may have sampled for it."""
        lost = 0
        for lane in member.lanes:
            self._have_reported.discard(lane)
            self._next_envs.pop(lane, None)
            self._sent_env_states.pop(lane, None)
            self._sent_opponents.pop(lane, None)
            for round in self._rounds:
                round.release_waiting(lane)
            if (job := self._jobs.pop(lane, None)) is None:
                continue
            if isinstance(job.source, EvaluationQueue):
                job.source.release(has_crashed)
                continue
            job.source.release(job.work)
            lost += max(len(job.work.envs) * job.message.unroll_steps, job.steps_so_far)
            if isinstance(job.source, Round):
                self._release_version(job.source)
        return lost

    # What the status shows

    @property
    def has_rounds(self) -> bool:
        return bool(self._rounds)

    @property
    def needs_workers(self) -> bool:
        return bool(self._rounds or (self._stream and self._stream.learner_is_waiting))

    def unreported_steps(self, member: Member) -> int:
        return sum(job.steps_so_far for lane in member.lanes if (job := self._jobs.get(lane)))

    @property
    def sampled_steps(self) -> int:
        """Those that the learner has not taken yet."""
        sources: list[Round | Stream] = [*self._rounds, *([self._stream] if self._stream else [])]
        in_hand = sum(job.steps_so_far for job in self._jobs.values() if job.work.envs)
        return in_hand + sum(source.sampled_steps for source in sources)
