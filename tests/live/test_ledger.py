"""Several agents' real buffers and one trainer's inbox, with rewards and streams that go anywhere, and no processes."""

import json
import math
import random
import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.spaces import Spaces
from tfdist.live.agent import forwarder
from tfdist.live.agent.open_decisions import LATE_TIMEOUTS, OpenDecision, OpenDecisions, random_first_id
from tfdist.live.agent.outbox import Outbox, Packet, encode_packet
from tfdist.live.gate.rows import RowCodec, stream_key
from tfdist.live.trainer.inbox import AgentInbox
from tfdist.live.trainer.ledger import FinishedIds, Ledger
from tfdist.live.trainer.service import decode_packet

SPACES = Spaces(Box(-np.inf, np.inf, ()), Discrete(2))
TIMEOUT = 1000


class Process:
    """What an agent does between `act` and its calls to the trainer."""

    def __init__(self, name, run):
        self.name = name
        self.run = run
        self.decisions = OpenDecisions(1000, TIMEOUT, None, random_first_id())
        self.decisions.share(is_first_contact=True)
        self.finished = []
        self.decisions.on_finished.append(self.finished.append)
        self.forwarder = forwarder.Forwarder(SPACES, self.decisions)
        self.outbox = Outbox(self.decisions.counts)
        self.settled = []

    def act(self, observation, stream):
        frame, now = [np.float32([observation])], self.run.now
        return self.decisions.open(OpenDecision(frame, [np.int32([0])], 0.0, None, stream, now, clock=now))

    def reward(self, number, value):
        if self.decisions.knows(number):
            return self.decisions.reward(number, value, self.run.now)
        return self.forwarder.pass_on_reward(number, value)

    def end(self, stream):
        self.decisions.end_episode(stream, [np.float32([-1])], terminated=True)
        self.forwarder.pass_on_end(stream, [np.float32([-1])], terminated=True)

    def call(self, is_answered=True):
        inbox, now = self.run.inbox, self.run.now
        self.decisions.expire(now)
        since, entries = self.forwarder.posted_until(), self.decisions.take(5)
        copies = [self.forwarder.encode_copy(entry, self.name) for entry in self.decisions.take_copies(5, now)]
        notes = [note for _, note in self.forwarder.take_notes(5)]
        if entries or copies or notes:
            data = encode_packet(entries, SPACES, copies, notes)
            self.outbox.add(Packet(self.outbox.last_number + 1, len(entries), data, since=since))
        self.outbox.note_receipt(inbox.receipt(self.name).taken, inbox.receipt(self.name).saved)
        if packet := self.outbox.next_packet:
            inbox.put(self.name, packet.number, decode_packet(packet.data, SPACES, ""))
        inbox.clocks.note_call(self.name, min(packet.since if packet else math.inf, self.forwarder.posted_until()), now)
        heard_until = inbox.advance(now, now)
        outcomes = inbox.ledger.outcomes_for(self.name, self.settled, 1000)
        if is_answered:
            self.settled = [outcome.id for outcome in outcomes]
            self.forwarder.settle(outcomes, heard_until)


