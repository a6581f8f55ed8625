"""The rules of joining and leaving a run, and of when a lost task ends it. A plain state machine."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tfdist.cluster.exits import Exit, error_for
from tfdist.cluster.spec import Placement, evaluation_envs
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import CRASH_LOOP
from tfdist.errors import ClusterError, EnvError, TfdistError
from tfdist.run.console import Console
from tfdist.tasks.dispatch import Dispatch
from tfdist.tasks.roster import LOCAL, Lane, Member, Roster, Seat
from tfdist.version import __version__
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import MAX_LANES, Forgotten, Refused

_MOST_BARRED = 10_000
_MOST_WARNINGS = 64
_SPOKEN_RESTARTS = 10


@dataclass(frozen=True)
class Identity:
    run_id: str
    starts: int
    """How often the run has been started before."""
    session: str


class Membership:
    def __init__(self, config: Config, placement: Placement, identity: Identity, console: Console) -> None:
        self._config, self._placement, self._identity, self.console = config, placement, identity, console
        self.roster = Roster(placement.envs, config.timeouts.lease)
        self.dispatch = Dispatch(config, self.roster)
        self.local_secret = uuid.uuid4().hex
        """The host id by which the chief's own children make themselves known."""
        self.failure: TfdistError | None = None
        self.restarts, self.live = 0, config.env is None
        self.ending: Any = None
        """What heartbeats are told once the run is over."""
        self._told: set[str] = set()
        self._warned: set[str] = set()
        self._env_restarts = 0
        self._barred: dict[str, str] = {}  # hosts and members that may not come back, and why
        self._env_texts = {job: factory.to_text() for job, factory in EnvFactory.by_job(config).items()}
        self._total_envs = sum(placement.envs[task] for task in placement.tasks("worker"))

    def member(self, member_id: str) -> Member:
        if member_id not in self.roster.members:
            reason = self._barred.get(f"#{member_id}")
            raise Refused(reason) if reason else Forgotten("join again")
        return self.roster.members[member_id]

    def lane(self, request: Any) -> Lane:
        lanes = self.member(request.member).lanes
        if request.lane >= len(lanes):
            raise Refused(f"it has {len(lanes)} lanes, so none is number {request.lane}")
        return lanes[request.lane]

    def _host_key(self, host: Any, name: str, is_agent: bool = False) -> str:
        if host.id == self.local_secret:
            return LOCAL
        key, problem = f"@{host.id:.64}", None
        if host.tfdist_version != __version__ and not is_agent:  # a service is upgraded apart from its trainer
            problem = f"it runs tfdist {host.tfdist_version:.40}, but the chief runs {__version__}; install the same"
        elif host.run_id not in ("", self._identity.run_id):
            problem = f"it belongs to an earlier run ({host.run_id:.40}), not this one; start it again to join"
        if problem and key not in self._barred:
            self._bar(key, f"{name:.100} on {host.name:.100}: {problem}")
            self.console.warn(f"refused {self._barred[key]}.")
        if key in self._barred:
            raise Refused(self._barred[key])
        return key

    def _bar(self, key: str, reason: str) -> None:
        if len(self._barred) > _MOST_BARRED:
            del self._barred[next(iter(self._barred))]
        self._barred[key] = reason

    def refuse_report(self, member: Member, reason: str) -> None:
        """Its other lanes, and a retry, hear the same. Told to join again, it would send the like for ever."""
        self._bar(f"#{member.id}", reason)
        self.drop(member, f"sent a report that was refused ({reason})", warn=True)

    def join(self, request: Any) -> tuple[Member, Any]:
        host = self._host_key(request.host, request.name, request.job == "agent")
        seat = self._seat_for(request, host)
        if earlier := self.roster.holder(seat.name):
            if earlier.host != host:
                self._bar(earlier.host, f"another task, on {request.host.name:.100}, has joined as {seat.name}")
            self.drop(earlier, "was replaced")
        member = Member(
            seat, request.index, host, request.host.name[:100], request.pid, env_threads=self._config.env_threads
        )
        self.roster.admit(member)
        (self.console.record if host == LOCAL else self.console.note)(f"{member} joined, with pid {member.pid}.")
        return member, self._welcome(member)

    def _seat_for(self, request: Any, host: str) -> Seat:
        name, job = request.name, request.job
        known, problem = self.roster.seats.get(name), None
        lanes = self._placement.envs_per_worker if self._config.env_threads and job == "worker" else 1
        if job == ("worker" if self.live else "agent"):
            problem = "this run learns from live agents" if self.live else "this run has an env, so it takes no agents"
        elif (
            job not in ("worker", "evaluator", "ps", "agent")
            or not 0 < len(name) <= 200
            or (known and known.job != job)
        ):
            problem = f"its job, {job!r:.40}, or its name is not one that a task can have"
        elif host != LOCAL and any(task.name == name for task in self._placement.local):
            problem = f"the chief runs a task of that name itself; list this one in the chief's cluster.{job}"
        elif job == "ps" and not known:
            problem = "the chief's cluster does not list it; add it to cluster.ps"
        elif host != LOCAL and self._env_texts.get(job, "") is None:
            problem = "the env is a Python object, which other hosts cannot import; name it as module:callable"
        elif self.roster.lanes + lanes > MAX_LANES and not self.roster.holder(name):
            problem = f"the run has reached its limit of {MAX_LANES} tasks, counting each env thread as one"
        if problem:
            self.console.warn(f"refused {name:.200} on {request.host.name:.100}: {problem}.")
            raise Refused(f"{name:.200}: {problem}")
        envs = 0 if job == "agent" else self._placement.envs_per_worker
        if job == "evaluator":
            envs = evaluation_envs(self._config, envs) if self._config.evaluation else 0
        return self.roster.seat(name, job, envs)

    def _welcome(self, member: Member) -> Any:
        seat, total = member.seat, self._total_envs or 16
        return pb.Welcome(
            member=member.id,
            run_id=self._identity.run_id,
            session=self._identity.session,
            env=self._env_texts.get(seat.job),
            env_indices=seat.env_indices,
            env_ranks=[index % total / max(total - 1, 1) for index in seat.env_indices],
            seed=[self._config.seed, seat.number, self._identity.starts, seat.joins],
            env_timeout_seconds=self._config.timeouts.env,
            close_timeout_seconds=self._config.timeouts.close,
            scored=seat.job == "evaluator" or not self._config.evaluation,
            lease_seconds=self._config.timeouts.lease,
            env_threads=member.env_threads,
        )

    def warn_once(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning[:1000] not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(warning[:1000])
                self.console.warn(warning[:1000])

    def note_env_restarts(self, member: Member, causes: Sequence[str]) -> None:
        for cause in causes:
            self._env_restarts += 1
            text = f"{member}: {cause[:1000]}, so it was replaced (restart_on)."
            if self._env_restarts < _SPOKEN_RESTARTS:
                self.console.warn(text)
            elif self._env_restarts == _SPOKEN_RESTARTS:
                self.console.warn(f"{text} Later ones are only in the chief's log.")
            else:
                self.console.record(text)

    def heartbeat(self, request: Any) -> Any:
        names = list(request.members)
        host = self._host_key(request.host, names[0] if names else "a task")
        self.roster.renew(host)
        for notice in request.exits:
            if notice.name in names:
                self.ended(
                    Exit(notice.name, notice.pid, notice.kind, notice.reason), host, request.host.name[:100], names
                )
        self._expect_only(names)
        if self.ending:
            self._told.update(names)
        if request.leaving:
            self._bar(host, "this task has left the run")
        if request.leaving or self.ending:
            for member in self.roster.release(host):
                self.drop(member, "left")
        reply = pb.HeartbeatReply(run_id=self._identity.run_id, lease_seconds=self._config.timeouts.lease)
        reply.MergeFrom(self.ending or pb.HeartbeatReply())
        return reply

    def _expect_only(self, names: Sequence[str]) -> None:
        """A task may run fewer processes than the chief's config says."""
        for process in range(len(names), self._config.worker_processes) if names else ():
            if seat := self.roster.seats.get(f"{names[0]}.{process}"):
                seat.expected = False

    def drop(self, member: Member, why: str | None = None, warn: bool = False) -> int:
        """Moves a member's work to the others. Returns the most steps that are lost with it."""
        self.roster.remove(member)
        lost = self.dispatch.release(member)
        if why and not self.ending:
            (self.console.warn if warn else self.console.note)(f"{member} {why}; {_loss(lost)}")
        return lost

    def ended(self, exit: Exit, host: str = LOCAL, hostname: str = "", names: Sequence[str] = ()) -> None:
        """A supervisor says that one of its processes, which are `names`, has died."""
        seat, who = self.roster.seats.get(exit.name), exit.name if host == LOCAL else f"{exit.name} on {hostname}"
        if self.ending or (seat and (host, exit.pid) in seat.ended):
            return
        member = self.roster.holder(exit.name)
        lost = self.drop(member) if member and (member.host, member.pid) == (host, exit.pid) else 0
        if seat:  # or it died before it had joined this start of the chief
            seat.ended.append((host, exit.pid))
            seat.failures += 1
        if seat and exit.kind == "failed":
            self.fail(error_for(exit, who))
        elif exit.kind != "crashed":
            self._give_up(host, names, error_for(exit, who))
        elif seat and seat.failures >= CRASH_LOOP:
            problem = f"{who} died {CRASH_LOOP} times in a row with nothing delivered, so it is not started again. "
            kind = ClusterError if seat.job == "ps" else EnvError
            self._give_up(host, names, kind(f"{problem}The last time, it {exit.reason}"))
        else:
            self.restarts += bool(seat and seat.job == "worker")
            summary, _, stack = exit.reason.partition(":\n")
            self.console.warn(f"{who} {summary}. It is being replaced; {_loss(lost)}\n{stack}".rstrip())

    def _give_up(self, host: str, names: Sequence[str], error: TfdistError) -> None:
        """One bad machine does not end a run that has others."""
        if host == LOCAL:
            self.fail(error)
            return
        seats = [seat for name in names if (seat := self.roster.seats.get(name))]
        needed = {seat.job for seat in seats if seat.expected}
        for seat in seats:
            seat.expected, seat.failures = False, 0
        for member in self.roster.release(host):
            self.drop(member)
        if any(not (self.roster.present(job) or self.roster.awaited(job)) for job in needed):
            self.fail(error)
        else:
            self._bar(host, str(error))
            self.console.warn(str(error))

    def fail(self, error: TfdistError) -> None:
        self.failure = self.failure or error

    def pass_time(self, seconds: float) -> None:
        for host in self.roster.pass_time(seconds):
            for member in self.roster.release(host):
                self.restarts += member.seat.job == "worker"
                silence = f"has been silent for {self._config.timeouts.lease:g} s (timeouts.lease)"
                is_agent = member.seat.job == "agent"
                self.drop(member, silence if is_agent else f"{silence}, so its work moves to the others", not is_agent)

    def untold(self) -> list[str]:
        """The remote tasks that do not know yet that the run is over."""
        local = {task.name for task in self._placement.local}
        seats = [seat for seat in self.roster.seats.values() if seat.expected and seat.job != "ps"]
        agents = {member.host for member in self.roster.present("agent")}
        return [*self.roster.hosts - agents, *(seat.name for seat in seats if seat.name not in local | self._told)]


def _loss(steps: int) -> str:
    return f"at most {steps:,} steps were lost." if steps else "0 steps were lost."
