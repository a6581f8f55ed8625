from collections import Counter

from chunks import mapping_of
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from tfdist.cluster.control.plan import SharedSlots
from tfdist.cluster.control.queues import MAX_QUEUED_BYTES, Conditions, ReadyEnv, Round, Stream
from tfdist.core.chunk import Chunk, Unrolls
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.sampling.batches import BatchBuilder, BatchRequest
from tfdist.training.evaluation_schedule import EvaluationSchedule, TrainingProgress

SPACES = Spaces(Discrete(2), Discrete(2))
layouts = st.lists(st.integers(1, 4), min_size=1, max_size=5).map(lambda counts: dict(enumerate(counts)))
hosts = st.lists(st.integers(0, 4), min_size=1, max_size=12)  # the lane of each env


def request(size):
    return BatchRequest(unroll_steps=1, size=size)


def report(labels, version=0):
    unrolls = Unrolls.blank(SPACES, 0, 1, labels, version)
    return Chunk(version=version, steps=len(labels), columns=len(labels), unrolls=[unrolls])


def labels_in(delivery):
    batch = BatchBuilder(mapping_of(SPACES)).build(delivery.chunks, 1, delivery.places)
    return batch.experience["policy"].env_indices.tolist()


def stream_of(size, lag, column_bytes=1):
    return Stream(request(size), lambda: Conditions({}), lag, column_bytes)


def offer(stream, envs):
    return stream.start(envs, 0) if stream.has_work else None


def play_round(size, lanes, random, turn=0, losses=0):
    """Lanes finish in a random order, and up to `losses` of them die. Returns each column's env, and the next turn."""
    envs = [ReadyEnv(index, lane, lanes[:index].count(lane)) for index, lane in enumerate(lanes)]
    round, busy = Round(request(size), Conditions({})), {}
    while (batch := round.take()) is None:
        turn = round.assign(envs, turn)
        busy |= {lane: round.start(lane) for lane in set(lanes) if lane not in busy and round.has_work_for(lane)}
        lane = random.choice(list(busy))
        work, others = busy.pop(lane), [env for env in envs if env.lane != lane]
        if losses and others and random.random() < 0.4:
            losses, envs = losses - 1, others
            round.release(work, has_crashed=True)
            round.release_waiting(lane)
        else:
            own = [env.env_index for env in envs if env.lane == lane]
            round.complete(work, report([own[position] for position in work.envs]))
    assert sorted(batch.places) == list(range(size))
    return labels_in(batch), turn


@given(st.integers(1, 30), hosts, st.integers(0, 11), st.randoms())
def test_a_round_is_the_same_however_its_envs_are_spread_over_lanes(size, lanes, turn, random):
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
def test_a_stream_puts_each_fresh_unroll_into_one_whole_batch(size, lag, envs, random):
    stream, version, busy, sent, seen, dropped = stream_of(size, lag), 0, {}, 0, [], 0

    def move(worker_finishes):
        nonlocal version, sent, dropped
        for worker, count in envs.items():
            if worker not in busy and (work := offer(stream, count)):
                busy[worker] = (work, version)
        if busy and worker_finishes:
            work, sampled_at = busy.pop(random.choice(list(busy)))
            stream.complete(work, report(list(range(sent, sent + len(work.envs))), sampled_at))
            sent += len(work.envs)
        elif batch := stream.take(version):
            assert len(labels_in(batch)) == size
            assert all(version - one.version <= lag for one in batch.chunks)
            assert all(version - one.version > lag for one in batch.dropped)
            seen.extend(labels_in(batch))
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


@given(st.integers(1, 4), st.integers(1, 3), st.randoms())
def test_work_that_is_given_ahead_is_never_too_old_when_it_arrives_in_order(lanes, lag, random):
    stream, version, sent = stream_of(lanes, lag), 0, []
    for _ in range(60):
        while stream.has_work_ahead(1):
            sent.append((stream.start(1, 0), version))
        if sent and random.random() < 0.7:
            work, sampled_at = sent.pop(0)
            stream.complete(work, report([0], sampled_at))
        elif batch := stream.take(version):
            assert batch.dropped == []
            version += 1
    assert version > 1


def test_however_many_workers_ask_a_stream_hands_out_only_so_many_bytes():
    stream = stream_of(2, lag=1, column_bytes=MAX_QUEUED_BYTES // 8)
    assert sum(offer(stream, 1) is not None for _ in range(100)) == 2 + 8


def test_a_stream_pushes_back_when_the_learner_is_slow():
    stream = stream_of(2, lag=1)
    stream.complete(offer(stream, 2), report([0, 1]))
    assert offer(stream, 2) is None


def test_a_stream_never_waits_for_a_slow_worker():
    stream = stream_of(2, lag=1)
    slow, quick = offer(stream, 2), offer(stream, 2)
    assert slow
    stream.complete(quick, report([0, 1]))
    assert offer(stream, 2) is None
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
