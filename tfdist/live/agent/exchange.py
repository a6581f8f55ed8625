"""An agent's background thread, which sends its transitions to the trainer and downloads new policies."""

import itertools
import math
import socket
import threading
import time
import uuid
from dataclasses import dataclass

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import Unreachable
from tfdist.cluster.wire.connection import Connection
from tfdist.cluster.wire.transfer import Assembler, PieceSize, next_piece
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.key_order import Reordering
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.live.agent.deciders import Deciders, PolicyCache
from tfdist.live.agent.forks import ForkSafeClient
from tfdist.live.agent.forwarder import Forwarder
from tfdist.live.agent.open_decisions import OpenDecisions
from tfdist.live.agent.outbox import Outbox, Packet, encode_packet, reorder_packet
from tfdist.live.agent.problems import Problems
from tfdist.live.agent.record import Record
from tfdist.live.gate.messages import LEARNER, decode_plan, encode_comparison
from tfdist.policy.program import Program
from tfdist.reporting.log import package_log

_PERIOD_SECONDS = 0.05
_RETRY_SECONDS = 0.2
_CALL_SECONDS = 30.0
_AFTER_ERROR_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 60.0
_FLUSH_SECONDS = 10.0
_CONNECT_SECONDS = 2.0
_STOP_SECONDS = 2.0
_MOST_COMPARISONS = 256
_PACKET_STEPS = 128  # few, because packing competes with `act` for the GIL
_PACKET_BYTES = 2**24
_NOTES_PER_STEP = 8
_COPY_AFTER_SECONDS = 0.25
"""How long a run's only agent keeps an unrewarded decision to itself, before it sends the trainer a copy."""
_NEWCOMER_SECONDS = 1.0
"""How long the trainer waits before it puts a stream in order, in case an agent that has just started took part."""
_OUTCOME_SECONDS = 5.0


@dataclass(frozen=True)
class SharedState:
    """The objects that an agent shares with its background thread. `lock` guards all that changes in them."""

    spaces: Spaces
    decisions: OpenDecisions
    forwarder: Forwarder
    deciders: Deciders
    lock: threading.Lock
    problems: Problems


