"""The packets that an agent keeps until a trainer's checkpoint holds them. A plain state machine, with no lock."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from tfdist.live.agent.open_decisions import Counts


@dataclass(slots=True)
class Packet:
    number: int
    decisions: int
    data: bytes
    is_sent: bool = False
    """Whether a trainer has ever taken the packet. One that was killed since needs it again."""


class Outbox:
    def __init__(self, counts: Counts) -> None:
        """A packet's decisions are added to `counts.sent` when a trainer first takes it."""
        self.decisions = 0
        self.unsent_decisions = 0
        self.last_number = 0
        self._counts = counts
        self._taken: deque[Packet] = deque()
        self._waiting: deque[Packet] = deque()

    @property
    def next_packet(self) -> Packet | None:
        """The oldest packet that the trainer lacks."""
        return self._waiting[0] if self._waiting else None

    def add(self, packet: Packet) -> None:
        self._waiting.append(packet)
        self.decisions += packet.decisions
        self.unsent_decisions += packet.decisions
        self.last_number = packet.number

    def note_receipt(self, taken: int, saved: int) -> None:
        """Takes the numbers of the last packet that the trainer has, and of the last that it has saved."""
        self.last_number = max(self.last_number, taken)
        while self._taken and self._taken[-1].number > taken:  # the trainer has gone back to a checkpoint
            self._waiting.appendleft(self._taken.pop())
        while self._waiting and self._waiting[0].number <= taken:
            self._taken.append(packet := self._waiting.popleft())
            if not packet.is_sent:
                packet.is_sent = True
                self.unsent_decisions -= packet.decisions
                self._counts.sent += packet.decisions
        while self._taken and self._taken[0].number <= saved:
            self.decisions -= self._taken.popleft().decisions

    def give_up(self, trainer_is_there: bool) -> int:
        """Counts as dropped the decisions that neither a checkpoint nor a running trainer has, and returns how many."""
        lost = [*self._waiting] if trainer_is_there else [*self._taken, *self._waiting]
        count = sum(packet.decisions for packet in lost)
        self._counts.sent -= count - self.unsent_decisions
        self._counts.dropped += count
        self._taken.clear()
        self._waiting.clear()
        self.decisions = self.unsent_decisions = 0
        return count
