from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tfdist.cluster.control.queues import MAX_QUEUED_BYTES, ReadyEnv, Round, Stream
from tfdist.cluster.control.slots import SharedSlots
from tfdist.core.experience import Experience, Report
from tfdist.core.snapshot import Snapshot
from tfdist.sampling.batches import BatchRequest
from tfdist.training.evaluation_schedule import EvaluationSchedule, TrainingProgress

layouts = st.lists(st.integers(1, 4), min_size=1, max_size=5).map(lambda counts: dict(enumerate(counts)))
hosts = st.lists(st.integers(0, 4), min_size=1, max_size=12)  # the lane of each env


def request(size):
    return BatchRequest(unroll_steps=1, size=size)


def report(labels, version=0):
    blank = dict.fromkeys(Experience.__dataclass_fields__)
    batch = Experience(**{**blank, "rewards": np.array([labels])})
    return Report(version=version, steps=len(labels), columns=len(labels), experience=[batch])


def play_round(size, lanes, random, turn=0, losses=0):
    """Lanes finish in a random order, and up to `losses` of them die. Returns each column's env, and the next turn."""
    envs = [ReadyEnv(index, lane, lanes[:index].count(lane)) for index, lane in enumerate(lanes)]
    round, busy = Round(request(size)), {}
    while (batch := round.batch()) is None:
        turn = round.assign(envs, turn)
        busy |= {lane: round.start(lane) for lane in set(lanes) if lane not in busy and round.has_work_for(lane)}
        lane = random.choice(list(busy))
        work, others = busy.pop(lane), [env for env in envs if env.lane != lane]
        if losses and others and random.random() < 0.4:
            losses, envs = losses - 1, others
            round.release(work)
            round.release_waiting(lane)
        else:
            own = [env.env_index for env in envs if env.lane == lane]
            round.complete(work, report([own[position] for position in work.envs]))
    assert sorted(batch.columns) == list(range(size))
    return batch.experience().rewards[0].tolist(), turn


@given(st.integers(1, 30), hosts, st.integers(0, 11), st.randoms())
def test_a_round_is_the_same_whichever_lane_has_each_env_and_whoever_finishes_first(size, lanes, turn, random):
    assert play_round(size, lanes, random, turn) == play_round(size, [0] * len(lanes), random, turn)


@given(st.integers(1, 20), hosts, st.integers(1, 6), st.randoms())
def test_over_the_rounds_every_env_does_an_equal_share(size, lanes, rounds, random):
    shares, turn = Counter(), 0
    for _ in range(rounds):
        envs, turn = play_round(size, lanes, random, turn)
        shares.update(envs)
    counts = [shares[env] for env in range(len(lanes))]
    assert max(counts) - min(counts) <= 1


@given(st.integers(1, 20), hosts, st.randoms())
def test_a_lost_workers_columns_move_to_the_others(size, lanes, random):
    assert len(play_round(size, lanes, random, losses=4)[0]) == size


def test_a_batch_that_needs_only_some_of_the_shared_envs_keeps_every_worker_busy():
    slots = SharedSlots(32, "abcd", 4)
    order = [name for _, name in sorted((slot.turn, name) for name in "abcd" for slot in slots.claim(name))]
    assert [Counter(order[start : start + 8]) for start in range(0, 32, 8)] == [Counter("aabbccdd")] * 4


@given(st.integers(1, 8), st.integers(1, 3), layouts, st.randoms())
def test_a_stream_gives_whole_fresh_batches_and_counts_each_unroll_once(size, lag, envs, random):
    stream, version, busy, sent, seen, dropped = Stream(request(size), lag), 0, {}, 0, [], 0

    def move(worker_finishes):
        nonlocal version, sent, dropped
        for worker, count in envs.items():
            if worker not in busy and (work := stream.start(count, 0)):
                busy[worker] = (work, version)
        if busy and worker_finishes:
            work, sampled_at = busy.pop(random.choice(list(busy)))
            stream.complete(work, report(list(range(sent, sent + len(work.envs))), sampled_at))
            sent += len(work.envs)
        elif batch := stream.take(version):
            assert batch.steps == size
            assert all(version - one.version <= lag for one in batch.reports)
            assert all(version - one.version > lag for one in batch.dropped)
            seen.extend(batch.experience().rewards[0].tolist())
            dropped += sum(one.columns for one in batch.dropped)
            version += 1
        assert stream.sampled_steps <= size * (lag + 1) + sum(envs.values())

    for _ in range(120):
        move(random.random() < 0.7)
    before = version
    # Enough for each stale report to come in, and then a batch of fresh ones.
    for worker_finishes in [True, False] * (size + len(envs)):
        move(worker_finishes)
        if version > before:  # at once, since what is dropped later is told only with the next batch
            break
    assert version > before, "whatever state it was in, the learner gets another batch"
    assert len(set(seen)) == len(seen)
    assert len(seen) + dropped + stream.sampled_steps == sent


def test_however_many_workers_ask_a_stream_hands_out_only_so_many_bytes():
    stream = Stream(request(2), lag=1, unroll_bytes=MAX_QUEUED_BYTES // 8)
    assert sum(stream.start(1, 0) is not None for _ in range(100)) == 2 + 8


def test_a_stream_pushes_back_when_the_learner_is_slow_and_never_waits_for_a_slow_worker():
    stream = Stream(request(2), lag=1)
    slow, quick = stream.start(2, 0), stream.start(2, 0)
    assert slow
    stream.complete(quick, report([0, 1]))
    assert stream.start(2, 0) is None
    assert stream.take(0)


@given(st.integers(1, 30), st.lists(st.tuples(st.integers(0, 70), st.booleans()), max_size=12))
def test_each_multiple_of_the_interval_is_evaluated_once_even_across_resumes(every, batches):
    schedule, episodes, snapshot = EvaluationSchedule(every, None), 0, Snapshot.pack("", 0, [], [])
    for version, (more, restart) in enumerate(batches, 1):
        episodes, snapshot = episodes + more, Snapshot.pack("", version, [], [])
        schedule.advance(TrainingProgress(version, episodes), snapshot)
        if restart:
            state, schedule = schedule.state(), EvaluationSchedule(every, None)
            schedule.resume(*state)
    assert [due.number for due in schedule.pending] == list(range(episodes // every))
    assert all(due.training.episodes >= (due.number + 1) * every for due in schedule.pending)
    for _ in range(2):
        schedule.finish(TrainingProgress(len(batches), episodes), snapshot)
        state, schedule = schedule.state(), EvaluationSchedule(every, None)
        schedule.resume(*state)
    assert [due.is_final for due in schedule.pending] == [False] * (episodes // every) + [True]
