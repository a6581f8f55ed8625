import contextlib
import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.cluster.wire.reports import read_report, write_report
from tfdist.core.chunk import Unrolls
from tfdist.core.experience import flatten
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.policy.program import Graph, Program
from tfdist.sampling.sampler import Sample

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


def made_up(env_spaces, steps=3, columns=2, seed=0):
    generator, shape = np.random.default_rng(seed), (steps, columns)
    terminated, truncated = generator.random((2, *shape)) < 0.3
    env_spaces.observation.space.seed(seed)

    def frames(*leading):
        drawn = [env_spaces.frame(env_spaces.observation.space.sample(), None) for _ in range(np.prod(leading))]
        specs = enumerate(env_spaces.frame_specs)
        return [np.array([frame[i] for frame in drawn], s.dtype).reshape(*leading, *s.shape) for i, s in specs]

    return Unrolls(
        frames=frames(steps + 1, columns),
        finals=frames(int((terminated | truncated).sum())),
        actions=[spec.zeros(*shape) for spec in env_spaces.action_specs],
        rewards=generator.normal(size=shape).astype(np.float32),
        terminated=terminated,
        truncated=truncated,
        log_probs=-generator.random(shape, np.float32),
        policy_versions=np.full(shape, 4),
        discounts=generator.random(shape, np.float32) if seed % 2 else np.ones(shape, np.float32),
        initial_state=None,
        env_indices=np.arange(columns),
    )


def read(data, env_spaces=SIMPLE, steps=3, columns=2):
    program = Program(env_spaces, (), 0, Graph(b"", 0, 0, ()))
    assignment = pb.Assignment(policy_version=4, unroll_steps=steps)
    report = pb.ReportRequest.FromString(data)
    return read_report(report, assignment, program, env_indices=range(columns), newest_version=5)


def written(unrolls, version=4):
    return write_report(Sample([unrolls]), version).SerializeToString()


@given(any_spaces, st.integers(1, 4), st.integers(1, 3), st.integers(0, 99))
def test_unrolls_of_any_space_arrive_as_they_were_sent(env_spaces, steps, columns, seed):
    unrolls = made_up(env_spaces, steps, columns, seed)
    (arrived,) = read(written(unrolls), Spaces.from_json(env_spaces.to_json()), steps, columns).experience
    for sent, got in zip(flatten(unrolls.experience(env_spaces)), flatten(arrived), strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"rewards": np.full((3, 2), np.nan, np.float32)}, "rewards is not finite"),
        ({"rewards": np.zeros((3, 2))}, "rewards should be float32"),
        ({"log_probs": np.zeros((2, 3), np.float32)}, r"log_probs should be float32 \(3, 2\)"),
        ({"actions": [np.full((3, 2), 3, np.int32)]}, "action holds 3"),
        ({"discounts": np.full((3, 2), 1.5, np.float32)}, "discounts should be from 0 to 1"),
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


@given(st.integers(0, 2**32))
def test_a_mangled_report_is_refused_or_else_is_still_sound(seed):
    from google.protobuf.message import DecodeError

    generator, whole = np.random.default_rng(seed), written(made_up(SIMPLE))
    for _ in range(40):
        data = np.frombuffer(whole, np.uint8).copy()
        data[generator.integers(len(data), size=generator.integers(1, 4))] = generator.integers(256)
        cut = generator.integers(len(data)) if generator.random() < 0.2 else None
        with contextlib.suppress(BadReport, DecodeError):
            (batch,) = read(data[:cut].tobytes()).experience
            assert batch.observations.shape == (3, 2, 2)
            assert all(np.isfinite(array).all() for array in flatten(batch))
            assert set(batch.actions.flat) <= {0, 1, 2}


@given(st.lists(st.tuples(shapes, st.sampled_from(["float32", "int64", "uint32", "bool", "float16"])), max_size=4))
def test_a_snapshot_unpacks_to_what_was_packed(kinds):
    weights = [np.random.default_rng(0).uniform(0, 9, shape).astype(dtype) for shape, dtype in kinds]
    snapshot = Snapshot.unpack(Snapshot.pack("s", 7, [f"é{i}" for i in range(len(kinds))], weights).data)
    assert (snapshot.session, snapshot.version) == ("s", 7)
    for packed, unpacked in zip(weights, snapshot.weights, strict=True):
        np.testing.assert_array_equal(unpacked, packed, strict=True)
