"""The check that two forms of a policy give the same outputs."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.comparing import CLOSE, LOOSE, STRICT, act_alike, outputs_agree, random_observations

OUTPUTS = [np.random.default_rng(0).normal(size=(40, 30)), np.arange(40) % 3]


def with_other_actions(rows):
    return [OUTPUTS[0], OUTPUTS[1] + (np.arange(40) < rows)]


@pytest.mark.parametrize(("tolerance", "rows"), [(STRICT, 0), (CLOSE, 4), (LOOSE, 10)])
def test_only_a_tolerated_share_of_the_rows_may_differ(tolerance, rows):
    assert outputs_agree(OUTPUTS, with_other_actions(rows), tolerance)
    assert not outputs_agree(OUTPUTS, with_other_actions(rows + 1), tolerance)


@pytest.mark.parametrize("tolerance", [STRICT, CLOSE, LOOSE])
@pytest.mark.parametrize("error", [1, np.nan, np.inf])
def test_one_wrong_number_in_each_wide_row_is_a_difference(tolerance, error):
    wrong = OUTPUTS[0].copy()
    wrong[:, 7] += error
    assert not outputs_agree(OUTPUTS, [wrong, OUTPUTS[1]], tolerance)


def test_outputs_of_another_shape_differ():
    assert not outputs_agree(OUTPUTS, [OUTPUTS[0], OUTPUTS[1][:, None]], LOOSE)


def test_equal_infinities_agree():
    assert outputs_agree([np.array([-np.inf, 1])], [np.array([-np.inf, 1])], CLOSE)


@pytest.mark.parametrize("whole_range", [False, True])
def test_random_observations_are_members_of_their_space(whole_range):
    space = Dict(
        pixels=Box(0, 255, (2, 2), np.uint8),
        counts=Box(-np.inf, np.inf, (2,), np.int64),
        flags=Box(0, 1, (2,), bool),
        price=Box(3, 4, ()),
        day=Discrete(7, start=1),
        dials=MultiDiscrete([[2, 3]], start=[[-1, 5]]),
        bits=MultiBinary(2),
    )
    spaces = Spaces(space, Discrete(2))
    arrays = random_observations(spaces, 50, np.random.default_rng(0), whole_range=whole_range)
    for leaf, array in zip(spaces.observation.leaves, arrays, strict=True):
        assert all(np.asarray(row, leaf.space.dtype) in leaf.space for row in array), leaf.name
    assert (spaces.observation.nest(arrays)["pixels"].max() > 200) == whole_range


@pytest.mark.parametrize(("divisor", "expected"), [(255.01, True), (25, False)])
def test_models_act_alike_only_if_they_scale_their_inputs_alike(tf, divisor, expected):
    from tfdist.policy.network import Network
    from tfdist.policy.tracing import trace_policy

    class Scaled(tf.Module):
        def __init__(self, divisor):
            self.divisor = divisor
            self.kernel = tf.Variable([[1.0, -1.0], [-1.0, 1.0]])

        def __call__(self, pixels):
            return tf.cast(pixels, tf.float32) / self.divisor @ self.kernel

    spaces = Spaces(Box(0, 255, (2,), np.uint8), Discrete(2))
    networks = [Network(Blueprint(spaces, Scaled(number))) for number in (255, divisor)]
    snapshot = networks[0].snapshot("", 0)
    old, new = (trace_policy(network, snapshot.weights, "tensorflow", print) for network in networks)
    assert act_alike(old, new, snapshot) == expected


def test_a_box_that_lies_far_from_0_is_compared_on_many_values():
    spaces = Spaces(Box(np.float32([300, -9000]), np.float32([350, -4000])), Discrete(2))
    (array,) = random_observations(spaces, 50, np.random.default_rng(0))
    assert (array.std(axis=0) > 10).all()
