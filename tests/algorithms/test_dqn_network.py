"""DQN's default network, in a new run and in one that an earlier release began."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from tfdist.config.algorithms import DQNSettings
from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint


def network_of(**blueprint):
    from tfdist.algorithms.dqn import EpsilonGreedy

    return EpsilonGreedy(Blueprint(Spaces(Box(-np.inf, np.inf, (3,)), Discrete(2)), **blueprint), DQNSettings())


def test_q_values_stay_bounded_far_from_any_observation(tf):
    far, farther = network_of().q_values(np.float32([[1e3, -2e3, 5e2], [1e6, -2e6, 5e5]])).numpy()
    np.testing.assert_allclose(farther, far, rtol=1e-3)


@pytest.mark.parametrize("revision", [1, 2, 3])
def test_an_earlier_run_keeps_its_plain_wide_layers(revision, tf):
    shapes = [tuple(variable.shape) for variable in network_of(revision=revision).trainable_variables]
    assert shapes == [(3, 256), (256,), (256, 256), (256,), (256, 2), (2,), (256, 1), (1,)]
