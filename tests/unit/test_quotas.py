from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tfdist.experience import Delivery, Experience
from tfdist.policy.snapshot import Snapshot
from tfdist.run.schedule import EvaluationSchedule
from tfdist.tasks.quotas import MAX_QUEUED_BYTES, Order, Rotation, Round, Stream

layouts = st.lists(st.integers(1, 4), min_size=1, max_size=5).map(lambda counts: dict(enumerate(counts)))


def delivery(labels, version=0):
    blank = dict.fromkeys(Experience.__dataclass_fields__)
    batch = Experience(**{**blank, "rewards": np.array([labels])})
    return Delivery(version=version, steps=len(labels), columns=len(labels), experience=[batch])


def play_round(size, envs, rotation, random, losses=0):
    """Workers finish in a random order, and up to `losses` of them die. Returns (worker, env) for each column."""
    tickets, envs, busy = Round(Order(1), size), dict(envs), {}
    while (done := tickets.take()) is None:
        tickets.deal(envs, rotation)
        busy.update({w: work for w in envs if w not in busy and (work := tickets.start(w))})
        worker = random.choice(list(busy))
        work = busy.pop(worker)
        if losses and len(envs) > 1 and random.random() < 0.4:
            losses -= 1
            del envs[worker]
            tickets.release(work)
            tickets.take_back(worker)
        else:
            tickets.complete(work, delivery([100 * worker + env for env in work.envs]))
    assert sorted(ticket for work, _ in done for ticket in work.tickets) == list(range(size))
    return [divmod(label, 100) for _, brought in done for label in brought.experience[0].rewards[0].tolist()]


@given(st.integers(1, 20), layouts, st.randoms(), st.randoms())
def test_a_round_is_the_same_whoever_finishes_first(size, envs, one, another):
    assert play_round(size, envs, Rotation(), one) == play_round(size, envs, Rotation(), another)


@given(st.integers(1, 20), layouts, st.integers(1, 6), st.randoms())
def test_over_the_rounds_every_env_does_an_equal_share(size, envs, rounds, random):
    rotation = Rotation()
    shares = Counter(place for _ in range(rounds) for place in play_round(size, envs, rotation, random))
    counts = [shares[worker, env] for worker, count in envs.items() for env in range(count)]
    assert max(counts) - min(counts) <= 1


@given(st.integers(1, 20), layouts, st.randoms())
def test_a_lost_workers_quota_moves_to_the_others(size, envs, random):
    assert len(play_round(size, envs, Rotation(), random, losses=4)) == size


@given(st.integers(1, 8), st.integers(1, 3), layouts, st.randoms())
def test_a_stream_gives_whole_fresh_batches_and_counts_each_unroll_once(size, lag, envs, random):
    stream, version, busy, sent, seen, dropped = Stream(Order(1), size, lag), 0, {}, 0, [], 0
    for _ in range(120):
        for worker, count in envs.items():
            if worker not in busy and (work := stream.start(count, 0)):
                busy[worker] = (work, version)
        if busy and random.random() < 0.7:
            work, sampled_at = busy.pop(random.choice(list(busy)))
            stream.complete(work, delivery(list(range(sent, sent + len(work.envs))), sampled_at))
            sent += len(work.envs)
        elif taken := stream.take(version):
            kept = [one for one in taken if not one.dropped]
            assert sum(one.columns for one in kept) == size
            assert all(version - one.version <= lag for one in kept)
            assert all(version - one.version > lag for one in taken if one.dropped)
            seen += [label for one in kept for label in one.experience[0].rewards[0].tolist()]
            dropped += sum(one.columns for one in taken if one.dropped)
            version += 1
        assert stream.sampled_steps <= size * (lag + 1) + sum(envs.values())
    assert len(set(seen)) == len(seen)
    assert len(seen) + dropped + stream.sampled_steps <= sent


def test_however_many_workers_ask_a_stream_promises_only_so_many_bytes():
    stream = Stream(Order(1), size=2, lag=1, unroll_bytes=MAX_QUEUED_BYTES // 8)
    assert sum(stream.start(1, 0) is not None for _ in range(100)) == 2 + 8


def test_a_stream_pushes_back_when_the_learner_is_slow_and_never_waits_for_a_slow_worker():
    stream = Stream(Order(1), size=2, lag=1)
    slow, quick = stream.start(2, 0), stream.start(2, 0)
    assert slow
    stream.complete(quick, delivery([0, 1]))
    assert stream.start(2, 0) is None
    assert stream.take(0)


@given(st.integers(1, 30), st.lists(st.tuples(st.integers(0, 70), st.booleans()), max_size=12))
def test_each_multiple_of_the_interval_is_evaluated_once_even_across_resumes(every, batches):
    schedule, episodes, snapshot = EvaluationSchedule(every, None), 0, Snapshot.pack("", 0, [], [])
    for version, (more, restart) in enumerate(batches, 1):
        episodes, snapshot = episodes + more, Snapshot.pack("", version, [], [])
        schedule.advance(version, episodes, snapshot)
        if restart:
            state, schedule = schedule.state(), EvaluationSchedule(every, None)
            schedule.resume(*state)
    assert [due.number for due in schedule.pending] == list(range(episodes // every))
    assert all(due.training_episodes >= (due.number + 1) * every for due in schedule.pending)
    had_final = any(due.snapshot.version == snapshot.version for due in schedule.pending)
    assert len(schedule.finish(len(batches), episodes, snapshot)) == (not had_final)
    assert schedule.finish(len(batches), episodes, snapshot) == []
