"""The chief's running cluster: its service, its own children, the publisher, and the clock that they share."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.cluster.crew import Crew
from tfdist.cluster.exits import Exit
from tfdist.cluster.resources import allow_open_files
from tfdist.cluster.spec import Placement, is_loopback
from tfdist.config.addresses import split_address
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError
from tfdist.policy.snapshot import Snapshot
from tfdist.run.console import Console, printable
from tfdist.run.progress import Progress
from tfdist.run.record import Record
from tfdist.tasks.background import start_thread
from tfdist.tasks.host import OPEN_PS, SECURED_PS
from tfdist.tasks.link import Posting
from tfdist.tasks.membership import Identity, Membership
from tfdist.tasks.patience import Patience
from tfdist.tasks.publisher import Publisher
from tfdist.tasks.service import Service
from tfdist.tasks.sizes import refuse_too_many_processes
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import MAX_LANES, MAX_MESSAGE_BYTES
from tfdist.wire.credentials import Credentials
from tfdist.wire.server import Server

_TICK_SECONDS = 0.25
_FAREWELL_SECONDS = {"finished": 10.0, "failed": 3.0}


def pack_envs(config: Config, placement: Placement) -> dict[str, bytes]:
    """The env factories for the chief's own children. Raises now for what would fail in a task later."""
    refuse_too_many_processes(config, placement)
    packed = {}
    for job, factory in EnvFactory.by_job(config).items():
        if placement.is_local(job):
            packed[job] = factory.pickled()
        remote = set(placement.tasks(job)) - set(placement.local) or (job == "worker" and job not in packed)
        if remote and factory.to_text() is None:
            raise ConfigError(
                f"env: other hosts make the env by name, which {factory.name} or its env_kwargs do not allow. "
                "Name it as module:callable, with plain data for its arguments."
            )
    return packed


