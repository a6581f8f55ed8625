"""The calls by which live agents and their operators reach the chief, beside the coordinator's own."""

from __future__ import annotations

import time
from typing import Any

from tfdist.errors import TfdistError
from tfdist.run.pins import Pins
from tfdist.tasks.agents import TrainerFacts, UnsampledWatch
from tfdist.tasks.coordinator import Coordinator
from tfdist.tasks.inbox import Inbox
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import Refused
from tfdist.wire.codec import decode_unrolls


class Service(Coordinator):
    inbox: Inbox
    pins: Pins | None = None
    """Set, with `inbox`, once a chief that has no env is ready for agents."""

    def serve_agents(self, inbox: Inbox, pins: Pins, network_revision: int) -> None:
        """Call it before `offer_program`."""
        self._facts, self._unsampled = TrainerFacts(network_revision, inbox.on_policy), UnsampledWatch()
        self.inbox, self.pins = inbox, pins

    def prepare(self, request: Any) -> Any:
        reply = super().prepare(request)
        return pb.PrepareReply(files={**reply.files, **self._facts.to_files()}) if self.pins and reply.files else reply

    def feed(self, request: Any) -> Any:
        with self._changed:
            member = self.membership.member(request.member)
            self.membership.roster.renew(member.host)
        if not (self.pins and member.ready and member.seat.job == "agent"):
            raise Refused("only an agent that has called Prepare may feed")
        piece, warning, spaces = None, None, self._program.spaces
        if request.HasField("transitions"):
            piece = decode_unrolls(request.transitions, spaces, 0, None, [0]).experience(spaces)
        with self._changed:
            accepted = piece is None or request.sequence <= member.seat.sequence
            if piece is not None and not accepted and (accepted := self.inbox.put(piece)):
                member.seat.sequence = request.sequence
                member.count(time.monotonic(), len(piece.rewards))
                self._changed.notify_all()
                if self.inbox.on_policy and not self.inbox.paused:
                    warning = self._unsampled.received(piece.policy_versions, time.monotonic())
        if warning:
            self.membership.console.warn(warning)
        snapshot = self.pins.served
        served = f"{snapshot.session}:{snapshot.version}"
        return pb.FeedReply(
            accepted=accepted,
            newest_version=self._dispatch.version,
            pinned=self.pins.pinned is not None,
            served=served,
            snapshot=b"" if served == request.served else snapshot.data,
        )

    def pin(self, request: Any) -> Any:
        if not self.pins:
            raise Refused("it serves no live agents, or has not finished starting")
        try:
            if request.change == pb.PinRequest.RELEASE:
                self.pins.release()
            elif request.change == pb.PinRequest.ROLL_BACK:
                self.pins.roll_back()
            elif request.change == pb.PinRequest.PIN:
                self.pins.pin(request.version if request.HasField("version") else None)
            else:
                raise Refused(f"change {request.change} is not one that it knows; ask for PIN, ROLL_BACK or RELEASE")
        except TfdistError as error:
            raise Refused(str(error)) from None
        with self.changing():
            self.inbox.paused = pinned = self.pins.pinned is not None
        version = self.pins.served.version
        self.membership.console.note(
            f"Agents are served version {version}{', pinned' if pinned else ', and each new one'}."
        )
        return pb.PinReply(version=version, pinned=pinned, newest_version=self._dispatch.version)
