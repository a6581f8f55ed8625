import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

from tfdist.core.key_order import Reordering, fits_in_any_order
from tfdist.core.spaces import Spaces

PARTS = [("a", Box(0, 1, (2,))), ("b", Box(0, 1, (2,))), ("c", Discrete(3)), ("d", MultiDiscrete([2, 4]))]
MASK = {"c": [0, 1, 1], "d": [1, 0, 0, 0, 1, 1], "inner": {"c": [1, 0, 0], "d": [0, 1, 1, 1, 0, 0]}}


@st.composite
def shuffled_spaces(draw):
    def shuffled(parts):
        return Dict(draw(st.permutations(parts)))

    return Spaces(Tuple([Discrete(2), shuffled(PARTS)]), shuffled([*PARTS, ("inner", shuffled(PARTS))]), masked=True)


@given(shuffled_spaces(), shuffled_spaces())
def test_reordered_leaves_are_those_that_the_target_would_have_made(source, target):
    assert fits_in_any_order(source, target)
    order = Reordering(source, target)
    observation, action = source.observation.space.sample(), source.action.space.sample()
    np.testing.assert_equal(order.frame(source.frame(observation, MASK)), target.frame(observation, MASK))
    np.testing.assert_equal(order.action(source.as_sampled(action)), target.as_sampled(action))


def test_the_same_parts_under_swapped_keys_do_not_fit():
    one, other = Dict(a=Discrete(2), b=Discrete(3)), Dict(b=Discrete(2), a=Discrete(3))
    assert not fits_in_any_order(Spaces(one, one), Spaces(other, one))
    assert not fits_in_any_order(Spaces(one, one), Spaces(one, other))