class Fleet:
    """Everything that it starts is closed by `stack`."""

    def __init__(
        self,
        config: Config,
        placement: Placement,
        envs: Mapping[str, bytes],
        identity: Identity,
        record: Record,
        console: Console,
        logs: Path | None,
        stack: contextlib.ExitStack,
    ) -> None:
        self._placement, self._identity, self._record, self._console = placement, identity, record, console
        self.state = "starting"
        self._membership = Membership(config, placement, identity, console)
        self._patience = Patience(self._membership, config.timeouts, identity.starts > 0, console)
        self._publisher = Publisher(
            placement.tasks("ps"), config.timeouts.lease, console, self._servers_changed, self._fail
        )
        stack.callback(self._publisher.close)
        self.coordinator = Service(self._membership, self.status, self._publisher.joined)
        if config.env is None:
            self.coordinator.spaces = Spaces.live(config)
        credentials = Credentials.of(config.security, chief=True)
        self._membership.dispatch.relay = credentials.secured
        if credentials.secured and any(task.address for task in placement.tasks("ps")):
            raise ConfigError(f"cluster.ps: {SECURED_PS}")

        host, port = split_address(placement.chief) if placement.chief else ("localhost", 0)
        host = "" if not placement.private else "127.0.0.1" if host.lower() == "localhost" else host
        self.address = placement.chief or ""
        allow_open_files(3 * MAX_LANES)
        server = Server(self.coordinator, host, port, credentials, self._fail)
        stack.callback(server.close)
        stack.callback(self.coordinator.close)
        self.address = self.address or server.own_address
        if config.metrics_port:
            from tfdist.run.prometheus import Exporter

            stack.callback(Exporter(self.status, host or "0.0.0.0", config.metrics_port).close)

        keeps_ps_to_itself = placement.private or credentials.secured or config.env is None  # agents read no ps
        postings = [
            Posting(
                task,
                server.own_address,
                self._membership.local_secret,
                Credentials(credentials.token),
                private=is_loopback(task.address) if task.address else keeps_ps_to_itself,
                env=envs.get(task.job),
            )
            for task in placement.local
        ]
        if any(posting.task.job == "ps" and not posting.private for posting in postings):
            console.warn(OPEN_PS)
        if postings:
            crew = Crew(
                [posting.child(config.timeouts) for posting in postings],
                self._child_ended,
                start_method=config.start_method,
                logs=logs,
                frozen_seconds=config.timeouts.lease,
                start_seconds=config.timeouts.join,
                on_warning=console.warn,
            )
            stack.callback(crew.close)
        stack.callback(self._publisher.close)  # first, while its servers still answer

        self._stopping = threading.Event()
        self._ticker = start_thread("clock", self._tick, self._fail)
        stack.callback(self._stop_ticking)

    def _fail(self, where: str, error: BaseException) -> None:
        self.coordinator.fail(where, error)

    def _child_ended(self, exit: Exit) -> None:
        try:
            with self.coordinator.changing():
                self._membership.ended(exit)
        except Exception as error:
            self._fail(f"noting the end of {exit.name}", error)

    def _servers_changed(self) -> None:
        with self.coordinator.changing() as dispatch:
            dispatch.servers = self._publisher.holders(self.coordinator.snapshot)

    def publish(self, snapshot: Snapshot) -> None:
        if len(snapshot.data) > MAX_MESSAGE_BYTES - 2**20:
            raise ConfigError(
                f"model: its variables take {len(snapshot.data) / 2**20:,.0f} MiB, but a snapshot must be under "
                f"{MAX_MESSAGE_BYTES // 2**20 - 1:,} MiB; use a smaller model"
            )
        with self.coordinator.changing() as dispatch:
            self.coordinator.snapshot = snapshot
            dispatch.version, dispatch.snapshot_bytes, dispatch.servers = (snapshot.version, len(snapshot.data), [])
        self._publisher.publish(snapshot)
        if self.coordinator.pins:
            self.coordinator.pins.published(snapshot)

    def count_restarts(self) -> None:
        with self.coordinator.looking():
            self._record.journal.counters.worker_restarts += self._membership.restarts
            self._membership.restarts = 0

    def _tick(self) -> None:
        progress, last, written = Progress(self._console), time.monotonic(), 0.0
        while not self._stopping.wait(_TICK_SECONDS):
            now = time.monotonic()
            seconds, last = min(now - last, 1.0), now  # a chief that was frozen must not blame the others
            with self.coordinator.changing():
                self._membership.pass_time(seconds)
                starting = self.coordinator.spaces is None and self.state == "starting"
                self._patience.pass_time(seconds, starting=starting, lost_servers=self._publisher.lost())
            status = self.status()
            progress.show(status)
            if self._record.store and now - written >= 1:
                self._record.store.write_status(status)
                written = now

    def _stop_ticking(self) -> None:
        self._stopping.set()
        self._ticker.join(5)
        self._console.stop_drawing()

    def status(self) -> dict[str, Any]:
        now, status = time.monotonic(), self._record.status()
        tasks = [_task("chief", 0, "chief", socket.gethostname(), os.getpid(), status["steps_per_second"])]
        with self.coordinator.looking() as dispatch:
            roster, sampled = self._membership.roster, dispatch.sampled_steps
            status["worker_restarts"] += self._membership.restarts
            for member in sorted(roster.members.values(), key=lambda member: member.seat.number):
                seat, rate = member.seat, member.rate(now) if member.seat.job != "ps" else None
                index = seat.number if member.index < 0 else member.index
                tasks.append(_task(seat.job, index, seat.name, member.hostname, member.pid, rate))
            stock = [task for task in self._placement.tasks("ps") if task.address and not roster.holder(task.name)]
        tasks += [
            _task("ps", task.index, task.name, split_address(task.address or "")[0], None, None) for task in stock
        ]
        waiting = self._patience.waiting_for
        if not waiting and self._record.journal.stopwatch.activity == "evaluation":
            waiting = "the evaluations that are due"
        if pins := self.coordinator.pins:
            status["pinned_version"], sampled = pins.pinned and pins.pinned.version, self.coordinator.inbox.rows
            status["dropped_steps"] += self.coordinator.inbox.dropped  # the counters learn of them with a batch
            if not waiting and not any(task["job"] == "agent" for task in tasks):
                waiting = "agents"
            elif self.coordinator.inbox.paused and self.coordinator.inbox.on_policy:
                waiting = "the pin to be released"
        about = {"state": self.state, "run_id": self._identity.run_id, "address": self.address, "time": time.time()}
        return {**about, **status, "sampled_steps": sampled, "waiting_for": waiting, "tasks": tasks}

    def end(self, state: str, reason: str = "") -> None:
        """Tells the other hosts, unless the run was only `stopped`: then they wait for its chief to come back."""
        self.state = state
        self._stop_ticking()
        if self._record.store:
            self._record.store.write_status({**self.status(), "waiting_for": "", "reason": reason})
        if state in _FAREWELL_SECONDS:
            self._publisher.close()  # before its servers hear, and go
            with self.coordinator.changing():
                self._membership.ending = pb.HeartbeatReply(state=state.upper(), reason=printable(reason[-4000:]))
            deadline = time.monotonic() + _FAREWELL_SECONDS[state]
            while time.monotonic() < deadline and self._anyone_untold():
                time.sleep(0.05)

    def _anyone_untold(self) -> bool:
        with self.coordinator.looking():
            return bool(self._membership.untold())


def _task(job: str, index: int, name: str, host: str, pid: int | None, rate: float | None) -> dict[str, Any]:
    return {"job": job, "index": index, "name": name, "host": host, "pid": pid, "steps_per_second": rate}
