"""The batched calls of `Policy`, against single calls, the learner's distribution, sampling and integration."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete, Tuple
from processes import ROOT
from stored_policies import (
    FEATURES,
    NESTED_ACTIONS,
    NESTED_OBSERVATIONS,
    TORQUES,
    assert_same_actions,
    random_masks,
    sample,
    store,
)

import tfdist
from tfdist.policy.program import Program


def load(tmp_path_factory, *arguments, **settings):
    path = tmp_path_factory.mktemp("policy") / "policy.zip"
    run = store(path, *arguments, **{"model": {"hidden": [16]}, **settings})
    return tfdist.load_policy(path), run


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    return load(tmp_path_factory, NESTED_OBSERVATIONS, NESTED_ACTIONS, masked=True)


@pytest.fixture(scope="module")
def dqn(tmp_path_factory):
    return load(tmp_path_factory, FEATURES, Discrete(4), "dqn", masked=True)


@pytest.fixture(scope="module")
def sac(tmp_path_factory):
    return load(tmp_path_factory, FEATURES, TORQUES, "sac")


def test_act_batch_gives_the_actions_of_act_for_each_form_of_batch(nested):
    policy, (singles, batch), masks = nested[0], sample(NESTED_OBSERVATIONS, 200), random_masks(200, 4, 2, 3)
    expected = [policy.act(observation, mask=mask) for observation, mask in zip(singles, masks, strict=True)]
    nested_masks = {"item": masks[:, :4], "dials": (masks[:, 4:6], masks[:, 6:])}
    for observations, given in ((batch, masks), (singles, masks.tolist()), (batch, nested_masks)):
        actions = policy.act_batch(observations, masks=given)
        assert_same_actions(NESTED_ACTIONS, actions, expected)
    assert (actions["amount"].dtype, actions["item"].dtype) == (np.float64, np.int64)


def test_log_prob_is_the_learners(nested):
    (policy, run), (_, batch), masks = nested, sample(NESTED_OBSERVATIONS, 200), random_masks(200, 4, 2, 3)
    actions, outputs = policy.act_batch(batch, masks=masks, deterministic=False), run.network(batch)
    expected = run.network.distribution(outputs, masks).log_prob({**actions, "item": actions["item"] - 10})
    np.testing.assert_allclose(policy.log_prob(batch, actions, masks=masks), expected, atol=1e-4)


def test_values_are_the_learners(nested):
    (policy, run), (_, batch) = nested, sample(NESTED_OBSERVATIONS, 200)
    np.testing.assert_allclose(policy.values(batch), run.network(batch).value, atol=1e-5)


def test_probabilities_are_the_frequencies_of_sampled_actions(nested):
    policy, singles = nested[0], sample(NESTED_OBSERVATIONS, 1)[0]
    mask = np.array([[1, 0, 1, 1, 1, 1, 1, 1, 0]])
    found = policy.probabilities(singles, masks=mask)
    drawn = policy.act_batch(singles * 20_000, masks=mask.repeat(20_000, 0), deterministic=False)
    dials = np.hstack([np.eye(2)[drawn["dials"][:, 0]], np.eye(3)[drawn["dials"][:, 1]]])
    for key, events in {"item": np.eye(4)[drawn["item"] - 10], "dials": dials, "flags": drawn["flags"]}.items():
        np.testing.assert_allclose(found[key][0], events.mean(0), atol=0.02)
    assert (found["item"][0, 1], found["dials"][0, 4], found["amount"]) == (0, 0, None)


def test_dqns_values_are_its_q_values(dqn):
    (policy, run), (_, batch) = dqn, sample(FEATURES, 50)
    np.testing.assert_allclose(policy.values(batch), run.network.q_values(batch), atol=1e-5)


def test_dqns_probabilities_are_epsilon_greedy(dqn):
    policy, (_, batch), masks = dqn[0], sample(FEATURES, 50), random_masks(50, 4)
    expected = 0.3 * masks / masks.sum(1, keepdims=True) + 0.7 * np.eye(4)[policy.act_batch(batch, masks=masks)]
    np.testing.assert_allclose(policy.probabilities(batch, masks=masks), expected, atol=1e-6)
    log_probs = policy.log_prob(batch, np.zeros(50, int), masks=masks)
    np.testing.assert_allclose(np.exp(log_probs), expected[:, 0], atol=1e-6)
    assert np.isneginf(log_probs).tolist() == (~masks[:, 0]).tolist()


def test_sacs_density_is_that_of_its_samples(sac):
    policy, observation = sac[0], np.float32([[40, 50, 60]])
    steps = (np.arange(300) + 0.5) / 300
    grid = np.stack(np.meshgrid(-2 + 4 * steps, 1 + 3 * steps), -1).reshape(-1, 2)
    masses = np.exp(policy.log_prob(observation.repeat(len(grid), 0), grid)) * 12 / len(grid)
    drawn = policy.act_batch(observation.repeat(40_000, 0), deterministic=False)
    assert masses.sum() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(masses @ np.hstack([grid, grid**2]), np.hstack([drawn, drawn**2]).mean(0), 0.02, 0.04)
    on_a_bound, outside = policy.log_prob(observation.repeat(2, 0), [[2, 3], [2.1, 3]])
    assert (np.isfinite(on_a_bound), outside) == (True, -np.inf)


def test_what_a_policy_lacks_is_refused_with_what_it_has(sac):
    with pytest.raises(tfdist.ConfigError, match=r"no values.*log_prob work"):
        sac[0].values(np.zeros((1, 3)))
    with pytest.raises(tfdist.ConfigError, match=r"continuous.*use log_prob"):
        sac[0].probabilities(np.zeros((1, 3)))
    with pytest.raises(tfdist.ConfigError, match="trained without action masks"):
        sac[0].act_batch(np.zeros((1, 3)), masks=[[1]])


@pytest.mark.parametrize(
    ("observations", "actions", "masks", "message"),
    [
        (np.zeros(3), [0], None, r"shape \(N, 3\).*has shape \(3,\). For a single one"),
        (np.zeros((0, 3)), [], None, "N at least 1"),
        ([[0, 0, 0], [0]], [0, 0], None, "rows differ"),
        ([[0, 0, np.nan]], [0], None, "not finite"),
        (np.zeros((2, 3)), [0], np.ones((2, 4)), "2 observations, but 1 actions"),
        (np.zeros((1, 3)), [4], np.ones((1, 4)), "holds 4, which is outside Discrete"),
        (np.zeros((1, 3)), [0.5], np.ones((1, 4)), "whole numbers"),
        (np.zeros((2, 3)), [0, 0], np.ones((3, 4)), "2 observations, but 3 masks"),
        (np.zeros((4, 3)), [0] * 4, [1, 1, 1, 1], r"shape \(N, 4\)"),
        (np.zeros((1, 3)), [0], np.zeros((1, 4)), "allows no action"),
    ],
)
def test_a_bad_batch_is_refused(dqn, observations, actions, masks, message):
    with pytest.raises(tfdist.ConfigError, match=message):
        dqn[0].log_prob(observations, actions, masks=masks)


def test_a_checkpoint_of_the_first_release_acts_in_batches():
    policy = tfdist.load_policy(ROOT / "tests/released/format-1/sac")
    singles, batch = sample(policy.observation_space, 20)
    actions = policy.act_batch(batch)
    assert_same_actions(policy.action_space, actions, [policy.act(observation) for observation in singles])


def test_a_checkpoint_of_the_first_release_says_what_it_cannot_do():
    policy = tfdist.load_policy(ROOT / "tests/released/format-1/sac")
    with pytest.raises(tfdist.ConfigError, match=r"log_prob needs a graph.*act_batch work.*load_model"):
        policy.log_prob(sample(policy.observation_space, 2)[1], sample(policy.action_space, 2)[1])


@pytest.mark.parametrize("method", ["act_batch", "probabilities", "values"])
def test_a_recurrent_policy_is_refused_by_name(method):
    with pytest.raises(tfdist.ConfigError, match=f"recurrent, and {method} takes no state.*actor"):
        getattr(tfdist.load_policy(ROOT / "tests/released/format-1/ppo"), method)(np.zeros((1, 4)))


def test_only_the_acting_graph_is_sent_to_other_processes(dqn):
    files = dqn[1].program.to_files()
    assert sorted(files) == ["graph.json", "graph.pb", "graph.tflite", "program.json"]
    assert Program.from_files(files).outputs_graph is None


def test_rows_of_a_tuple_space_are_never_read_as_its_parts(tmp_path_factory):
    policy = load(tmp_path_factory, Tuple([Discrete(9)] * 3), Discrete(2), "ppo")[0]
    rows = [(1, 2, 3), (4, 5, 6), (7, 8, 0)]
    np.testing.assert_array_equal(policy.values(np.array(rows)), policy.values(rows))
    np.testing.assert_array_equal(policy.values(tuple(np.transpose(rows))), policy.values(rows))
    with pytest.raises(tfdist.ConfigError, match="a list could hold its rows or its parts"):
        policy.values(np.array(rows).tolist())
