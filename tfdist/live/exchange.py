"""An agent's background thread, which does all of its networking: transitions out, and policies in."""

from __future__ import annotations

import itertools
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from tfdist.envs.spaces import Spaces
from tfdist.errors import TfdistError
from tfdist.live.cache import Cache
from tfdist.live.deciders import DIRECT, Deciders
from tfdist.live.open_decisions import OpenDecision, OpenDecisions
from tfdist.live.packing import pack
from tfdist.live.record import Record
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot
from tfdist.reporting.log import package_log
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import POLL_SECONDS, Refused, Unreachable
from tfdist.wire.client import Client
from tfdist.wire.codec import encode_unrolls
from tfdist.wire.connection import Connection
from tfdist.wire.gate import decode_plan, encode_comparison
from tfdist.wire.trainer_facts import TrainerFacts

_PERIOD_SECONDS = 0.05
_CALL_SECONDS = POLL_SECONDS + 28
_MOST_COMPARISONS = 256
_AFTER_ERROR_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 60.0
_FLUSH_SECONDS, _CONNECT_SECONDS, _STOP_SECONDS = 10.0, 2.0, 2.0
_PACKET_STEPS, _PACKET_BYTES = 128, 2**24  # small, because packing competes with `act` for the GIL


class Exchange:
    def __init__(
        self,
        client: Client,
        spaces: Spaces,
        decisions: OpenDecisions,
        lock: threading.Lock,
        deciders: Deciders,
        cache: Path | None,
        record: Record | None,
        on_joined: Callable[[TrainerFacts], None],
    ) -> None:
        self._client, self._spaces, self._decisions, self._lock = client, spaces, decisions, lock
        self._deciders, self._record, self._on_joined = deciders, record, on_joined
        name = f"agent-{socket.gethostname()[:60]}-{uuid.uuid4().hex[:6]}"
        self._connection = Connection(
            client, name, name, "agent", timeout=_CALL_SECONDS, on_unreachable=self._trainer_is_away
        )
        self._first_contact_by = time.monotonic() + _FIRST_CONTACT_SECONDS
        self._packet_steps = max(min(_PACKET_STEPS, _PACKET_BYTES // spaces.frame_bytes), 1)
        self.packet: list[OpenDecision] = record.packet if record else []
        self._sender, self._calls = record.sender if record else name, itertools.count(1)
        self._sequence = self.packet[0].packet if self.packet else 0
        self.connected = self.pinned = False
        self.newest_version: int | None = None
        self.error: str | None = None
        self.trainer = TrainerFacts()
        self._warned_of_greedy = self._warned_of_streams = False
        self._stopping = threading.Event()
        self._cache = Cache(cache, deciders, self.complain)
        self._cache.serve(spaces)
        self._thread = threading.Thread(target=self._run, name="tfdist-agent", daemon=True)
        self._thread.start()

    def complain(self, problem: str) -> None:
        if problem != self.error:
            package_log.warning("tfdist: %s", problem)
        self.error = problem

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._connection.serve(self._exchange)
            except Exception as error:  # the service goes on whatever has happened here
                if not self._stopping.is_set():
                    self.complain(str(error) if isinstance(error, TfdistError) else repr(error))
                self._expire()
                self._stopping.wait(_AFTER_ERROR_SECONDS)

    def _trainer_is_away(self, error: Unreachable) -> None:
        if self.connected and not self._stopping.is_set():
            self.complain(f"{error}; serving on, and keeping the experience until it is back")
        elif self.newest_version is None and not self.error and time.monotonic() > self._first_contact_by:
            self.complain(f"{error}; check its address, and that it runs. The agent serves on meanwhile.")
        self._disconnect()
        self._expire()

    def _expire(self) -> None:
        with self._lock:
            self._decisions.expire(time.monotonic())
        if self._decisions.idle_streams and not self._warned_of_streams:
            self._warned_of_streams = True
            package_log.warning(
                "tfdist: a stream had no next decision within reward_timeout, so its episode was ended. Call "
                "end_episode, give no stream to a decision that stands alone, or raise reward_timeout for slow streams."
            )

    def _exchange(self, welcome: pb.Welcome) -> None:
        """Runs until the trainer has forgotten this agent, or the agent is closed."""
        files = self._connection.prepare(welcome, self._spaces)
        program, held = Program.from_files(files), ""
        self.trainer = TrainerFacts.from_files(files)
        self._on_joined(self.trainer)
        try:
            while not self._stopping.is_set():
                reply = self._feed(welcome, held)
                self._follow(program, reply)  # first, so that a gated trainer's learner never gets all the traffic
                if reply.snapshot:
                    held = reply.served
                    self._serve(program, Snapshot.unpack(reply.snapshot), welcome.session)
                self.newest_version, self.pinned = reply.newest_version, reply.pinned
                if not self.connected:
                    self.connected, self.error = True, None
                self._cache.update(self.trainer.network_revision, at_once=self.pinned)
                if len(self._decisions.ready) < self._packet_steps or not reply.accepted:
                    self._stopping.wait(_PERIOD_SECONDS)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        self.connected = False
        with self._lock:
            self._deciders.router.stop_trials()

    def _feed(self, welcome: pb.Welcome, held: str) -> pb.FeedReply:
        """A packet keeps its sequence number until the chief has taken it, so a retry counts once."""
        self._expire()
        with self._lock:
            comparisons, reported_until = self._deciders.router.take(time.time(), _MOST_COMPARISONS)
            if is_new := not self.packet:
                self.packet = self._decisions.take(self._packet_steps)
        if is_new and self.packet:
            self._sequence = max(self._sequence + 1, time.time_ns() // 1000)  # above an earlier process's too
            if self._record:
                self._record.note_packet(self.packet, self._sequence)
        if self.trainer.on_policy and not self._warned_of_greedy and any(entry.greedy for entry in self.packet):
            self._warned_of_greedy = True
            self.complain(
                "the trainer learns only from sampled actions, so it drops the decisions made with explore=False. "
                "Set explore=True, or train with dqn or sac."
            )
        request = pb.FeedRequest(
            member=welcome.member,
            sender=self._sender,
            sequence=self._sequence,
            served=held,
            held=self._deciders.frozen,
            comparisons=map(encode_comparison, comparisons),
            call=next(self._calls),
            reported_until=reported_until,
        )
        if self.packet:
            encode_unrolls(pack(self.packet, welcome.session), request.transitions)
        try:
            reply = self._connection.call("Feed", request)
        except Refused:
            self._settle(sent=False)
            raise
        if reply.accepted:
            self._settle(sent=True)
        return reply

    def _settle(self, sent: bool) -> None:
        with self._lock:
            self._decisions.settle(self.packet, sent)
            self.packet = []

    def _follow(self, program: Program, reply: pb.FeedReply) -> None:
        told = reply.deployment
        plan = decode_plan(told.plan) if reply.HasField("deployment") else DIRECT
        promoted = told.promoted_version if told.HasField("promoted_version") else None
        self._deciders.follow(plan, program, list(map(Snapshot.unpack, told.snapshots.values())), promoted)

    def _serve(self, program: Program, snapshot: Snapshot, session: str) -> None:
        try:
            self._deciders.learner.swap(program, snapshot, session)
        except TfdistError as error:
            self.complain(str(error))

    def close(self) -> None:
        """Sends what it can before a deadline. The rest stays in the record, or is counted as dropped."""
        self._flush()
        self._stopping.set()
        if self.connected:
            self._thread.join(_STOP_SECONDS)
        self._client.close()  # which ends a call that is under way
        self._thread.join(_STOP_SECONDS)
        self._cache.update(self.trainer.network_revision, at_once=True)
        self.connected = False
        if self._record:
            return
        unsent = self._backlog()
        self._settle(sent=False)
        with self._lock:
            self._decisions.drop_all()
        if unsent:
            package_log.warning(
                "tfdist: closing the agent dropped %s rewarded decisions that the trainer had not taken. To keep them, "
                "give the agent a record, or wait until stats()['backlog'] is 0 before closing.",
                f"{unsent:,}",
            )

    def _flush(self) -> None:
        with self._lock:
            self._decisions.end_all_streams()
        began = time.monotonic()
        while self._backlog() and time.monotonic() - began < (_FLUSH_SECONDS if self.connected else _CONNECT_SECONDS):
            time.sleep(0.01)

    def _backlog(self) -> int:
        with self._lock:
            return len(self._decisions.ready) + len(self.packet)
