"""A policy that was trained with masks never acts without one, unless its masks were optional."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from stored_policies import FEATURES, sample, store, write_policy

import tfdist
from tfdist.config.loading import load_config
from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint

ONE, BATCH = np.zeros(3, np.float32), np.zeros((2, 3), np.float32)
CALLS = {
    "act": lambda policy: policy.act(ONE),
    "actor": lambda policy: policy.actor().act(ONE),
    "act_batch": lambda policy: policy.act_batch(BATCH),
    "probabilities": lambda policy: policy.probabilities(BATCH),
    "log_prob": lambda policy: policy.log_prob(BATCH, [0, 1]),
}


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    path = tmp_path_factory.mktemp("masked") / "policy.zip"
    store(path, FEATURES, Discrete(4), masked=True, model={"hidden": [4]})
    return tfdist.load_policy(path)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_without_the_mask_is_refused(masked, call):
    with pytest.raises(tfdist.ConfigError, match=r"trained with action masks.*Pass mask"):
        CALLS[call](masked)


def test_a_batch_in_which_one_mask_is_missing_is_refused(masked):
    with pytest.raises(tfdist.ConfigError, match="trained with action masks"):
        masked.act_batch(BATCH, masks=[[1, 0, 0, 0], None])


def test_values_need_no_mask(masked):
    assert masked.values(BATCH).shape == (2,)


def test_a_mask_inside_the_observation_is_enough(tmp_path):
    space = Dict({"x": Box(-1, 1, (1,)), "action_mask": MultiBinary(4)})
    policy = store(tmp_path / "policy.zip", space, Discrete(4), masked=True, model={"hidden": [4]}).policy()
    observation = {**sample(space, 1)[0][0], "action_mask": np.int8([0, 0, 1, 0])}
    assert policy.act(observation) == 2
    assert policy.act_batch([observation]).tolist() == [2]


def test_a_live_agents_policy_acts_without_a_mask(tf, tmp_path):
    from tfdist.policy.network import Network
    from tfdist.policy.tracing import trace_policy

    config = load_config({"observation_space": FEATURES, "action_space": Discrete(4), "model": {"hidden": [4]}})
    network = Network(Blueprint.of(config, Spaces.live(config.observation_space, config.action_space)))
    snapshot = network.snapshot("", 0)
    write_policy(tmp_path / "live.zip", trace_policy(network, snapshot.weights, "tensorflow", print), snapshot)
    policy = tfdist.load_policy(tmp_path / "live.zip")
    assert policy.act(ONE) == policy.act(ONE, mask=[1, 1, 1, 1]) == policy.act_batch(BATCH)[0]
