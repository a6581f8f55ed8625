"""An agent's background thread, which does all of its networking: transitions out, and policies in."""

from __future__ import annotations

import json
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError, TfdistError
from tfdist.live.ledger import Entry, Ledger
from tfdist.live.packing import pack
from tfdist.live.serving import Serving
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run.checkpoints import Checkpoint, Damaged
from tfdist.run.console import printable
from tfdist.run.files import explaining
from tfdist.tasks.agents import TrainerFacts
from tfdist.tasks.link import host_message
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import POLL_SECONDS, Forgotten, Refused, Unreachable
from tfdist.wire.client import Client
from tfdist.wire.codec import encode_unrolls

log = logging.getLogger("tfdist")

_PERIOD_SECONDS = 0.05
_CALL_SECONDS = POLL_SECONDS + 28
_CACHE_SECONDS = 10.0
_FIRST_CONTACT_SECONDS = 60.0
_FLUSH_SECONDS, _CONNECT_SECONDS, _STOP_SECONDS = 10.0, 2.0, 2.0
_PACKET_STEPS, _PACKET_BYTES = 128, 2**24  # small, because packing competes with `act` for the GIL


class Courier:
    def __init__(
        self, client: Client, spaces: Spaces, ledger: Ledger, lock: Any, serving: Serving, cache: Path | None
    ) -> None:
        self._client, self._spaces, self._ledger, self._lock = client, spaces, ledger, lock
        self._serving, self._cache = serving, cache
        self._name = f"agent-{socket.gethostname()[:60]}-{uuid.uuid4().hex[:6]}"
        self._packet_steps = max(min(_PACKET_STEPS, _PACKET_BYTES // spaces.frame_bytes), 1)
        self.packet: list[Entry] = []
        self._sequence = 0
        self._cached: Snapshot | None = None
        self._cached_at = -_CACHE_SECONDS
        self.connected = self.pinned = False
        self.newest_version: int | None = None
        self.error: str | None = None
        self._trainer = TrainerFacts()
        self._warned_of_greedy = self._warned_of_streams = False
        self._stopping = threading.Event()
        self._read_cache()
        self._thread = threading.Thread(target=self._run, name="tfdist-agent", daemon=True)
        self._thread.start()

    def complain(self, problem: str) -> None:
        if problem != self.error:
            log.warning("tfdist: %s", printable(problem))
        self.error = problem

    def _run(self) -> None:
        pause, overdue_at = 0.0, time.monotonic() + _FIRST_CONTACT_SECONDS
        while not self._stopping.wait(pause):
            try:
                self._converse()
            except (Unreachable, Forgotten) as error:
                pause = 0.2
                if self.connected and isinstance(error, Unreachable) and not self._stopping.is_set():
                    self.complain(f"{error}; serving on, and keeping the experience until it is back")
                elif self.newest_version is None and not self.error and time.monotonic() > overdue_at:
                    self.complain(f"{error}; check its address, and that it runs. The agent serves on meanwhile.")
            except Exception as error:  # the service goes on whatever has happened here
                pause = 5.0
                if not self._stopping.is_set():
                    self.complain(str(error) if isinstance(error, TfdistError) else repr(error))
            self.connected = False
            self._expire()

    def _expire(self) -> None:
        with self._lock:
            self._ledger.expire(time.monotonic())
        if self._ledger.idle_streams and not self._warned_of_streams:
            self._warned_of_streams = True
            log.warning(
                "tfdist: a stream had no next decision within reward_timeout, so its episode was ended. Call "
                "end_episode, give no stream to a decision that stands alone, or raise reward_timeout for slow streams."
            )

    def _converse(self) -> None:
        request = pb.JoinRequest(
            host=host_message(self._name, ""), name=self._name, job="agent", index=-1, pid=os.getpid()
        )
        welcome = self._client.call("Join", request, _CALL_SECONDS)
        prepare = pb.PrepareRequest(member=welcome.member, spaces=json.dumps(self._spaces.to_json()))
        while not (files := self._client.call("Prepare", prepare, _CALL_SECONDS).files):
            if self._stopping.is_set():
                return
        program, held = Program.from_files(files), ""
        self._trainer = TrainerFacts.from_files(files)
        self.connected, self.error = True, None
        while not self._stopping.is_set():
            reply = self._feed(welcome, held)
            self.newest_version, self.pinned = reply.newest_version, reply.pinned
            if reply.snapshot:
                held = reply.served
                self._serve(program, Snapshot.unpack(reply.snapshot), welcome.session)
            self._write_cache(at_least=_CACHE_SECONDS)
            if len(self._ledger.ready) < self._packet_steps or not reply.accepted:
                self._stopping.wait(_PERIOD_SECONDS)

    def _feed(self, welcome: Any, held: str) -> Any:
        """A packet keeps its sequence number until the chief has taken it, so a retry counts once."""
        self._expire()
        with self._lock:
            if not self.packet:
                self.packet, self._sequence = self._ledger.take(self._packet_steps), self._sequence + 1
        if self._trainer.on_policy and not self._warned_of_greedy and any(entry.greedy for entry in self.packet):
            self._warned_of_greedy = True
            self.complain(
                "the trainer learns only from sampled actions, so it drops the decisions made with explore=False. "
                "Set explore=True, or train with dqn or sac."
            )
        request = pb.FeedRequest(member=welcome.member, sequence=self._sequence, served=held)
        if self.packet:
            encode_unrolls(pack(self.packet, welcome.session), request.transitions)
        try:
            reply = self._client.call("Feed", request, _CALL_SECONDS)
        except Refused:
            self._settle(sent=False)
            raise
        if reply.accepted:
            self._settle(sent=True)
        return reply

    def _settle(self, sent: bool) -> None:
        with self._lock:
            self._ledger.counts.sent += len(self.packet) * sent
            self._ledger.counts.dropped += len(self.packet) * (not sent)
            self.packet = []

    def _serve(self, program: Program, snapshot: Snapshot, session: str) -> None:
        try:
            self._serving.swap(program, snapshot, session)
        except TfdistError as error:
            self.complain(str(error))

    def _read_cache(self) -> None:
        if self._cache and self._cache.exists():
            try:
                checkpoint = Checkpoint.read(self._cache, policy_only=True)
            except Damaged as error:
                self.complain(f"cache: {error}, so it is neither served nor overwritten; delete it")
                self._cache = None
                return
            if not checkpoint.program.spaces.fits(self._spaces):
                raise ConfigError(
                    f"cache: {self._cache} holds a policy for {checkpoint.program.spaces}, not for {self._spaces}; "
                    "name another file, or for Agent.local another directory"
                )
            self._serve(checkpoint.program, checkpoint.snapshot, session="")
            self._cached = checkpoint.snapshot

    def _write_cache(self, at_least: float) -> None:
        served, now = self._serving.current, time.monotonic()
        if self._cache and served and served.snapshot is not self._cached:  # noqa: SIM102
            if now - self._cached_at >= at_least or self.pinned:
                self._cached, self._cached_at = served.snapshot, now
                try:
                    with explaining(self._cache):
                        self._cache.parent.mkdir(parents=True, exist_ok=True)
                    about = {"network_revision": self._trainer.network_revision}
                    Checkpoint(served.program, served.snapshot, about).write(self._cache)
                except TfdistError as error:
                    self.complain(str(error))

    def close(self) -> None:
        """Sends what it can before a deadline. The rest is counted as dropped."""
        self._flush()
        self._stopping.set()
        if self.connected:
            self._thread.join(_STOP_SECONDS)
        self._client.close()  # which ends a call that is under way
        self._thread.join(_STOP_SECONDS)
        unsent = self._backlog()
        self._settle(sent=False)
        with self._lock:
            self._ledger.drop_all()
        self._write_cache(at_least=0)
        self.connected = False
        if unsent:
            log.warning(
                "tfdist: closing the agent dropped %s rewarded decisions that the trainer had not taken. To keep them, "
                "wait until stats()['backlog'] is 0 before closing.",
                f"{unsent:,}",
            )

    def _flush(self) -> None:
        with self._lock:
            self._ledger.end_all_streams()
        began = time.monotonic()
        while self._backlog() and time.monotonic() - began < (_FLUSH_SECONDS if self.connected else _CONNECT_SECONDS):
            time.sleep(0.01)

    def _backlog(self) -> int:
        with self._lock:
            return len(self._ledger.ready) + len(self.packet)
