"""The calls by which live agents and their operators reach the chief."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from tfdist.envs.spaces import Spaces
from tfdist.errors import TfdistError
from tfdist.reporting.pins import describe_pin
from tfdist.run.pins import Pins
from tfdist.tasks.control.coordinator import Coordinator
from tfdist.tasks.control.deployment import Deployment
from tfdist.tasks.control.members import Member
from tfdist.tasks.control.transition_queue import TransitionQueue, UnsampledWatch
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import Refused
from tfdist.wire.codec import decode_unrolls

_MOST_SENDERS = 4096


class AgentService:
    def __init__(
        self,
        coordinator: Coordinator,
        spaces: Spaces,
        queue: TransitionQueue,
        pins: Pins,
        deployment: Deployment | None,
        sequences: Mapping[str, int],
        log: logging.Logger,
    ) -> None:
        """The coordinator's lock guards `queue`. With no `deployment`, it is direct."""
        self._coordinator, self._spaces, self.queue, self.pins, self._log = coordinator, spaces, queue, pins, log
        self.deployment = deployment
        self._unsampled = UnsampledWatch()
        self.sequences = dict(sequences)
        """The number of the last transitions that were accepted from each sender."""
        self._calls: WeakKeyDictionary[Member, int] = WeakKeyDictionary()
        queue.set_paused(self.is_pinned)

    @property
    def is_pinned(self) -> bool:
        return self.pins.pinned is not None or bool(self.deployment and self.deployment.pins_fallback)

    def refuse_first_release(self) -> None:
        if self.deployment:
            raise Refused(
                f"its deployment is {self.deployment.mode}, but an agent of tfdist 0.1 would serve each new version "
                "to all traffic. Upgrade the agent, or set deployment=direct."
            )

    def feed(self, request: pb.FeedRequest) -> pb.FeedReply:
        with self._coordinator.locked():
            member = self._coordinator.membership.member(request.member)
            self._coordinator.membership.renew_lease(member)
            is_repeat, self._calls[member] = request.call <= self._calls.get(member, 0), request.call
        if not (member.ready and member.task.job == "agent"):
            raise Refused("only an agent that has called Prepare may feed")
        deployment, snapshot = self.deployment, self.pins.served
        is_unwanted = deployment and deployment.mode == "shadow"
        return pb.FeedReply(
            deployment=deployment.exchange(member.id, request, is_repeat) if deployment else None,
            accepted=not request.HasField("transitions") or self._take(member, request),
            newest_version=self.pins.newest.version,
            pinned=self.is_pinned,
            served=snapshot.name,
            snapshot=b"" if is_unwanted or snapshot.name == request.served else snapshot.data,
        )

    def _take(self, member: Member, request: pb.FeedRequest) -> bool:
        """False if there is no room. Transitions that are sent again count once."""
        piece = decode_unrolls(request.transitions, self._spaces, 0, None, [0]).experience(self._spaces)
        sender = request.sender[:200] or member.task.name
        with self._coordinator.locked():
            if request.sequence <= self.sequences.get(sender, 0):
                return True
            if not self.queue.put(piece):
                return False
            self.sequences.pop(sender, None)  # so that the first is the one that was heard longest ago
            self.sequences[sender] = request.sequence
            if len(self.sequences) > _MOST_SENDERS:
                del self.sequences[next(iter(self.sequences))]
            member.count_steps(time.monotonic(), len(piece.rewards))
            self._coordinator.wake_learner()
            # Under a gate, the learner's own share of the traffic may be long in coming.
            is_learning_on_policy = self.queue.on_policy and not self.queue.paused and not self.deployment
            if is_learning_on_policy and (warning := self._unsampled.received(piece.policy_versions, time.monotonic())):
                self._log.warning(warning)
        return True

    def pin(self, request: pb.PinRequest) -> pb.PinReply:
        pins, deployment = self.pins, self.deployment
        try:
            if request.change == pb.PinRequest.RELEASE:
                (deployment or pins).release()
            elif request.change == pb.PinRequest.ROLL_BACK and deployment:
                deployment.release(pins_fallback=True)  # the earlier checkpoints have passed no gate
            elif request.change == pb.PinRequest.ROLL_BACK:
                pins.roll_back()
            elif request.change == pb.PinRequest.PIN:
                (deployment or pins).pin(request.version if request.HasField("version") else None)
            else:
                raise Refused(f"change {request.change} is not one that it knows; ask for PIN, ROLL_BACK or RELEASE")
        except TfdistError as error:
            raise Refused(str(error)) from None
        with self._coordinator.changing():
            self.queue.set_paused(self.is_pinned)
        reply = pb.PinReply(version=pins.served.version, pinned=self.is_pinned, newest_version=pins.newest.version)
        if deployment:
            reply.deployment, reply.pins_fallback = deployment.mode, deployment.pins_fallback
        self._log.info(describe_pin(reply))
        return reply