class Exchange:
    """Calls the trainer from a background thread, for as long as the agent is open."""

    def __init__(
        self,
        client: ForkSafeClient,
        state: SharedState,
        cache: PolicyCache,
        record: Record | None,
        has_fallback: bool,
        waits: bool,
    ) -> None:
        name = f"agent-{socket.gethostname()[:60]}-{uuid.uuid4().hex[:6]}"
        self.outbox = Outbox(state.decisions.counts)
        self.reply: pb.FeedReply | None = None
        """The trainer's latest reply after which the agent had every policy that it should serve."""
        self.connected = False
        self.refusal: str | None = None
        """The reason why the trainer has last turned this agent away, until it answers."""
        self.waits = waits
        """Whether the agent stops deciding while the trainer has no room."""
        self._client = client
        self._state = state
        self._cache = cache
        self._record = record
        self._has_fallback = has_fallback
        self._sender = record.sender if record else name
        self._connection = Connection(
            client, name, name, "agent", timeout=_CALL_SECONDS, on_unreachable=self._note_away
        )
        self._packet_steps = max(min(_PACKET_STEPS, _PACKET_BYTES // state.spaces.frame_bytes), 1)
        self._packing = 0  # the transitions that are on their way from the decisions to the outbox
        self._trainer = pb.Trainer()
        self._program: Program | None = None
        self._to_trainer: Reordering | None = None
        self._held: dict[int, str] = {}  # the names of the program and of the learner's snapshot, by their content
        self._unusable: set[str] = set()  # the frozen policies that could not be loaded, and are not asked for again
        self._download = Assembler()
        self._piece_size = PieceSize()
        self._first_contact_by: float | None = time.monotonic() + _FIRST_CONTACT_SECONDS
        self._connection_problem: str | None = None
        self._is_answering = False
        self._has_been_answered = False
        self._is_closing = False
        self._has_asked_to_save = False
        self._was_packet_full = False
        self._has_warned_of_streams = False
        self._outcomes_wanted_until = -math.inf  # while closing: the time up to which the record should be complete
        for number, entries in itertools.groupby(record.take_packed() if record else (), lambda entry: entry.packet):
            packed = list(entries)
            self.outbox.add(Packet(number, len(packed), encode_packet(packed, state.spaces)))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tfdist-agent", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._connection.serve(self._exchange)
            except Exception as error:  # the service goes on whatever has happened here
                self.refusal = str(error) if isinstance(error, ConfigError) else None
                self._report_connection(str(error) if isinstance(error, TfdistError) else repr(error))
                self._expire()
                self._stopping.wait(_AFTER_ERROR_SECONDS)

    def _report_connection(self, problem: str) -> None:
        if not self._stopping.is_set():
            self._connection_problem = problem
            self._first_contact_by = None
            self._state.problems.report(problem)

    def _note_away(self, error: Unreachable) -> None:
        if self._is_answering:
            self._report_connection(f"{error}; serving on, and keeping the experience until it is back")
        elif self._first_contact_by and time.monotonic() > self._first_contact_by:
            self._report_connection(f"{error}; check its address, and that it runs. The agent serves on meanwhile.")
        self._disconnect()
        self._expire()

    def _disconnect(self) -> None:
        self.connected = self._is_answering = False
        with self._state.lock:
            self._state.deciders.router.stop_trials()

    def _expire(self) -> None:
        decisions = self._state.decisions
        with self._state.lock:
            decisions.expire(time.monotonic())
        if decisions.idle_streams and not self._has_warned_of_streams:
            self._has_warned_of_streams = True
            package_log.warning(
                "tfdist: a stream had no next decision within reward_timeout, so its episode was truncated. Call "
                "end_episode, give no stream to a decision that stands alone, or raise reward_timeout for slow streams."
            )

    def _pause_hanging_policies(self) -> None:
        """Takes the traffic away from each policy for as long as too many of its rewards are overdue."""
        deciders = self._state.deciders
        router = deciders.router
        with self._state.lock:
            hanging = self._state.decisions.hanging_policies(router.plan.incumbent, time.monotonic())
            newly_paused = hanging - router.paused
            router.paused = hanging
        for name in newly_paused & {LEARNER, *deciders.frozen}:
            who = "the newest policy" if name == LEARNER else f"version {deciders.frozen[name].snapshot.version}"
            is_promoted = name == router.plan.incumbent
            paused, usual = (f"the promoted {who}", "fallback") if is_promoted else (f"the trial of {who}", "incumbent")
            self._state.problems.warn(
                f"{paused} is paused, because its rewards are later than reward_timeout far more often than the "
                f"{usual}'s. The {usual} gets its traffic until those rewards have come or are given up."
            )

    def _exchange(self, welcome: pb.Welcome) -> None:
        """Calls the trainer again and again, until the trainer forgets this agent or the agent is closed."""
        self._trainer = self._connection.prepare_agent(welcome, self._state.spaces)
        if self._held.get(pb.FeedReply.PROGRAM) != welcome.session:
            self._held.clear()
        reply = None
        try:
            while not self._stopping.is_set():
                try:
                    with self._client.barrier:
                        reply = self._feed(welcome.member, reply)
                        has_every_policy = self._follow(reply, welcome.session)
                except Unreachable as error:
                    reply = None
                    self._piece_size.note_failure()
                    self._note_away(error)
                    self._stopping.wait(_RETRY_SECONDS)
                    continue
                if has_every_policy and not self._has_more_to_send(reply):
                    self._stopping.wait(_PERIOD_SECONDS)
        finally:
            self._disconnect()

    def _feed(self, member: str, last: pb.FeedReply | None) -> pb.FeedReply:
        """Makes one call to the trainer, which uploads transitions and test results, and returns the reply."""
        state = self._state
        outbox = self.outbox
        self._expire()
        self._pause_hanging_policies()
        may_send = last and not last.is_full and pb.FeedReply.PROGRAM in self._held  # which gives the order of the keys
        packet = (outbox.next_packet or self._make_packet()) if may_send else None
        with state.lock:
            comparisons, reported_until = state.deciders.router.take(time.time(), _MOST_COMPARISONS)
            has_sent_all = self._is_closing and bool(last) and self._has_packed_all() and not outbox.next_packet
            posted_until = outbox.next_packet.since if outbox.next_packet else math.inf
            posted_until = min(posted_until, state.forwarder.posted_until()) - _NEWCOMER_SECONDS
            is_leaving = has_sent_all and not self._awaits_outcomes()
        request = pb.FeedRequest(
            member=member,
            sender=self._sender,
            has_fallback=self._has_fallback,
            waits=self.waits,
            asks_to_save=is_leaving or 2 * max(outbox.decisions, outbox.relayed) >= state.decisions.capacity,
            held=[*self._held.values(), *state.deciders.frozen, *self._unusable],
            download=self._download.received,
            piece_bytes=self._piece_size.bytes,
            comparisons=map(encode_comparison, comparisons),
            reported_until=reported_until,
            posted_until=math.inf if is_leaving else posted_until if last else 0.0,  # the trainer may have gone back
            settled=[outcome.id for outcome in last.outcomes] if last else (),
        )
        if packet and last:
            data = reorder_packet(packet.data, self._to_trainer) if self._to_trainer else packet.data
            request.packet.CopyFrom(next_piece(str(packet.number), data, last.upload, request.piece_bytes))
        began = time.monotonic()
        reply: pb.FeedReply = self._client.call("Feed", request, _CALL_SECONDS)
        self._piece_size.note_call(max(len(request.packet.data), len(reply.download.data)), time.monotonic() - began)
        with state.lock:
            outbox.note_receipt(reply.taken, reply.saved)
            if not state.decisions.is_shared and (reply.has_peers or state.decisions.awaits_sequels):
                state.decisions.share(is_first_contact=not self._has_been_answered)
            state.forwarder.settle(reply.outcomes, reply.heard_until)
        if self._record:
            self._record.note_saved(reply.saved, outbox.saved_note)
        self._has_asked_to_save = is_leaving
        self._is_answering = self._has_been_answered = True
        self._first_contact_by = None
        self.refusal = None
        return reply

    def _make_packet(self) -> Packet | None:
        """Packs the next finished decisions, unfinished ones and forwarded rewards for sending to the trainer.

        Returns None if there are none, or if too many that were sent are still unsaved.
        """
        state = self._state
        decisions = state.decisions
        delay = 0.0 if decisions.is_shared or self._is_closing else _COPY_AFTER_SECONDS
        with state.lock:
            since = state.forwarder.posted_until()
            entries = decisions.take(max(min(self._packet_steps, decisions.capacity - self.outbox.decisions), 0))
            most = self._packet_steps if self.outbox.relayed < decisions.capacity else 0
            waiting = decisions.take_copies(most, time.monotonic() - delay)
            notes = state.forwarder.take_notes(_NOTES_PER_STEP * most)
            self._packing = len(entries)
        if not (entries or waiting or notes):
            return None
        number = max(self.outbox.last_number + 1, time.time_ns() // 1000)  # so also above those of an earlier process
        if self._record and entries:
            self._record.note_packet(entries, number)
        if self._trainer.on_policy and any(entry.greedy for entry in entries):
            state.problems.report(
                "the trainer learns only from sampled actions, so it drops the decisions made with explore=False. "
                "Set explore=True, or train with dqn or sac."
            )
        copies = [state.forwarder.encode_copy(entry, self._sender) for entry in waiting]
        data = encode_packet(entries, state.spaces, copies, [note for _, note in notes])
        packet = Packet(number, len(entries), data, len(copies) + len(notes), notes[-1][0] if notes else 0, since)
        with state.lock:
            self.outbox.add(packet)
            self._packing = 0
        self._was_packet_full = len(waiting) == self._packet_steps or len(notes) == _NOTES_PER_STEP * self._packet_steps
        return packet

    def _has_more_to_send(self, reply: pb.FeedReply) -> bool:
        decisions = self._state.decisions
        can_fill_a_packet = len(decisions.ready) >= self._packet_steps and self.outbox.decisions < decisions.capacity
        was_packet_full = self._was_packet_full
        self._was_packet_full = False
        return not reply.is_full and bool(self.outbox.next_packet or can_fill_a_packet or was_packet_full)

    def _has_packed_all(self) -> bool:
        """Checks that all decisions and forwarded rewards have been packed for sending. The caller holds the lock."""
        state = self._state
        has_copied_all = state.decisions.copied_until(math.inf) == math.inf
        return has_copied_all and not (state.decisions.ready or state.forwarder.notes or self._packing)

    def _awaits_outcomes(self) -> bool:
        """Checks whether a closing agent's record still lacks what other agents have told the trainer."""
        decisions = self._state.decisions
        is_behind = decisions.heard_until < self._outcomes_wanted_until
        return is_behind and bool(decisions.held) and time.monotonic() < self._outcomes_wanted_until + _OUTCOME_SECONDS

    def _follow(self, reply: pb.FeedReply, session: str) -> bool:
        """Applies the trainer's traffic plan and policy download. Returns True if no policy is still missing."""
        deciders = self._state.deciders
        data = self._download.add(reply.download) if reply.HasField("download") else None
        if data and reply.content == pb.FeedReply.PROGRAM:
            self._program = Program.from_files(pb.PrepareReply.FromString(data).files)
            self._to_trainer = Reordering.between(self._state.spaces, self._program.spaces)
            self._held[reply.content] = reply.download.name
        elif data and reply.content == pb.FeedReply.FROZEN:
            assert self._program
            self._add_frozen(self._program, Snapshot.unpack(data))
        # The plan comes before the learner, so that a gated trainer's learner never gets all the traffic.
        plan = decode_plan(reply.plan)
        self._unusable.intersection_update(plan.frozen_policies)
        deciders.follow(plan, reply.promoted_version if reply.HasField("promoted_version") else None)
        has_new_learner = bool(data) and reply.content == pb.FeedReply.LEARNER
        if data and has_new_learner:
            self._held[reply.content] = reply.download.name
            assert self._program
            snapshot = Snapshot.unpack(data)
            with self._state.problems.reporting():
                deciders.load_learner(self._program, snapshot, session)
        self._cache.update(self._trainer, at_once=reply.pinned)
        if reply.HasField("download") and not has_new_learner:
            return False
        self.reply = reply
        if not self.connected:
            self.connected = True
            self._state.problems.forget(self._connection_problem)
        return True

    def _add_frozen(self, program: Program, snapshot: Snapshot) -> None:
        try:
            self._state.deciders.add_frozen(program, snapshot)
        except TfdistError as error:
            self._state.problems.report(str(error))
            self._unusable.add(snapshot.name)

    @property
    def backlog(self) -> int:
        """The number of transitions that no trainer has taken yet. Read this with the lock held."""
        return len(self._state.decisions.ready) + self._packing + self.outbox.unsent_decisions

    def has_room(self) -> bool:
        """Checks that the trainer is there and keeps up, so that a decision made now will be learned from."""
        decisions = self._state.decisions
        if not (self.connected and self.reply) or (decisions.is_shared and self.reply.is_full):
            return False
        with self._state.lock:
            return self.backlog < min(2 * self._packet_steps, max(decisions.capacity // 2, 1))

    def close(self) -> None:
        """Sends the remaining decisions until a deadline, and stops the thread. The rest are lost unless on disk."""
        self._flush()
        trainer_is_there = self._is_answering
        self._stopping.set()
        if trainer_is_there:
            self._thread.join(_STOP_SECONDS)
        self._client.close()  # which ends a call that is under way
        self._thread.join(_STOP_SECONDS)
        self._cache.update(self._trainer, at_once=True)
        self.connected = False
        state = self._state
        with state.lock:
            has_handed_over = trainer_is_there and self._has_asked_to_save
            if has_handed_over:
                state.decisions.finish_handed_over()
            if self._record:
                return
            rewarded = [entry for entry in state.decisions.held.values() if entry.reward is not None]
            lost = self.outbox.give_up(trainer_is_there) + (0 if has_handed_over else len(rewarded))
            lost += state.forwarder.unsent_rewards
            state.decisions.give_up(has_handed_over)
        if lost:
            package_log.warning(
                "tfdist: closing the agent dropped %s rewarded decisions that no trainer has. To keep them for the "
                "next start, give the agent a record.",
                f"{lost:,}",
            )

    def _flush(self) -> None:
        decisions = self._state.decisions
        began = time.monotonic()
        with self._state.lock:
            if self._is_answering:
                decisions.hand_over_streams()
            decisions.cut_all_streams()
            if self._record and decisions.is_shared:
                self._outcomes_wanted_until = began
            self._is_closing = True
            is_idle = self._has_packed_all() and not (decisions.held or self.outbox.decisions or self.outbox.relayed)
        if is_idle and not self._is_answering:
            return
        while time.monotonic() - began < (_FLUSH_SECONDS if self._is_answering else _CONNECT_SECONDS):
            with self._state.lock:
                is_saved = not (self.outbox.decisions or self.outbox.relayed)
            if self._has_asked_to_save and (is_saved or self._record):
                return
            time.sleep(0.01)
