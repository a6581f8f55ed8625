"""The calls by which live agents and their operators reach the chief."""

from __future__ import annotations

import logging
import time
from weakref import WeakKeyDictionary

from tfdist.envs.spaces import Spaces
from tfdist.errors import TfdistError
from tfdist.run.pins import Pins
from tfdist.tasks.control.coordinator import Coordinator
from tfdist.tasks.control.members import Member, TaskRecord
from tfdist.tasks.control.transition_queue import TransitionQueue, UnsampledWatch
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import Refused
from tfdist.wire.codec import decode_unrolls


class AgentService:
    def __init__(
        self, coordinator: Coordinator, spaces: Spaces, queue: TransitionQueue, pins: Pins, log: logging.Logger
    ) -> None:
        """The coordinator's lock guards `queue`."""
        self._coordinator, self._spaces, self._queue, self._pins, self._log = coordinator, spaces, queue, pins, log
        self._unsampled = UnsampledWatch()
        # The number of the last transitions that were accepted from each agent.
        self._sequences: WeakKeyDictionary[TaskRecord, int] = WeakKeyDictionary()

    def feed(self, request: pb.FeedRequest) -> pb.FeedReply:
        with self._coordinator.locked():
            member = self._coordinator.membership.member(request.member)
            self._coordinator.membership.renew_lease(member)
        if not (member.ready and member.task.job == "agent"):
            raise Refused("only an agent that has called Prepare may feed")
        accepted = not request.HasField("transitions") or self._take(member, request)
        snapshot = self._pins.served
        served = f"{snapshot.session}:{snapshot.version}"
        return pb.FeedReply(
            accepted=accepted,
            newest_version=self._pins.newest.version,
            pinned=self._pins.pinned is not None,
            served=served,
            snapshot=b"" if served == request.served else snapshot.data,
        )

    def _take(self, member: Member, request: pb.FeedRequest) -> bool:
        """False if there is no room. Transitions that are sent again count once."""
        piece = decode_unrolls(request.transitions, self._spaces, 0, None, [0]).experience(self._spaces)
        with self._coordinator.locked():
            if request.sequence <= self._sequences.get(member.task, 0):
                return True
            if not self._queue.put(piece):
                return False
            self._sequences[member.task] = request.sequence
            member.count_steps(time.monotonic(), len(piece.rewards))
            self._coordinator.wake_learner()
            is_learning_on_policy = self._queue.on_policy and not self._queue.paused
            if is_learning_on_policy and (warning := self._unsampled.received(piece.policy_versions, time.monotonic())):
                self._log.warning(warning)
        return True

    def pin(self, request: pb.PinRequest) -> pb.PinReply:
        pins = self._pins
        try:
            if request.change == pb.PinRequest.RELEASE:
                pins.release()
            elif request.change == pb.PinRequest.ROLL_BACK:
                pins.roll_back()
            elif request.change == pb.PinRequest.PIN:
                pins.pin(request.version if request.HasField("version") else None)
            else:
                raise Refused(f"change {request.change} is not one that it knows; ask for PIN, ROLL_BACK or RELEASE")
        except TfdistError as error:
            raise Refused(str(error)) from None
        version, pinned = pins.served.version, pins.pinned is not None
        with self._coordinator.changing():
            self._queue.set_paused(pinned)
        self._log.info(f"Agents are served version {version}{', pinned' if pinned else ', and each new one'}.")
        return pb.PinReply(version=version, pinned=pinned, newest_version=pins.newest.version)
