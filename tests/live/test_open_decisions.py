import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.core.spaces import Spaces
from tfdist.live.agent.open_decisions import LATE_TIMEOUTS, OpenDecision, OpenDecisions
from tfdist.live.agent.outbox import encode_packet
from tfdist.live.trainer.service import decode_packet

SPACES = Spaces(Box(-np.inf, np.inf, ()), Discrete(2))
TIMEOUT = 10


def frame(number):
    return [np.float32([number])]


def entry(number, stream, now=0, source=("now", 0)):
    """Decision n sees the observation n."""
    return OpenDecision(frame(number), [np.int32([0])], 0.0, source, stream, now)


def transitions(batch):
    fields = (batch.observations, batch.rewards, batch.next_observations, batch.terminated)
    return list(zip(*(array.T.ravel().tolist() for array in fields), strict=True))


streams = st.sampled_from(["a", "b", None])
events = st.one_of(
    st.tuples(st.just("act"), streams),
    st.tuples(st.just("act"), streams),
    st.tuples(st.just("reward"), st.integers(1, 6)),
    st.tuples(st.just("reward"), st.integers(1, 2)),
    st.tuples(st.sampled_from(["terminate", "truncate"]), st.sampled_from("ab")),
    st.tuples(st.just("wait"), st.integers(1, 8) | st.just(60)),
    st.tuples(st.just("send"), st.integers(1, 9)),
)


@given(st.lists(events, min_size=20, max_size=80), st.sampled_from([3, 1000]), st.sampled_from([None, -7.0]))
def test_each_decision_ends_once_as_the_right_transition(events, capacity, missing):
    ledger, now, sent, episodes = OpenDecisions(capacity, TIMEOUT, missing), 0, [], []
    times, rewards, following, last, members = [], {}, {}, {}, {}  # what a plain reading of the events says

    def send(most):
        if entries := ledger.take(most):
            packet, experience = decode_packet(encode_packet(entries, SPACES), SPACES, "now")
            sent.extend(transitions(experience))
            episodes.extend(zip(packet.episode_returns, packet.episode_lengths, strict=True))

    def wait(seconds):
        nonlocal now
        now += seconds
        ledger.expire(now)
        for stream, number in list(last.items()):
            if now - times[number] > TIMEOUT:
                following.setdefault(last.pop(stream), (number, False))

    for serial, (event, argument) in enumerate(events):
        if event == "act":
            number = ledger.open(entry(len(times), argument, now))
            times.append(now)
            members[number] = [*members.pop(last[argument]), number] if argument in last else [number]
            if argument is None:
                following[number] = (number, True)
                continue
            if argument in last:
                following[last[argument]] = (number, False)
            last[argument] = number
        elif event == "reward" and (number := len(times) - argument) >= 0:
            is_taken = ledger.reward(number, float(serial), now)
            assert capacity == 3 or is_taken == (
                now - times[number] <= LATE_TIMEOUTS * TIMEOUT and number not in rewards
            )
            if is_taken:
                rewards[number] = float(serial)
        elif event in ("terminate", "truncate"):
            ledger.end_episode(argument, frame(-1), event == "terminate")
            if argument in last:
                following[last.pop(argument)] = (-1, event == "terminate")
        elif event == "wait":
            wait(argument)
        elif event == "send":
            send(argument)
        assert len(ledger.held) <= capacity
    wait(LATE_TIMEOUTS * TIMEOUT + 1)
    send(1000)
    assert not ledger.held, "nothing waits for ever"

    counts, numbers, stand_in = ledger.counts, [int(row[0]) for row in sent], missing or 0.0
    assert len(set(numbers)) == len(numbers)
    assert len(numbers) + counts.dropped == counts.decisions == len(times)
    assert sent == [(n, rewards.get(n, stand_in), *following[n]) for n in numbers]
    if capacity == 1000:
        assert (counts.dropped, counts.missing_rewards) == (0, len(times) - len(rewards))
        expected = [(sum(rewards.get(n, stand_in) for n in own), len(own)) for own in members.values()]
        assert sorted(episodes) == sorted(expected)


@pytest.mark.parametrize(("paid", "expected"), [([-1, -4, -2], -4), ([3, 5], 0)])
def test_a_reward_that_never_comes_is_the_worst_recent_one_but_at_most_0(paid, expected):
    ledger = OpenDecisions(100, TIMEOUT, None)
    ledger.open(unanswered := entry(0, None))
    for reward in paid:
        assert ledger.reward(ledger.open(entry(1, None)), reward, now=9 * TIMEOUT)
    ledger.expire(10 * TIMEOUT + 1)
    assert (unanswered.reward, unanswered.known_reward) == (expected, None)


def test_rewards_that_seldom_come_do_not_push_decisions_out_of_the_buffer():
    ledger = OpenDecisions(10 * TIMEOUT // 2, TIMEOUT, None)
    for now in range(1000):
        ledger.open(entry(now, None, now))
        ledger.expire(now)
        ledger.take(9)
    assert ledger.counts.dropped == 0


@pytest.mark.parametrize("missing", [None, -7.0])
def test_a_reward_that_a_restart_may_have_lost_is_left_out(missing):
    ledger, waiting = OpenDecisions(100, TIMEOUT, missing), entry(0, "s")
    ledger.restore([waiting], now=0)
    ledger.expire(10 * TIMEOUT + 1)
    assert (ledger.take(9), ledger.counts.expired) == ([], 1)


@pytest.mark.parametrize("timeout", [5, float("inf")])
def test_memory_stays_bounded_with_ever_new_streams_that_get_no_reward(timeout):
    ledger = OpenDecisions(100, timeout, None)
    for number in range(5000):
        ledger.open(entry(number, f"client-{number}", now=number))
        ledger.expire(number)
        ledger.take(9)
    assert max(len(held) for held in vars(ledger).values() if isinstance(held, dict)) <= min(
        100, LATE_TIMEOUTS * timeout + 1
    )
