import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.envs.spaces import Spaces
from tfdist.experience import NOT_SAMPLED
from tfdist.live.open_decisions import OpenDecision, OpenDecisions
from tfdist.live.packing import pack
from tfdist.tasks.control.transition_queue import TransitionQueue, UnsampledWatch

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
    st.tuples(st.just("wait"), st.integers(1, 8)),
    st.tuples(st.just("send"), st.integers(1, 9)),
)


@given(st.lists(events, min_size=20, max_size=80), st.sampled_from([3, 1000]), st.sampled_from([None, -7.0]))
def test_each_decision_ends_in_one_way_with_the_right_reward_and_next_observation(events, capacity, missing):
    ledger, now, sent = OpenDecisions(capacity, TIMEOUT, missing), 0, []
    times, rewards, following, last = [], {}, {}, {}  # what a plain reading of the events says

    def send(most):
        if entries := ledger.take(most):
            sent.extend(transitions(pack(entries, "now").experience(SPACES)))

    def end_idle_streams():
        for stream, number in list(last.items()):
            if now - times[number] > TIMEOUT:
                following.setdefault(last.pop(stream), (number, True))

    for serial, (event, argument) in enumerate(events):
        if event == "act":
            number = ledger.open(entry(len(times), argument, now))
            times.append(now)
            if argument is None:
                following[number] = (number, True)
            elif argument in last:
                following[last[argument]] = (number, False)
            last[argument] = number
        elif event == "reward" and (number := len(times) - argument) >= 0:
            ledger.reward(number, float(serial), now)
            if now - times[number] <= TIMEOUT:
                rewards.setdefault(number, float(serial))
        elif event in ("terminate", "truncate"):
            ledger.end_episode(argument, frame(-1), event == "terminate")
            if argument in last:
                following[last.pop(argument)] = (-1, event == "terminate")
        elif event == "wait":
            now += argument
            ledger.expire(now)
            end_idle_streams()
        elif event == "send":
            send(argument)
        assert len(ledger.held) <= capacity
    now += TIMEOUT + 1
    ledger.expire(now)
    end_idle_streams()
    send(1000)
    assert not ledger.held, "nothing waits for ever"
    ledger.drop_all()

    counts, numbers = ledger.counts, [int(row[0]) for row in sent]
    assert len(set(numbers)) == len(numbers)
    assert len(numbers) + counts.expired + counts.dropped == counts.decisions == len(times)
    assert sent == [(n, rewards.get(n, missing), *following[n]) for n in numbers]
    if capacity == 1000:
        assert set(numbers) == {n for n in following if n in rewards or missing}
        assert counts.missing_rewards == len(times) - len(rewards)
        assert counts.expired == (0 if missing else counts.missing_rewards)


@pytest.mark.parametrize("timeout", [5, float("inf")])
def test_memory_stays_bounded_when_no_reward_ever_comes_and_each_stream_is_new(timeout):
    ledger = OpenDecisions(100, timeout, None)
    for number in range(5000):
        ledger.open(entry(number, f"client-{number}", now=number))
        ledger.expire(number)
    assert max(len(held) for held in vars(ledger).values() if isinstance(held, dict)) <= min(100, timeout + 1)


def piece(numbers, sources):
    ledger = OpenDecisions(999, TIMEOUT, None)
    for number, source in zip(numbers, sources, strict=True):
        ledger.reward(ledger.open(entry(number, "s", source=source)), 1.0, 0)
    ledger.end_episode("s", frame(numbers[-1] + 1), terminated=False)
    return pack(ledger.take(999), "now").experience(SPACES)


SOURCES = [("now", 9), ("now", 7), ("now", 6), ("an abandoned start", 9), None]


@given(st.lists(st.lists(st.sampled_from(SOURCES), min_size=1, max_size=9), max_size=9), st.booleans())
def test_a_policy_gradient_gets_no_fallback_stale_or_abandoned_step_and_a_replay_gets_them_all(pieces, on_policy):
    queue, count, batches, dropped = TransitionQueue(lag=2, on_policy=on_policy), 0, [], 0
    for sources in pieces:
        assert queue.put(piece(range(count, count + len(sources)), sources))
        count += len(sources)
        while taken := queue.take(9, steps=3, columns=2):
            dropped += taken.dropped[0].steps
            batches.append(taken.experience())
    usable = [
        n for n, source in enumerate(s for sources in pieces for s in sources) if source in SOURCES[:2] or not on_policy
    ]
    assert [row[0] for batch in batches for row in transitions(batch)] == usable[: len(usable) // 6 * 6]
    for batch in batches:
        assert (batch.next_observations == batch.observations + 1).all()
        assert (batch.truncated[:-1] | (batch.observations[1:] == batch.next_observations[:-1])).all()
        assert not (on_policy and (batch.policy_versions == NOT_SAMPLED).any())


def test_a_full_queue_pushes_back_for_a_replay_and_sheds_the_oldest_for_a_policy_gradient():
    pieces = [piece(range(start, start + 600), [("now", 0)] * 600) for start in (0, 600, 1200)]
    replay, policy = TransitionQueue(9, on_policy=False), TransitionQueue(9, on_policy=True)
    assert replay.take(0, 2, 1) is policy.take(0, 2, 1) is None
    assert [replay.put(one) for one in pieces] == [True, True, False]
    assert [policy.put(one) for one in pieces] == [True] * 3
    batch = policy.take(0, 2, 1)
    assert (batch.dropped[0].steps, batch.experience().observations[0, 0]) == (1200, 1200)


def test_a_trainer_warns_once_of_a_long_spell_with_no_sampled_action_but_not_of_a_backlog():
    watch, unsampled, mixed = UnsampledWatch(), np.array([NOT_SAMPLED]), np.array([NOT_SAMPLED, 3])
    received = [(unsampled, 0), (unsampled, 9), (mixed, 10), (unsampled, 11), (unsampled, 21), (unsampled, 40)]
    assert [watch.received(*one) is not None for one in received] == [False] * 4 + [True, False]
