import contextlib
import dataclasses

import numpy as np
import pytest
from chunks import blank_programs, framed, made_up_unrolls, mapping_of, through_report
from google.protobuf.message import DecodeError
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.framing import split_reports
from tfdist.cluster.wire.reports import read_report, write_report
from tfdist.core.chunk import Chunk, Sums, Track, Unrolls
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.events import Episode, Match
from tfdist.core.experience import flatten
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.policy.mapping import PolicyMapping

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(
        spaces.Box, st.just(0), st.just(9), shapes, st.sampled_from([np.float32, np.float64, np.uint8, np.int16])
    ),
    st.builds(spaces.Box, st.just(-np.inf), st.just(np.inf), shapes),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=2))
        | st.builds(spaces.Dict, st.dictionaries(st.text(max_size=3), inner, min_size=1, max_size=2))
    ),
    max_leaves=4,
)
any_spaces = st.builds(Spaces, any_space, any_space, st.booleans())
SIMPLE = Spaces(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))


KINDS = ["unrolls", "episode", "relabelled", "track"]
numbers = st.floats(-1e6, 1e6)
names = st.text(max_size=5)
matches = st.none() | st.builds(Match, names, names, st.integers(-1, 1))


def made_up(env_spaces):
    return made_up_unrolls(env_spaces, 3, range(2))


def read(data):
    assignment = pb.Assignment(policy_version=4, unroll_steps=3, envs=range(2))
    report = pb.ReportRequest.FromString(data)
    return read_report(report, assignment, blank_programs(mapping_of(SIMPLE)), lane_envs=range(2), newest_version=5)


def written(unrolls, version=4):
    return write_report(Chunk(version=version, unrolls=[unrolls])).SerializeToString()


def chunk_of(kind, env_spaces, steps=3, columns=2, seed=0, state_size=0):
    """Returns a chunk that holds unrolls of this kind, with the assignment and the programs that ask for it."""

    def column(number, length, state_size=0, **fields):
        unrolls = made_up_unrolls(env_spaces, length, [10 + number], seed + number, state_size)
        return dataclasses.replace(unrolls, kind=kind, first_column=number, **fields)

    chunk = Chunk(version=4, steps=steps * columns, columns=columns)
    assignment = pb.Assignment(policy_version=4, unroll_steps=steps, envs=range(columns))
    mapping = mapping_of(Spaces.from_json(env_spaces.to_json()))
    if kind in ("unrolls", "relabelled"):
        chunk.unrolls = [made_up_unrolls(env_spaces, steps, range(10, 10 + columns), seed, state_size)]
    if kind == "relabelled":
        assignment.hindsight_steps = 4
        chunk.unrolls += [column(number, 4 * steps + number) for number in range(columns)[::-2]]
    if kind == "episode":
        assignment.episodes.reset_options.extend(["null"] * columns)
        chunk.unrolls = [column(number, steps + number, state_size) for number in range(columns)]
        chunk.episodes = [Episode(1.0, steps + number, 10 + number) for number in range(columns)]
        chunk.steps = sum(episode.length for episode in chunk.episodes)
    if kind == "track":
        mapping = PolicyMapping.default(EnvSpaces.of_agents({"a": env_spaces, "b": env_spaces}))
        for number in range(2 * columns):
            length = steps + number % 2
            states = np.full((length, state_size), number, np.float32) if state_size else None
            chunk.unrolls.append(column(number // 2, length, track=Track(number % 2, seed, states)))
    return chunk, assignment, blank_programs(mapping, state_size)


def assert_same(arrived, sent):
    if dataclasses.is_dataclass(sent):
        assert_same(list(vars(arrived).values()), list(vars(sent).values()))
    elif isinstance(sent, list | tuple):
        for pair in zip(arrived, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, np.ndarray):
        np.testing.assert_array_equal(arrived, sent, strict=True)
    else:
        assert arrived == sent


@pytest.mark.parametrize("kind", KINDS)
@given(any_spaces, st.integers(1, 4), st.integers(1, 3), st.integers(0, 99), st.integers(0, 2))
def test_unrolls_of_any_space_arrive_as_they_were_sent(kind, env_spaces, steps, columns, seed, state_size):
    chunk, assignment, programs = chunk_of(kind, env_spaces, steps, columns, seed, state_size)
    assert_same(through_report(chunk, assignment, programs, range(10, 13)), chunk)


@given(
    st.lists(
        st.builds(
            Episode,
            numbers,
            st.integers(1, 2**39),
            st.integers(0, 99),
            *[st.dictionaries(names, numbers, max_size=2)] * 2,
            matches,
        ),
        max_size=3,
    ),
    st.dictionaries(names, st.tuples(numbers, st.integers(0, 99)), max_size=3),
    st.lists(names, max_size=2),
)
def test_measurements_arrive_as_they_were_sent(episodes, sums, restarts):
    chunk, assignment, programs = chunk_of("unrolls", SIMPLE)
    chunk = dataclasses.replace(chunk, episodes=episodes, sums=Sums(sums), env_restarts=restarts)
    assert_same(through_report(chunk, assignment, programs, range(10, 13)), chunk)


@pytest.mark.parametrize(
    ("sent", "asked"), [(a, b) for a in KINDS for b in KINDS if a != b and (a, b) != ("unrolls", "relabelled")]
)
def test_unrolls_of_a_kind_that_was_not_asked_for_are_refused(sent, asked):
    chunk, _, _ = chunk_of(sent, SIMPLE)
    _, assignment, programs = chunk_of(asked, SIMPLE)
    with pytest.raises(BadReport, match="it holds"):
        through_report(chunk, assignment, programs, range(10, 13))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rewards": np.full((3, 2), np.nan, np.float32)}, "rewards is not finite"),
        ({"rewards": np.zeros((3, 2))}, "rewards should be float32"),
        ({"log_probs": np.zeros((2, 3), np.float32)}, r"log_probs should be float32 \(3, 2\)"),
        ({"actions": [np.full((3, 2), 3, np.int32)]}, "action holds 3"),
        ({"discounts": np.full((3, 2), 1.5, np.float32)}, "discounts should be from 0 to 1"),
        ({"elapsed": np.full((3, 2), -1, np.float32)}, "elapsed should be from 0"),
        ({"frames": []}, "frames should be 1 arrays"),
        ({"finals": [np.zeros((99, 2), np.float32)]}, "observation should be"),
        ({"policy_versions": np.full((3, 2), 9)}, "policy_versions should all be 4"),
    ],
)
def test_a_report_that_is_not_what_was_asked_for_is_refused(change, said):
    with pytest.raises(BadReport, match=said):
        read(written(dataclasses.replace(made_up(SIMPLE), **change)))


