"""The rules by which tasks join and leave a run, and how long the chief waits for them. No thread runs here."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from tfdist.cluster.control.members import LOCAL, LaneRecord, Member, MemberTable, TaskRecord
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.control.scheduler import Scheduler
from tfdist.cluster.processes.child import Exit, error_for
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import MAX_LANES, Forgotten, NotReady, Refused
from tfdist.core.env_spaces import list_names
from tfdist.core.errors import ClusterError, EnvError, TfdistError
from tfdist.envs.pool import CRASH_LOOP
from tfdist.version import __version__

_MOST_BANS = 10_000
_REMINDER_SECONDS = 15.0
_LAST_WORKERS = "the last workers"  # the run can go on without these
_SETTLING_SECONDS = 1.0  # workers often come or go together, and each move makes their envs anew


@dataclass(frozen=True)
class ClusterIdentity:
    """The ids that tell one cluster from another. A cluster may serve several runs, as in a sweep."""

    id: str
    """The id of the cluster's first run. A host refuses to move to a chief that has another id."""
    local_secret: str
    """A secret host id that the chief's own child processes send, to prove that the chief started them."""
    is_for_many_runs: bool = False


@dataclass(eq=False)
class Membership:
    """Admits tasks to a run, drops those that leave or fall silent, and decides when a lost task ends the run."""

    plan: RunPlan
    cluster: ClusterIdentity
    members: MemberTable
    scheduler: Scheduler
    log: logging.Logger

    def __post_init__(self) -> None:
        self._slots = self.plan.slots_by_job()
        self._local_names = {task.name for task in self.plan.placement.local}
        self.failure: TfdistError | None = None
        self.worker_restarts = 0
        self._has_assembled = False
        self._seconds_since_join = 0.0
        self._ending: pb.HeartbeatReply | None = None
        self._told_of_ending: set[str] = set()
        self._bans: dict[str, str] = {}  # the hosts and members that may not come back, and why

    def replan(self, plan: RunPlan) -> None:
        """Expects the tasks of `plan`, in place of those of a provisional placement."""
        self.plan = plan
        self._slots = plan.slots_by_job()
        self._local_names = {task.name for task in plan.placement.local}
        self.members.expect(plan.placement.envs)

    def member(self, member_id: str) -> Member:
        if member_id not in self.members.by_id:
            raise self.why_unknown(member_id)
        return self.members.by_id[member_id]

    def why_unknown(self, member_id: str) -> Forgotten | Refused:
        """Returns the error for a process that is not in the run, which says whether it may join again."""
        reason = self._bans.get(f"#{member_id}")
        return Refused(reason) if reason else Forgotten("join again")

    def lane(self, member_id: str, number: int) -> LaneRecord:
        lanes = self.member(member_id).lanes
        if number >= len(lanes):
            raise Refused(f"it has {len(lanes)} lanes, so none is number {number}")
        return lanes[number]

    # Joining

    def join(self, request: pb.JoinRequest) -> pb.Welcome:
        name = request.name
        job = request.job
        hostname = request.host.name[:100]
        host = self._host_key(request.host, name, job == "agent")
        if problem := self._why_not(name, job, host):
            self.log.warning(f"refused {name:.200} on {hostname}: {problem}.")
            raise Refused(f"{name:.200}: {problem}")
        if job in self._slots and self.plan.placement.is_provisional:
            raise NotReady("the chief has not yet chosen how to spread the envs")
        task = self.members.task(name, job)
        if earlier := self.members.by_name.get(name):
            if earlier.host != host:
                self._ban(earlier.host, f"another task, on {hostname}, has joined as {name}")
            self._drop(earlier, "was replaced")
        slots = self._slots[job].claim(name) if job in self._slots else []
        member = Member(task, request.index, host, hostname, request.pid, slots, self.plan.config.env_threads)
        self.members.add(member)
        self._seconds_since_join = 0.0
        if job in ("ps", "learner"):
            task.crashes_in_a_row = 0
        elif job in self._slots and not slots:  # a member with no envs has nothing to prepare
            self.note_ready(member)
        self.log.log(logging.DEBUG if host == LOCAL else logging.INFO, f"{member} joined, with pid {member.pid}.")
        lease = self.plan.config.timeouts.lease
        welcome = pb.Welcome(member=member.id, run_id=self.cluster.id, session=self.plan.session, lease_seconds=lease)
        if job in self._slots:
            welcome.setup = self.plan.setup_for(member, self.scheduler.tried_env_state).model_dump_json()
        elif job == "learner":
            welcome.setup = json.dumps(self.plan.config.cluster.learner)
        return welcome

    def _host_key(self, host: pb.Host, name: str, is_agent: bool = False) -> str:
        if host.id == self.cluster.local_secret:
            return LOCAL
        key = f"@{host.id:.64}"
        problem = None
        if host.tfdist_version != __version__ and not is_agent:  # a service is upgraded apart from its trainer
            problem = f"it runs tfdist {host.tfdist_version:.40}, but the chief runs {__version__}; install the same"
        elif host.run_id not in ("", self.cluster.id):
            problem = f"it belongs to an earlier run ({host.run_id:.40}), not this one; start it again to join"
        if problem and key not in self._bans:
            self._ban(key, f"{name:.100} on {host.name:.100}: {problem}")
            self.log.warning(f"refused {self._bans[key]}.")
        if key in self._bans:
            raise Refused(self._bans[key])
        return key

    def _why_not(self, name: str, job: str, host: str) -> str | None:
        plan = self.plan
        known = self.members.tasks.get(name)
        if job in ("worker", "agent") and job != plan.config.source.job:
            return f"this run learns from {plan.config.source.description}, so it takes no {job}s"
        is_known_job = job in ("worker", "evaluator", "ps", "learner", "agent")
        if not is_known_job or not 0 < len(name) <= 200 or (known and known.job != job):
            return f"its job, {job!r:.40}, or its name is not one that a task can have"
        if host != LOCAL and name in self._local_names:
            return f"the chief runs a task of that name itself; list this one in the chief's cluster.{job}"
        if job in ("ps", "learner") and not known:
            return f"the chief's cluster does not list it; add it to cluster.{job}"
        if host != LOCAL and plan.env_texts.get(job, "") is None:
            return "the env is a Python object, which other hosts cannot import; name it as module:callable"
        adds_threads = plan.config.env_threads and job == "worker" and not plan.config.envs
        lanes = plan.placement.envs_per_worker if adds_threads else 1
        if self.members.lane_count + lanes > MAX_LANES and name not in self.members.by_name:
            return f"the run has reached its limit of {MAX_LANES} tasks, counting each env thread as one"
        return None

    def note_ready(self, member: Member) -> None:
        if member.id in self.members.by_id:
            member.ready = True
            if slots := self._slots.get(member.task.job):
                slots.note_ready(member.task.name)

    def renew_lease(self, member: Member) -> None:
        self.members.renew_lease(member.host)

    def note_progress(self, member: Member) -> None:
        """Resets a task's count of crashes in a row, because its process has delivered a result."""
        member.task.crashes_in_a_row = 0

    # Waiting for the workers

    def has_assembled(self) -> bool:
        """Returns True once all expected workers have been ready at the same time, or the wait for them has ended."""
        # Batches that are planned in advance wait for this, so that they are reproducible.
        self._has_assembled = self._has_assembled or (not self.awaited_workers() and self._slots["worker"].is_settled())
        return self._has_assembled

    def awaited_workers(self) -> list[str]:
        missing = self._slots["worker"].missing_workers()
        unnamed = [f"{missing} more worker{'s' * (missing > 1)}"] if missing else []
        return self.members.awaited("worker") + unnamed

    def stop_waiting(self) -> None:
        self._has_assembled = True
        for name in self.members.awaited("worker"):
            if name not in self.members.by_name:
                self._slots["worker"].leave(name)
        self._slots["worker"].stop_waiting()

    def pass_time(self, seconds: float) -> None:
        for host in self.members.pass_time(seconds):
            silence = f"has been silent for {self.plan.config.timeouts.lease:g} s (timeouts.lease)"
            for member in self._members_on(host):
                self.worker_restarts += member.task.job == "worker"
                if member.task.job == "agent":
                    self._drop(member, silence)
                else:
                    self._drop(member, f"{silence}, so its work moves to the others", logging.WARNING)
            self._release_host(host)
        self._seconds_since_join += seconds
        if self._seconds_since_join >= _SETTLING_SECONDS and not self._ending:
            self._move_slots()

    def _move_slots(self) -> None:
        for name in self._slots["worker"].outdated():
            if member := self.members.by_name.get(name):
                why = "joins again with other envs, because the workers have changed"
                self._drop(member, why, keeps_seeds=not self.scheduler.has_sampled)

    # Leaving

    def heartbeat(self, request: pb.HeartbeatRequest) -> pb.HeartbeatReply:
        names = list(request.members)
        host = self._host_key(request.host, names[0] if names else "a task")
        self.members.renew_lease(host)
        for notice in request.exits:
            if notice.name in names:
                exit = Exit(notice.name, notice.pid, notice.kind, notice.reason)  # type: ignore[arg-type]
                self.note_exit(exit, host, request.host.name[:100], names)
        if names:  # the task may run fewer processes than the chief's config says
            absent = [f"{names[0]}.{process}" for process in range(len(names), self.plan.config.worker_processes)]
            self._stop_expecting(absent)
        if self._ending:
            self._told_of_ending.update(names)
        if request.leaving:
            self._ban(host, "this task has left the run")
        if request.leaving or self._ending:
            self._release_host(host, "left")
        reply = pb.HeartbeatReply(run_id=self.cluster.id, lease_seconds=self.plan.config.timeouts.lease)
        reply.more_runs = self.cluster.is_for_many_runs
        reply.MergeFrom(self._ending or pb.HeartbeatReply())
        return reply

    def note_exit(self, exit: Exit, host: str = LOCAL, hostname: str = "", names: Sequence[str] = ()) -> None:
        """Drops a dead process, and decides if the run fails or goes on. `names` are all the tasks on its host."""
        task = self.members.tasks.get(exit.name)  # None if the process died before joining this start of the chief
        if self._ending or (task and (host, exit.pid) in task.ended):
            return
        who = exit.name if host == LOCAL else f"{exit.name} on {hostname}"
        lost = 0
        if (member := self.members.by_name.get(exit.name)) and (member.host, member.pid) == (host, exit.pid):
            lost = self._drop(member, has_crashed=True)
        if task:
            task.ended.append((host, exit.pid))
            task.crashes_in_a_row += 1
        if task and exit.kind == "failed":
            self.fail(error_for(exit, who))
        elif exit.kind != "crashed":
            self._give_up(host, names, error_for(exit, who))
        elif task and task.crashes_in_a_row >= CRASH_LOOP:
            problem = f"{who} died {CRASH_LOOP} times in a row with nothing delivered, so it is not started again. "
            kind = ClusterError if task.job in ("ps", "learner") else EnvError
            self._give_up(host, names, kind(f"{problem}The last time, it {exit.reason}"))
        else:
            self.worker_restarts += bool(task and task.job == "worker")
            summary, _, stack = exit.reason.partition(":\n")
            self.log.warning(f"{who} {summary}. It is being replaced; {_loss(lost)}\n{stack}".rstrip())

    def dismiss(self, members: Sequence[Member]) -> None:
        """Removes processes from the run, unless they have left. Their tasks may join again."""
        for member in members:
            if member.id in self.members.by_id:
                self._drop(member)

    def refuse_report(self, member: Member, reason: str) -> None:
        """Removes and bans a process that sent an invalid result, since it would send the same result again."""
        self._ban(f"#{member.id}", reason)
        self._drop(member, f"sent a report that was refused ({reason})", logging.WARNING)

    def _give_up(self, host: str, names: Sequence[str], error: TfdistError) -> None:
        """Bans a remote host whose tasks cannot work. Fails the run only if no other task can do their job."""
        if host == LOCAL:
            self.fail(error)
            return
        needed_jobs = {task.job for task in self._stop_expecting(names)}
        self._release_host(host)
        has_nobody = any(not (self.members.present(job) or self.members.awaited(job)) for job in needed_jobs)
        if has_nobody or "learner" in needed_jobs:
            self.fail(error)
        else:
            self._ban(host, str(error))
            self.log.warning(str(error))

    def _stop_expecting(self, names: Sequence[str]) -> list[TaskRecord]:
        """Stops waiting for the named tasks, and returns the records of those that were expected."""
        tasks = [task for name in names if (task := self.members.tasks.get(name))]
        expected = [task for task in tasks if task.expected]
        for task in tasks:
            task.expected = False
            task.crashes_in_a_row = 0
        for task in expected:
            if task.name not in self.members.by_name:
                self._slots["worker"].leave(task.name)
        return expected

    def _release_host(self, host: str, why: str | None = None) -> None:
        for member in self._members_on(host):
            self._drop(member, why)
        for task in self.members.end_lease(host):
            self._slots["worker"].leave(task.name)

    def _members_on(self, host: str) -> list[Member]:
        return [member for member in self.members.by_id.values() if member.host == host]

    def _drop(
        self,
        member: Member,
        why: str | None = None,
        level: int = logging.INFO,
        keeps_seeds: bool = False,
        has_crashed: bool = False,
    ) -> int:
        """Removes a process from the run, and frees its work for others. Returns how many env steps may be lost."""
        self.members.remove(member)
        if not keeps_seeds and (slots := self._slots.get(member.task.job)):
            slots.note_lost(member.task.name)
        lost = self.scheduler.release(member, has_crashed)
        if why and not self._ending:
            self.log.log(level, f"{member} {why}; {_loss(lost)}")
        return lost

    def _ban(self, key: str, reason: str) -> None:
        if len(self._bans) > _MOST_BANS:
            del self._bans[next(iter(self._bans))]
        self._bans[key] = reason

    # The end of the run

    def fail(self, error: TfdistError) -> None:
        self.failure = self.failure or error

    def end(self, ending: pb.HeartbeatReply) -> None:
        """Tells the hosts that the run is over, by answering each further heartbeat with `ending`."""
        self._ending = ending

    def has_told_everyone(self) -> bool:
        """Returns True if every remote task has been told that the run is over."""
        expected = {task.name for task in self.members.tasks.values() if task.expected and task.job != "ps"}
        agents = {member.host for member in self.members.present("agent")}
        return not (self.members.silences.keys() - agents or expected - self._local_names - self._told_of_ending)


