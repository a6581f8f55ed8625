"""Answers the calls that live agents and their operators make to the chief."""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np
from google.protobuf.message import DecodeError

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.control.members import Member
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport, Refused
from tfdist.cluster.wire.codec import decode_unrolls
from tfdist.cluster.wire.transfer import Assembler, next_piece
from tfdist.core.errors import TfdistError
from tfdist.core.experience import NOT_SAMPLED
from tfdist.core.gate_state import FALLBACK
from tfdist.core.spaces import LARGEST_FLOAT32, Spaces
from tfdist.live.gate.messages import LEARNER, decode_comparison, describe_pin, encode_plan
from tfdist.live.gate.rows import RowCodec
from tfdist.live.trainer.deployment import Deployment, Serving
from tfdist.live.trainer.inbox import AgentInbox, DecodedPacket
from tfdist.policy.program import Program

_LAST_RECEIPTS_SECONDS = 1.0
_MOST_OUTCOMES = 1024


@dataclass(frozen=True)
class _Download:
    content: pb.FeedReply.Download
    name: str
    """The name of a policy's graph or weights, by which an agent tells the trainer that it has downloaded them."""
    data: bytes


@dataclass
class _Link:
    """The state of the upload from one agent, and of the download to it, that are under way."""

    upload: Assembler = field(default_factory=Assembler)
    download: _Download | None = None
    awaits_receipt: bool = False
    has_peers: bool | None = None
    """True if another agent may decide in this one's streams, or None until this agent's first call."""


