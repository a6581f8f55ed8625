"""From an agent's outbox to a trainer's batches, through kills and checkpoints, with no processes."""

import json
import threading
from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.transfer import SMALLEST_PIECE, Assembler, PieceSize, next_piece
from tfdist.core.experience import NOT_SAMPLED
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.spaces import Spaces
from tfdist.live.agent.open_decisions import DecisionCounts, OpenDecision, OpenDecisions
from tfdist.live.agent.outbox import Outbox, Packet, encode_packet
from tfdist.live.trainer.inbox import AgentInbox
from tfdist.live.trainer.service import decode_packet
from tfdist.live.trainer.source import DropWatch

SPACES = Spaces(Box(-np.inf, np.inf, ()), Discrete(2))
FRESH, OLD, STALE, ABANDONED = ("now", 9), ("now", 7), ("now", 6), ("an abandoned start", 9)


def packet(first, sources):
    """One episode, in which decision n sees the observation n."""
    ledger = OpenDecisions(9999, 10, None, first)
    for number, source in enumerate(sources, first):
        ledger.reward(ledger.open(OpenDecision([np.float32([number])], [np.int32([0])], 0.0, source, "s", 0)), 1.0, 0)
    ledger.end_episode("s", [np.float32([first + len(sources)])], terminated=False)
    return encode_packet(ledger.take(9999), SPACES)


def new_inbox(on_policy, session="now"):
    return AgentInbox(SPACES, lag=2, on_policy=on_policy, is_stored=True, lock=threading.RLock(), session=session)


def put(inbox, number, data, sender="agent", session="now"):
    return inbox.put(sender, number, decode_packet(data, SPACES, session))


def numbers_in(batch):
    return batch.experience[ONLY_POLICY].observations.T.ravel().tolist()