class Run:
    def __init__(self, patch):
        self.now = 1.0
        patch.setattr(forwarder, "time", self)
        self.processes = [Process(name, self) for name in "abc"]
        self.inbox = AgentInbox(SPACES, 0, False, True, threading.RLock(), "")
        self.save()

    def time(self):
        return self.now

    monotonic = time

    def save(self):
        about, arrays = self.inbox.capture(with_last_batch=False)
        self.checkpoint = (json.loads(json.dumps(about)), arrays)
        self.inbox.note_saved()

    def kill_trainer(self):
        self.inbox = AgentInbox(SPACES, 0, False, True, threading.RLock(), "")
        self.inbox.restore(*self.checkpoint)
        for process in self.processes:
            process.settled = []

    def call_for(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for process in self.processes:
                process.call()

    def transitions(self):
        if not (rows := self.inbox.queue.rows):
            return []
        batch = self.inbox.take_batch(0, rows, 1).experience[ONLY_POLICY]
        assert (batch.terminated | batch.truncated)[:-1][batch.observations[1:] != batch.next_observations[:-1]].all()
        fields = (batch.observations, batch.rewards, batch.next_observations, batch.terminated)
        return sorted(zip(*(array.ravel().tolist() for array in fields), strict=True))


@pytest.fixture
def run(monkeypatch):
    return Run(monkeypatch)


@pytest.mark.parametrize("seed", range(40))
def test_each_decision_is_one_right_transition_wherever_its_parts_arrive(run, seed):
    choices = random.Random(seed)
    ids, unpaid, following, last = [], [], {}, {}
    events = ["act"] * 6 + ["reward"] * 6 + ["call"] * 9 + ["again", "end", "lost reply", "save", "kill"]
    for event in choices.choices(events, k=200):
        run.now += 0.04
        process, stream = choices.choice(run.processes), choices.choice(["s", "t", None])
        if event == "act":
            unpaid.append(number := len(ids))
            ids.append(process.act(number, stream))
            following[last.get(stream)] = (number, False)
            following[number] = (number, stream is None)
            last |= {stream: number} if stream else {}
        elif event == "reward" and unpaid:
            number = unpaid.pop(choices.randrange(len(unpaid)))
            assert process.reward(ids[number], number + 0.5)
        elif event == "again" and ids and (number := choices.randrange(len(ids))) not in unpaid:
            process.reward(ids[number], number + 0.5)
        elif event == "end" and stream:
            process.end(stream)
            following[last.pop(stream, None)] = (-1, True)
        elif event in ("call", "lost reply"):
            process.call(is_answered=event == "call")
        elif event in ("save", "kill"):
            run.save() if event == "save" else run.kill_trainer()
    for number in unpaid:
        choices.choice(run.processes).reward(ids[number], number + 0.5)
    run.call_for(60)
    run.now += TIMEOUT
    run.call_for(10)
    expected = [(number, number + 0.5, *following[number]) for number in range(len(ids))]
    assert run.transitions() == expected
    finished = [entry for process in run.processes for entry in process.finished]
    assert sorted((e.frame[0][0], e.reward, e.following[0][0], e.terminated) for e in finished) == expected
    assert [len(process.decisions.held) for process in run.processes] == [0, 0, 0]


def test_an_episode_that_spans_agents_is_counted_whole(run):
    one, other, third = run.processes
    for number, process in enumerate((one, other, one)):
        run.now += 1
        third.reward(process.act(number, "s"), 2)
    run.now += 1
    other.end("s")
    run.call_for(10)
    assert [(episode.total_reward, episode.length) for episode in run.inbox.take_uncounted().dropped[0].episodes] == [
        (6, 3)
    ]


def test_a_reward_counts_after_its_decisions_process_was_killed(run):
    number = run.processes[0].act(7, None)
    run.processes.pop(0).call()
    run.call_for(20)
    run.processes[0].reward(number, 3)
    run.call_for(1)
    assert run.transitions() == [(7, 3, 7, True)]


def test_a_reward_is_not_given_up_while_the_trainer_is_away(run):
    one, other, _ = run.processes
    other.reward(one.act(7, None), 3)
    run.now += 2 * LATE_TIMEOUTS * TIMEOUT
    run.call_for(10)
    assert run.transitions() == [(7, 3, 7, True)]


def test_a_decision_whose_reward_is_given_up_keeps_its_end(run):
    one, other, _ = run.processes
    one.act(7, "s")
    run.now += 1
    other.end("s")
    for _ in range(2):
        run.call_for(5)
        run.now += LATE_TIMEOUTS * TIMEOUT / 2
    run.call_for(10)
    assert (run.transitions(), one.decisions.counts.missing_rewards) == ([(7, 0, -1, True)], 1)


def test_an_agent_that_was_cut_off_does_not_take_a_dropped_reward_for_the_worst(run):
    cut_off = run.processes.pop()
    run.processes[0].reward(cut_off.act(7, None), 3)
    for _ in range(3):
        run.call_for(5)
        run.now += LATE_TIMEOUTS * TIMEOUT / 2
    run.processes.append(cut_off)
    run.call_for(10)
    assert (run.transitions(), cut_off.decisions.counts.expired) == ([], 1)


def test_an_agent_that_calls_and_never_sends_holds_up_the_others_for_only_a_minute(run):
    one, other, _ = run.processes
    one.reward(one.act(7, "s"), 3)
    run.now += 1
    other.end("s")
    for _ in range(70):
        run.inbox.clocks.note_call("stuck", 0.0, run.now)
        run.call_for(1)
    assert run.transitions() == [(7, 3, -1, True)]


def test_a_forwarded_reward_from_disk_gets_its_whole_time_again(run):
    one, other, _ = run.processes
    run.now += 2 * LATE_TIMEOUTS * TIMEOUT
    other.forwarder.restore([(1, pb.Note(clock=1, id=one.decisions.next_id, reward=3, expires=2))])
    run.call_for(10)
    one.act(7, None)
    run.call_for(5)
    assert run.transitions() == [(7, 3, 7, True)]


def test_no_stream_is_put_in_order_until_restored_decisions_have_been_sent(run):
    one = run.processes[0]
    run.now = 100
    entry = OpenDecision([np.float32([7])], [np.int32([0])], 0.0, None, "s", 0, random_first_id(), clock=1)
    one.decisions.restore([entry], run.now)
    assert one.forwarder.posted_until() <= entry.clock
    one.call()
    assert one.forwarder.posted_until() == run.now


def test_the_tail_of_an_episode_is_not_counted_as_one_after_the_trainers_restart(run):
    one = run.processes[0]
    for number in range(3):
        one.reward(one.act(number, "s"), 2)
        run.call_for(5)
    run.save()
    run.kill_trainer()
    one.end("s")
    run.call_for(10)
    assert [episode for part in run.inbox.take_uncounted().dropped for episode in part.episodes] == []


def test_a_reward_for_no_decision_is_counted_as_unmatched(run):
    run.processes[0].reward(random_first_id(), 1)
    run.call_for(5)
    run.now += LATE_TIMEOUTS * TIMEOUT
    run.call_for(10)
    assert (run.transitions(), run.inbox.ledger.unmatched_rewards) == ([], 1)


def test_a_trainer_saves_what_a_silent_agent_can_never_send_again(run):
    run.processes[0].act(7, None)
    run.processes.pop(0).call()
    run.call_for(11)
    assert run.inbox.is_save_wanted


def test_the_ledger_holds_a_bounded_number_of_decisions():
    ledger = Ledger(frame_bytes=2**26)
    for number in range(100):
        ledger.add_copy(pb.DecisionCopy(id=number, stream=number, idle_seconds=math.inf, expires=math.inf))
        ledger.advance(0)
    assert len(pb.Packet.FromString(ledger.capture()["waiting"].tobytes()).copies) < 8


@given(st.lists(st.integers(0, 40)))
def test_finished_ids_act_as_a_set(numbers):
    ids = FinishedIds()
    assert [ids.add(number) for number in numbers] == [number not in numbers[:i] for i, number in enumerate(numbers)]
    assert {number for number in range(-1, 42) if number in ids} == set(numbers)
    assert len(ids.ranges) == sum(number - 1 not in numbers for number in set(numbers))


def test_a_row_means_the_same_in_any_order_of_keys():
    features, choices = (
        [("load", Box(0, 9, (1,))), ("delay", Box(0, 9, (2,)))],
        [("z", Discrete(2)), ("b", Discrete(3))],
    )
    one, other = (Spaces.live(Dict(features[::step]), Dict(choices[::step])) for step in (1, -1))
    given = ({"load": [1], "delay": [2, 3]}, {"z": [0, 1], "b": [1, 0, 0]})
    data = RowCodec(one).encode_frame([array[None] for array in one.frame(*given)])
    np.testing.assert_equal([array[0] for array in RowCodec(other).decode_frames([data])], other.frame(*given))


def test_a_streams_key_depends_only_on_its_name():
    assert stream_key(np.int64(7)) == stream_key(7) != stream_key("7") == stream_key(np.str_("7"))