@pytest.mark.parametrize("version", [3, 6])
def test_a_version_that_the_worker_cannot_have_had_is_refused(version):
    with pytest.raises(BadReport, match="policy_version should be 4 to 5"):
        read(written(made_up(SIMPLE), version))


@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(0, 2**32))
def test_a_mangled_report_is_refused_or_else_is_still_sound(kind, seed):
    chunk, assignment, programs = chunk_of(kind, SIMPLE)
    generator, whole = np.random.default_rng(seed), framed(chunk)
    for _ in range(40):
        data = np.frombuffer(whole, np.uint8).copy()
        data[generator.integers(len(data), size=generator.integers(1, 4))] = generator.integers(256)
        cut = generator.integers(len(data)) if generator.random() < 0.2 else None
        with contextlib.suppress(BadReport, DecodeError):
            report, attached = next(split_reports(data[:cut].tobytes() or b"?"))
            arrived = read_report(
                report, assignment, programs, lane_envs=range(10, 13), newest_version=5, attached=attached
            )
            for unrolls in arrived.unrolls:
                batch = unrolls.experience(SIMPLE)
                assert batch.observations.shape == (
                    (3, 2, 2) if unrolls.kind == "unrolls" else (len(batch.rewards), 1, 2)
                )
                assert all(np.isfinite(array).all() for array in flatten(batch))
                assert set(batch.actions.flat) <= {0, 1, 2}


@given(st.lists(st.tuples(shapes, st.sampled_from(["float32", "int64", "uint32", "bool", "float16"])), max_size=4))
def test_a_snapshot_unpacks_to_what_was_packed(kinds):
    weights = [np.random.default_rng(0).uniform(0, 9, shape).astype(dtype) for shape, dtype in kinds]
    snapshot = Snapshot.unpack(Snapshot.pack("s", 7, [f"é{i}" for i in range(len(kinds))], weights).data)
    assert (snapshot.session, snapshot.version) == ("s", 7)
    for packed, unpacked in zip(weights, snapshot.weights, strict=True):
        np.testing.assert_array_equal(unpacked, packed, strict=True)


def stacked_chunk(seed, steps=40, envs=2, depth=4, restart_chance=0.0, colours=256):
    """Returns a chunk whose observations are stacks of the last few pictures, with its assignment and programs."""
    generator = np.random.default_rng(seed)
    screens = Spaces(spaces.Box(0, 255, (depth, 16, 16), np.uint8), spaces.Discrete(2))
    unrolls = Unrolls.blank(screens, 0, steps, range(envs), 0)
    (frames,) = unrolls.frames
    frames[:] = generator.integers(colours, size=(*frames.shape[:3], 1, 1))
    for step, env in np.argwhere(generator.random((steps, envs)) >= restart_chance):
        frames[step + 1, env, :-1] = frames[step, env, 1:]
    assignment = pb.Assignment(unroll_steps=steps, envs=range(envs))
    return Chunk(unrolls=[unrolls]), assignment, blank_programs(mapping_of(screens))


@given(
    st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 3), st.integers(1, 5), st.floats(0, 1), st.integers(1, 9)
)
def test_stacked_frames_arrive_unchanged(seed, steps, envs, depth, restart_chance, colours):
    chunk, assignment, programs = stacked_chunk(seed, steps, envs, depth, restart_chance, colours)
    arrived = through_report(chunk, assignment, programs, range(envs))
    np.testing.assert_array_equal(arrived.unrolls[0].frames[0], chunk.unrolls[0].frames[0], strict=True)


def test_each_picture_of_a_frame_stack_travels_once():
    chunk, _, _ = stacked_chunk(0)
    assert len(framed(chunk)) < 0.32 * chunk.unrolls[0].frames[0].nbytes


@pytest.mark.parametrize("step", [0, 1])
def test_stacked_frames_that_do_not_add_up_are_refused(step):
    chunk, assignment, programs = stacked_chunk(0)
    report = write_report(chunk)
    is_shifted = bytearray(report.unrolls[0].frames[0].is_shifted.data)
    is_shifted[step] ^= 1
    report.unrolls[0].frames[0].is_shifted.data = bytes(is_shifted)
    with pytest.raises(BadReport, match="should be"):
        read_report(report, assignment, programs, lane_envs=range(2), newest_version=0)