@given(
    st.lists(st.lists(st.sampled_from([FRESH, OLD, STALE, None]), min_size=1, max_size=9), max_size=9), st.booleans()
)
def test_only_a_policy_gradient_leaves_out_fallback_or_stale_steps(packets, on_policy):
    inbox, sources, batches = new_inbox(on_policy), [], []
    for number, own in enumerate(packets, 1):
        assert put(inbox, number, packet(len(sources), own))
        sources += own
        while batch := inbox.take_batch(9, steps=3, columns=2):
            batches.append(batch)
    usable = [number for number, source in enumerate(sources) if source in (FRESH, OLD) or not on_policy]
    assert [number for batch in batches for number in numbers_in(batch)] == usable[: len(usable) // 6 * 6]
    assert 6 * len(batches) + inbox.queue.rows + inbox.receipt("agent").dropped == len(sources)
    for batch in (batch.experience[ONLY_POLICY] for batch in batches):
        assert (batch.next_observations == batch.observations + 1).all()
        assert (batch.truncated[:-1] | (batch.observations[1:] == batch.next_observations[:-1])).all()


@pytest.mark.parametrize(
    ("sources", "versions"), [([ABANDONED], [NOT_SAMPLED]), ([ABANDONED, FRESH], [NOT_SAMPLED, 9])]
)
def test_the_versions_of_an_abandoned_start_count_as_not_sampled(sources, versions):
    assert decode_packet(packet(0, sources), SPACES, "now").experience.policy_versions[:, 0].tolist() == versions


def test_a_full_replay_makes_the_agents_wait():
    inbox = new_inbox(on_policy=False)
    assert inbox.take_batch(9, 2, 1) is None
    assert [put(inbox, number, packet(600 * number, [FRESH] * 600)) for number in (1, 2, 3)] == [True, True, False]


def test_a_policy_gradient_that_is_behind_drops_the_oldest_of_a_known_sender():
    inbox = new_inbox(on_policy=True)
    assert inbox.take_batch(9, 2, 1) is None
    for number, sender in enumerate("abc"):
        assert put(inbox, 1, packet(600 * number, [FRESH] * 600), sender)
    batch = inbox.take_batch(9, 2, 1)
    assert (batch.dropped[0].steps, numbers_in(batch)[0]) == (1200, 1200)
    assert [inbox.receipt(sender).dropped for sender in "abc"] == [600, 600, 0]
    assert "has dropped 1,200 decisions" in DropWatch().look(inbox.drop_reasons, 0, "direct", now=0)


class Trainer:
    """Counts what it has learned from, as a checkpoint would hold that."""

    def __init__(self, on_policy):
        self.on_policy, self.session, self.inbox = on_policy, 0, new_inbox(on_policy)
        self.learned, self.counts = [], Counter()
        self.save()

    def learn(self):
        batch = self.inbox.take_batch(9, 2, 2)
        self.learned += numbers_in(batch) if batch else []
        (report,) = (batch or self.inbox.take_uncounted()).dropped
        self.counts.update(dropped=report.steps, episodes=len(report.episodes))
        return batch

    def save(self):
        about, arrays = self.inbox.capture(with_last_batch=False)
        self.checkpoint = (json.dumps(about), arrays, list(self.learned), self.counts.copy())
        self.inbox.note_saved()

    def kill(self):
        about, arrays, learned, counts = self.checkpoint
        self.session, self.inbox = self.session + 1, new_inbox(self.on_policy)
        self.learned, self.counts = list(learned), counts.copy()
        self.inbox.restore(json.loads(about), arrays)


EVENTS = st.sampled_from(["decide"] * 2 + ["send", "hear"] * 3 + ["learn", "save", "kill"])


@given(st.lists(st.tuples(EVENTS, st.sampled_from("ab"), st.integers(1, 5)), min_size=20, max_size=80), st.booleans())
def test_each_decision_counts_once_wherever_a_kill_or_a_lost_reply_falls(events, on_policy):
    trainer, counts, decided, packets = Trainer(on_policy), DecisionCounts(), 0, 0
    outboxes = {sender: Outbox(counts) for sender in "ab"}
    heard = dict.fromkeys("ab", -1)

    def send(sender):
        if heard[sender] == trainer.session and (waiting := outboxes[sender].next_packet):
            put(trainer.inbox, waiting.number, waiting.data, sender, str(trainer.session))

    def hear(sender):
        heard[sender], receipt = trainer.session, trainer.inbox.receipt(sender)
        outboxes[sender].note_receipt(receipt.taken, receipt.saved)

    for event, sender, size in events:
        if event == "decide":
            packets += 1
            outboxes[sender].add(Packet(packets, size, packet(decided, [(str(trainer.session), 9)] * size)))
            decided += size
        else:
            {"send": send, "hear": hear}.get(event, lambda _, event=event: getattr(trainer, event)())(sender)
    for sender in "ab" * (packets + 1):
        hear(sender), send(sender)
    while trainer.learn():
        pass
    trainer.save(), hear("a"), hear("b")

    waiting = [number for piece in trainer.inbox.queue.pieces for number in piece.experience.observations[:, 0]]
    assert (
        len({*trainer.learned, *waiting}) == len(trainer.learned) + len(waiting) == decided - trainer.counts["dropped"]
    )
    assert (counts.sent, trainer.counts["episodes"]) == (decided, packets)
    assert on_policy or not trainer.counts["dropped"]
    assert [outbox.decisions for outbox in outboxes.values()] == [0, 0]


def test_a_batch_whose_update_was_cut_short_goes_back_into_the_checkpoint():
    inbox, resumed = new_inbox(False), new_inbox(False)
    put(inbox, 1, packet(0, [None] * 6))
    inbox.take_batch(9, 2, 2)
    resumed.restore(*inbox.capture(with_last_batch=True))
    assert numbers_in(resumed.take_batch(9, 3, 2)) == list(range(6))


def test_a_long_spell_with_no_sampled_action_is_warned_of_once_but_a_backlog_is_not():
    watch = DropWatch()
    looks = [(1, 0, 0), (2, 0, 9), (3, 1, 10), (4, 1, 11), (5, 1, 21), (6, 1, 40)]
    warnings = [watch.look({"unsampled": count}, progress, "direct", now) for count, progress, now in looks]
    assert [warning is not None for warning in warnings] == [False] * 4 + [True, False]


@given(st.integers(1, 5 * SMALLEST_PIECE), st.lists(st.sampled_from(["lost", "reply lost", "whole"]), max_size=12))
def test_a_transfer_arrives_whole_whichever_calls_are_lost(size, fates):
    data, assembler, received = np.random.default_rng(size).bytes(size), Assembler(), pb.Received()
    assert assembler.add(next_piece("another", bytes(9 * SMALLEST_PIECE), received, 0)) is None
    for fate in [*fates, *["whole"] * 5]:
        if fate != "lost" and (whole := assembler.add(next_piece("this", data, received, 0))):
            break
        received = assembler.received if fate == "whole" else received
    assert whole == data


def test_a_transfer_over_the_limit_is_refused_at_its_first_piece():
    with pytest.raises(BadReport, match="over 1,024 MiB"):
        Assembler().add(pb.Piece(name="huge", size=2**31, data=b"x"))


@pytest.mark.parametrize("bytes_per_second", [10**4, 125_000, 10**6, 10**9])
def test_pieces_come_to_suit_the_link(bytes_per_second):
    size = PieceSize()
    for _ in range(10):
        size.note_call(size.bytes, size.bytes / bytes_per_second)
    assert size.bytes / bytes_per_second <= 4
    assert size.bytes >= min(bytes_per_second, 2**22)