@dataclass(eq=False)
class AgentService:
    """Receives live agents' transitions, sends them policies, and handles requests to pin a policy version."""

    coordinator: Coordinator
    program: Program
    trainer: pb.Trainer
    inbox: AgentInbox
    deployment: Deployment
    run_id: str | None
    log: logging.Logger

    def __post_init__(self) -> None:
        self._session = self.deployment.pins.newest.session
        files = pb.PrepareReply(files=self.program.to_files()).SerializeToString()
        self._program_download = _Download(pb.FeedReply.PROGRAM, self._session, files)
        self._codec = RowCodec(self.program.spaces)
        self._links: WeakKeyDictionary[Member, _Link] = WeakKeyDictionary()
        self._waiting_members: set[str] = set()
        self.inbox.queue.is_paused = self.deployment.is_pinned

    def feed(self, request: pb.FeedRequest) -> pb.FeedReply:
        with self.coordinator.locked():
            member = self.coordinator.membership.member(request.member)
            self.coordinator.membership.renew_lease(member)
            link = self._links.setdefault(member, _Link())
        if not (member.ready and member.task.job == "agent" and 0 < len(request.sender) <= 200):
            raise Refused("only an agent that has called Prepare, and names its sender, may feed")
        self._note_wait(member, request.waits)
        if request.HasField("packet") and (packet := link.upload.add(request.packet)):
            self._take(member, request.sender, request.packet.name, packet)
        if request.asks_to_save:
            self.inbox.ask_to_save(request.sender)
        comparisons = list(map(decode_comparison, request.comparisons))
        serving = self.deployment.exchange(member.id, request.has_fallback, comparisons, request.reported_until)
        receipt = self.inbox.receipt(request.sender)
        link.awaits_receipt = receipt.saved < receipt.taken
        reply = pb.FeedReply(
            **vars(receipt),
            is_full=not self.inbox.has_room,
            upload=link.upload.received,
            plan=encode_plan(serving.plan),
            newest_version=self.deployment.pins.newest.version,
            promoted_version=serving.promoted_version,
            pinned=self.deployment.is_pinned,
            deployment=serving.mode,
        )
        self._relay(request, link, reply)
        link.download = self._next_download(request, serving, link.download)
        if download := link.download:
            reply.content = download.content
            reply.download.CopyFrom(next_piece(download.name, download.data, request.download, request.piece_bytes))
        return reply

    def _note_wait(self, member: Member, waits: bool) -> None:
        """Tells the queue whether any agent that is still in the run waits for room."""
        with self.coordinator.locked():
            others = {one for one in self._waiting_members if one in self.coordinator.members.by_id}
            self._waiting_members = others | {member.id} if waits else others - {member.id}
            self.inbox.queue.agents_wait = bool(self._waiting_members)

    def _take(self, member: Member, sender: str, name: str, data: bytes) -> None:
        if not name.isdecimal():
            raise BadReport("a packet is named by its number")
        try:
            packet = decode_packet(data, self.program.spaces, self._session)
            _check_relayed(packet.message, self._codec)
        except BadReport:
            self.inbox.mark_taken(sender, int(name))  # or the agent would send it for ever, and nothing after it
            raise
        with self.coordinator.locked():
            if self.inbox.put(sender, int(name), packet):
                member.count_steps(time.monotonic(), len(packet.message.ids))
                self.coordinator.wake_learner()

    def _relay(self, request: pb.FeedRequest, link: _Link, reply: pb.FeedReply) -> None:
        """Tells an agent the rewards and next observations that other agents have received for its decisions."""
        inbox = self.inbox
        now = time.monotonic()
        most = min(request.piece_bytes // self.program.spaces.frame_bytes + 1, _MOST_OUTCOMES)
        with self.coordinator.locked():
            inbox.clocks.note_call(request.sender, request.posted_until, now, inbox.has_room)
            rows = inbox.queue.rows
            heard_until = inbox.advance(now, time.time())
            if inbox.queue.rows != rows:
                self.coordinator.wake_learner()
            if link.has_peers is None:
                members = self.coordinator.membership.members.by_id.values()
                is_one_joining = any(one.task.job == "agent" and one not in self._links for one in members)
                link.has_peers = is_one_joining or inbox.ledger.has_streams_of_others(request.sender)
            reply.has_peers = link.has_peers or bool(inbox.clocks.present(now).keys() - {request.sender})
            reply.outcomes.extend(inbox.ledger.outcomes_for(request.sender, request.settled, most))
            reply.heard_until = heard_until if len(reply.outcomes) < most else 0.0
            crossings = inbox.ledger.crossings
        self.deployment.note_crossings(crossings.share, crossings.episode_seconds)

    def _next_download(self, request: pb.FeedRequest, serving: Serving, last: _Download | None) -> _Download | None:
        """Returns the graph or weights to send an agent next. A download under way ends before a newer one starts."""
        frozen = [_Download(pb.FeedReply.FROZEN, one.name, one.data) for one in serving.frozen]
        wanted = [self._program_download, *frozen]
        if learner := serving.learner:
            is_on_its_way = last and last.content == pb.FeedReply.LEARNER and last.name == request.download.name
            newest = _Download(pb.FeedReply.LEARNER, f"{LEARNER} {learner.name}", learner.data)
            if last and is_on_its_way and not self.deployment.is_pinned:
                wanted.insert(1 if serving.plan.incumbent in (FALLBACK, LEARNER) else 2, last)
            wanted.append(newest)
        return next((one for one in wanted if one.name not in request.held), None)

    def pin(self, request: pb.PinRequest) -> pb.PinReply:
        deployment = self.deployment
        if request.run_id not in ("", self.run_id):
            raise Refused("it is another run's trainer, so the run that you named has stopped. Start that one first.")
        try:
            if request.change == pb.PinRequest.RELEASE:
                deployment.release()
            elif request.change == pb.PinRequest.ROLL_BACK:
                deployment.roll_back()
            elif request.change == pb.PinRequest.PIN:
                deployment.pin(request.version if request.HasField("version") else None)
            else:
                raise Refused(f"change {request.change} is not one that it knows; ask for PIN, ROLL_BACK or RELEASE")
        except TfdistError as error:
            raise Refused(str(error)) from None
        with self.coordinator.changing():
            self.inbox.queue.is_paused = deployment.is_pinned
        reply = pb.PinReply(
            version=deployment.pins.served.version,
            pinned=deployment.is_pinned,
            newest_version=deployment.pins.newest.version,
            deployment=deployment.mode,
            pins_fallback=deployment.pins_fallback,
        )
        self.log.info(describe_pin(reply))
        return reply

    def wait_for_last_receipts(self) -> None:
        """Gives the agents a moment to hear that the last checkpoint holds their packets."""
        deadline = time.monotonic() + _LAST_RECEIPTS_SECONDS
        while time.monotonic() < deadline:
            with self.coordinator.locked():
                if not any(link.awaits_receipt for link in self._links.values()):
                    return
            time.sleep(0.02)


def decode_packet(data: bytes, spaces: Spaces, session: str) -> DecodedPacket:
    """Decodes an agent's packet and the transitions in it, or raises `BadReport`.

    An action that another `session` of the chief sampled counts as not sampled, since its version means nothing here.
    """
    try:
        packet = pb.Packet.FromString(data)
    except DecodeError as error:
        raise BadReport(f"a packet cannot be read: {error}") from None
    returns = packet.episode_returns
    if not (
        len(returns) == len(packet.episode_lengths) == len(packet.episode_ids) and all(map(math.isfinite, returns))
    ):
        raise BadReport("the returns of a packet's episodes are not finite, or lack their lengths")
    if not (packet.ids or packet.HasField("transitions")):
        return DecodedPacket(packet, None)
    experience = decode_unrolls(packet.transitions, spaces, 0, None, [0]).experience(spaces)
    if not len(experience.rewards) == len(packet.ids) == len(set(packet.ids)):
        raise BadReport("each transition of a packet needs an id of its own")
    if packet.session != session:
        experience = replace(experience, policy_versions=np.full_like(experience.policy_versions, NOT_SAMPLED))
    return DecodedPacket(packet, experience)


def _check_relayed(packet: pb.Packet, codec: RowCodec) -> None:
    """Raises `BadReport` unless a packet's open decisions and forwarded rewards are finite, and fit the spaces."""
    copies = packet.copies
    sequels = [*(copy.sequel for copy in copies), *(note.end for note in packet.notes)]
    numbers = [number for copy in copies for number in (copy.reward, copy.clock, copy.log_prob)]
    numbers += [number for note in packet.notes for number in (note.reward, note.clock)]
    if not all(abs(number) < LARGEST_FLOAT32 for number in numbers):
        raise BadReport("a packet holds a reward or a time that is not finite")
    try:
        codec.decode_frames([*(copy.frame for copy in copies), *(one.frame for one in sequels if one.frame)])
        codec.decode_actions([copy.action for copy in copies])
    except ValueError as error:
        raise BadReport(str(error)) from None
