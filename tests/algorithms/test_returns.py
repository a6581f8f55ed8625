import numpy as np
import oracles
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdist import returns

number = st.floats(-3, 3, width=32)
row = st.tuples(number, number, number, number, st.booleans(), st.booleans())
fraction = st.floats(0, 1)


def linked(rewards, values, cut_values, log_ratios, terminated, truncated):
    """Within an episode, a row's next value is the next row's value."""
    next_values = np.where(terminated | truncated, cut_values, np.concatenate([values[1:], cut_values[-1:]]))
    return rewards, values, next_values, log_ratios, terminated, truncated


unrolls = st.lists(row, min_size=1, max_size=9).map(lambda rows: linked(*map(np.array, zip(*rows, strict=True))))


@given(unrolls, fraction, fraction)
def test_gae_is_the_weighted_mean_of_n_step_returns(unroll, discount, lam):
    rewards, values, next_values, _, terminated, truncated = unroll
    found = returns.gae(
        rewards, values, next_values, terminated=terminated, truncated=truncated, discount=discount, gae_lambda=lam
    )
    expected = oracles.gae(rewards, values, next_values, terminated, truncated, discount, lam)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@given(unrolls, fraction)
def test_discounted_returns_bootstrap_at_each_end_but_a_termination(unroll, discount):
    rewards, _, next_values, _, terminated, truncated = unroll
    found = returns.discounted(
        rewards, discount=discount, terminated=terminated, truncated=truncated, next_values=next_values
    )
    lengths = [len(oracles.episode_from(t, terminated, truncated)) for t in range(len(rewards))]
    expected = [oracles.n_step_return(t, n, rewards, next_values, terminated, discount) for t, n in enumerate(lengths)]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@given(unrolls, fraction, st.sampled_from([(1.0, 1.0), (2.5, 0.7)]))
def test_vtrace_matches_the_paper(unroll, discount, limits):
    rewards, values, next_values, log_ratios, terminated, truncated = unroll
    ends = {"terminated": terminated, "truncated": truncated}
    found = returns.vtrace(
        rewards, values, next_values, log_ratios, **ends, discount=discount, max_rho=limits[0], max_c=limits[1]
    )
    expected = oracles.vtrace(rewards, values, next_values, log_ratios, terminated, truncated, discount, *limits)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@given(unrolls, fraction)
def test_vtrace_is_the_on_policy_return_at_lag_0(unroll, discount):
    rewards, values, next_values, _, terminated, truncated = unroll
    ends = {"terminated": terminated, "truncated": truncated, "discount": discount}
    targets, _ = returns.vtrace(rewards, values, next_values, np.zeros_like(rewards), **ends)
    np.testing.assert_allclose(targets, returns.discounted(rewards, next_values=next_values, **ends), atol=1e-4)


def test_a_batch_of_tensors_gives_what_single_columns_of_arrays_do(tf):
    generator = np.random.default_rng(0)
    numbers, (terminated, truncated) = generator.normal(size=(3, 12, 4)), generator.random((2, 12, 4)) < 0.2
    numbers = np.array(linked(*numbers, None, terminated, truncated)[:3])
    found = returns.gae(*map(tf.constant, numbers), terminated=terminated, truncated=truncated, discount=0.9)
    assert tf.is_tensor(found)
    for b in range(4):
        expected = oracles.gae(*numbers[:, :, b], terminated[:, b], truncated[:, b], 0.9, 0.95)
        np.testing.assert_allclose(found[:, b], expected, atol=1e-4)


def test_values_with_a_stray_axis_are_refused_rather_than_broadcast():
    zeros = np.zeros((5, 5))
    with pytest.raises(ValueError, match="shape"):
        returns.gae(zeros, zeros[..., None], zeros, terminated=zeros, truncated=zeros, discount=0.9)


@given(unrolls, st.lists(fraction, min_size=9, max_size=9))
def test_each_step_may_have_its_own_discount(unroll, discounts):
    rewards, values, next_values, log_ratios, terminated, truncated = unroll
    discounts = np.array(discounts[: len(rewards)])
    ends = {"terminated": terminated, "truncated": truncated, "discount": discounts}
    expected = oracles.gae(rewards, values, next_values, terminated, truncated, discounts, 1.0)
    np.testing.assert_allclose(returns.gae(rewards, values, next_values, **ends, gae_lambda=1), expected, atol=1e-4)
    found = returns.discounted(rewards, next_values=next_values, **ends)
    np.testing.assert_allclose(found, expected + values, atol=1e-4)
    expected = oracles.vtrace(rewards, values, next_values, log_ratios, terminated, truncated, discounts, 1, 1)
    np.testing.assert_allclose(returns.vtrace(rewards, values, next_values, log_ratios, **ends), expected, atol=1e-3)


def test_discounts_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="the rewards' shape"):
        returns.discounted(np.ones((3, 3)), discount=np.ones(3))
