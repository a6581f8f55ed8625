"""Matches lanes with work: rounds and streams for workers, and due evaluations for an evaluator."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from tfdist.config.schema import Config
from tfdist.experience import Delivery
from tfdist.policy.program import Function
from tfdist.run.schedule import Due
from tfdist.tasks.quotas import Pass, Rotation, Round, Stream
from tfdist.tasks.roster import LOCAL, Lane, Member, Roster
from tfdist.wire import chief_pb2 as pb

_EVALUATION_SEEDS = 2**32  # apart from the seats' numbers, which seed the workers


@dataclass(frozen=True)
class Job:
    message: Any
    source: Round | Stream | Due
    work: Pass

    @property
    def function(self) -> Function | None:
        return None if isinstance(self.source, Due) else self.source.order.function


class Dispatch:
    """A plain state machine. Its owner holds the lock, and wakes the lanes that `offer` gives work."""

    def __init__(self, config: Config, roster: Roster) -> None:
        self._config, self._roster = config, roster
        self._ids = itertools.count(1)
        self._rotation = Rotation()
        self.round: Round | None = None
        self.stream: Stream | None = None
        self.assembled = False
        """Rounds are dealt only once the workers are all there, so that the same seed gives the same run."""
        self.version = self.snapshot_bytes = 0
        self.servers: list[Any] = []
        """The parameter servers that hold `version`."""
        self.relay = False
        """Whether other hosts must read snapshots through the chief."""
        self.evaluations: deque[Due] = deque()
        self.evaluated: list[tuple[Due, Delivery]] = []
        self._evaluating = False
        self._crashes = 0  # during the evaluation in hand
        self._played: list[Delivery] = []

    def deal(self) -> None:
        if self.round and self.round.loose:
            self.assembled = self.assembled or not self._roster.awaited("worker")
            if self.assembled:
                ready = (member.lanes for member in self._roster.present("worker") if member.ready)
                in_turns = filter(None, itertools.chain(*itertools.zip_longest(*ready)))  # spreads the tickets
                self.round.deal({lane: len(lane.env_indices) for lane in in_turns}, self._rotation)

    @property
    def has_work(self) -> bool:
        """Spares asking each of thousands of idle lanes, at every report."""
        source = self.round or self.stream
        return bool((source and self.servers and source.has_work) or (self.evaluations and not self._evaluating))

    def offer(self, lane: Lane) -> bool:
        """Gives an idle lane a job, if there is one for it."""
        member = lane.member
        if member.ready and lane.env_indices and not lane.job:
            lane.job = self._evaluation_for(member) if member.seat.job == "evaluator" else self._sampling_for(lane)
            lane.progress = 0
        return lane.job is not None

    def _sampling_for(self, lane: Lane) -> Job | None:
        source, envs, member = self.round or self.stream, len(lane.env_indices), lane.member
        if not source or not self.servers:
            return None
        if isinstance(source, Round):
            work = source.start(lane)
        elif work := source.start(envs, lane.next_env):
            lane.next_env = (lane.next_env + len(work.envs)) % envs
        if not work:
            return None
        first = member.seat.number % len(self.servers)  # spreads the readers
        message = pb.Assignment(
            id=next(self._ids),
            policy_version=self.version,
            parameter_servers=[]
            if self.relay and member.host != LOCAL
            else self.servers[first:] + self.servers[:first],
            snapshot_bytes=self.snapshot_bytes,
            envs=work.envs,
        )
        if source.order.unroll_steps:
            message.unroll_steps = source.order.unroll_steps
        elif isinstance(source, Round):
            message.episodes.reset_options.extend(source.reset_options[ticket] for ticket in work.tickets)
        if function := source.order.function:
            message.function.id = function.id
            message.function.arguments.extend(source.order.arguments())
        return Job(message, source, work)

    def _evaluation_for(self, member: Member) -> Job | None:
        """One at a time, so that results come in order. An evaluator task takes the work off the chief's own.

        After a crash it goes on episode by episode, with new seeds, so that a flaky simulator gets through it.
        """
        if self._evaluating or not self.evaluations:
            return None
        if member.host == LOCAL and any(m.host != LOCAL and m.ready for m in self._roster.present("evaluator")):
            return None
        self._evaluating, due, settings = True, self.evaluations[0], self._config.evaluation
        work = pb.EvaluationWork(
            snapshot=due.snapshot.data,
            episodes=1 if self._crashes else settings.episodes,
            seed=[self._config.seed, _EVALUATION_SEEDS, due.number, self._crashes, len(self._played)],
            max_steps=settings.max_episode_steps,
            deterministic=settings.deterministic,
            first_env=due.number * settings.episodes + len(self._played),
        )
        return Job(
            pb.Assignment(id=next(self._ids), policy_version=due.snapshot.version, evaluation=work), due, Pass(())
        )

    def complete(self, lane: Lane, delivery: Delivery) -> bool:
        """Returns whether the learner has something to take."""
        job, lane.job, lane.progress = lane.job, None, 0
        if isinstance(job.source, Due):
            return self._take_episodes(delivery)
        job.source.complete(job.work, delivery)
        return bool(job.source.has_batch)

    def _take_episodes(self, delivery: Delivery) -> bool:
        self._evaluating = False
        self._played.append(delivery)
        episodes = [episode for played in self._played for episode in played.episodes]
        if len(episodes) < self._config.evaluation.episodes:
            return False
        whole = replace(delivery, episodes=episodes, capped_episodes=sum(p.capped_episodes for p in self._played))
        self.evaluated.append((self.evaluations.popleft(), whole))
        self._crashes, self._played = 0, []
        return True

    def release(self, member: Member) -> int:
        """Takes back a lost member's work, and returns how many steps it may have sampled for it."""
        return sum(map(self._release, member.lanes))

    def _release(self, lane: Lane) -> int:
        job, lane.job = lane.job, None
        if job and isinstance(job.source, Due):
            self._evaluating, self._crashes = False, self._crashes + 1
        elif job:
            job.source.release(job.work)
        if self.round:
            self.round.take_back(lane)
        return max(len(job.work.envs) * job.message.unroll_steps, lane.progress) if job and job.work.envs else 0

    @property
    def needs_workers(self) -> bool:
        return bool(self.round or (self.stream and self.stream.starved))

    @property
    def sampled_steps(self) -> int:
        """Those that the learner has not taken yet."""
        source = self.round or self.stream
        return (source.sampled_steps if source else 0) + sum(m.progress for m in self._roster.present("worker"))