def _loss(steps: int) -> str:
    return f"at most {steps:,} steps were lost." if steps else "0 steps were lost."


class Deadlines:
    """Tracks which tasks the chief is waiting for, and fails the run or goes on without them when time is up."""

    def __init__(self, membership: Membership) -> None:
        self.waiting_for = ""
        self.needs_learners = False
        self._membership = membership
        self._waited: dict[str, float] = {}

    def pass_time(self, seconds: float, needs_spaces: bool, has_programs: bool, lost_servers: Sequence[str]) -> None:
        """Adds `seconds` to each wait for absent tasks, and acts on any timeout.

        `lost_servers` names the parameter servers, if none of them can be reached.
        """
        membership = self._membership
        members = membership.members
        scheduler = membership.scheduler
        absent = {"ps": lost_servers, "learner": members.awaited("learner") if self.needs_learners else ()}
        if (needs_spaces or scheduler.needs_workers) and not members.present("worker"):
            absent["worker"] = members.awaited("worker") or ["a worker"]
        elif (scheduler.rounds or membership.plan.config.envs) and not membership.has_assembled():
            awaited = membership.awaited_workers()  # one that has joined cannot be ready before the policies are built
            absent[_LAST_WORKERS] = [name for name in awaited if has_programs or name not in members.by_name]
        if not scheduler.evaluations.is_empty and not members.present("evaluator"):
            absent["evaluator"] = members.awaited("evaluator") or ["an evaluator"]
        is_timing = membership.plan.placement.is_provisional  # then no task with envs has been started
        absent = {group: names for group, names in absent.items() if names and (group == "ps" or not is_timing)}
        self._waited = {group: self._waited.get(group, 0.0) + seconds for group in absent}
        for group, names in absent.items():
            self._enforce(group, list_names(names, 4), seconds)
        self.waiting_for = list_names([name for names in absent.values() for name in names], 4)
        if needs_spaces and not self.waiting_for and (making := members.awaited("worker")):
            self.waiting_for = "an env to be timed" if is_timing else f"the envs of {list_names(making, 4)}"

    def _enforce(self, group: str, names: str, seconds: float) -> None:
        membership = self._membership
        timeouts = membership.plan.config.timeouts
        waited = self._waited[group]
        # Only a first start can be reproduced, so only it is worth a long wait for the last worker.
        limit = timeouts.lease if group == _LAST_WORKERS and membership.plan.starts else timeouts.join
        if waited >= limit and group == _LAST_WORKERS:
            membership.log.warning(f"going on without {names}, which did not join within {limit:g} s.")
            membership.stop_waiting()
        elif waited >= limit:
            fix = "Check that each is running and that the hosts can reach each other, or raise timeouts.join."
            membership.fail(ClusterError(f"the chief waited {limit:g} s for {names}, and gives up. {fix}"))
        elif waited // _REMINDER_SECONDS > (waited - seconds) // _REMINDER_SECONDS:
            membership.log.info(f"Waiting for {names}, for up to {limit - waited:.0f} s more.")
