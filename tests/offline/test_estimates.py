"""A policy's value, from another's log."""

import contextlib
import tracemalloc

import numpy as np
import pytest
from bandits import bandit, coverage, estimate
from estimators.bandits import ips

import tfdist
from tfdist.offline.estimation import DoublyRobust, Logged, RewardModel


def inverse_propensity(log, rewards):
    """By Vowpal Wabbit's estimators."""
    oracle, logged = ips.Estimator(), log.logged
    for chance, reward, shares, action in zip(log.chances, rewards, logged.shares, logged.actions, strict=True):
        oracle.add_example(chance, reward, shares[action])
    return oracle.get()


def test_the_estimate_is_the_models_value_plus_an_independent_ips_of_the_models_errors_in_any_chunks():
    log = bandit(np.random.default_rng(0), 900)
    logged, predicted = log.logged, RewardModel(log.logged).predict(log.logged)
    assert estimate(logged, 0 * predicted).estimate == pytest.approx(inverse_propensity(log, logged.rewards))
    errors = logged.rewards - predicted[logged.numbers, logged.actions]
    expected = predicted[logged.shares == 1].mean() + inverse_propensity(log, errors)
    chunked = DoublyRobust()
    for part in (slice(0, 100), slice(100, None)):
        chunked.add(Logged(*(array[part] for array in logged)), predicted[part])
    assert vars(chunked.result()) == pytest.approx(vars(estimate(logged)))
    assert (chunked.result().estimate, chunked.result().logged_mean) == pytest.approx((expected, logged.rewards.mean()))


def test_no_reward_predicts_itself():
    logged = bandit(np.random.default_rng(0), 2000).logged
    flipped = logged._replace(rewards=np.where(logged.numbers == 7, 1 - logged.rewards, logged.rewards))
    before, after = (RewardModel(one).predict(logged) for one in (logged, flipped))
    np.testing.assert_allclose(before[7], after[7], atol=1e-9)
    assert np.abs(before[8] - after[8]).max() > 1e-6


def test_the_model_narrows_the_interval():
    logged = bandit(np.random.default_rng(0), 2000).logged
    with_model, without = estimate(logged), estimate(logged, np.zeros(logged.shares.shape))
    assert with_model.high - with_model.low < 0.85 * (without.high - without.low)


@pytest.mark.parametrize("missing_ones_were", [0, 1])
def test_the_interval_covers_whatever_the_missing_rewards_were(missing_ones_were):
    log = bandit(np.random.default_rng(0), 20_000)
    is_missing = (log.logged.rewards == missing_ones_were) & (log.logged.numbers % 2 == 0)
    found = estimate(log.logged._replace(rewards=log.logged.rewards * ~is_missing, is_guessed=is_missing))
    assert found.low < log.value < found.high


@pytest.mark.parametrize("usual", [0, 1])
def test_the_interval_stays_within_what_rewards_can_be(usual):
    logged = bandit(np.random.default_rng(0), 600).logged
    found = estimate(logged._replace(rewards=np.where(logged.numbers < 4, 1.0 - usual, usual)))
    assert 0 <= found.low <= found.estimate <= found.high <= 1


def test_a_policy_that_happened_never_to_fail_still_gets_room_for_that():
    actions, shares = 1 * (np.arange(170) < 6), np.tile([1.0, 0.0], (170, 1))
    weights = (1 - actions) * 170 / 164
    found = estimate(
        Logged(np.arange(170), np.zeros((170, 1)), actions, 1.0 - actions, weights, shares, shares, actions < 0)
    )
    assert found.low == pytest.approx(0.05 ** (1 / 164), abs=0.003), "the exact binomial bound"


def test_a_shortfall_that_a_few_rare_decisions_could_make_up_only_widens_the_interval():
    logged = bandit(np.random.default_rng(0), 1000).logged._replace(weights=np.full(1000, 0.93))
    narrow, wide = estimate(logged._replace(weights=np.ones(1000))), estimate(logged, possible_weight=50)
    assert wide.high - wide.low > 1.5 * (narrow.high - narrow.low)
    with pytest.raises(tfdist.ConfigError, match="never takes"):
        estimate(logged, possible_weight=5)


@pytest.mark.parametrize("logs", [150, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("count", "sharpness"), [(500, 0.3), (2000, 2)])
def test_the_interval_covers_the_truth_narrowly(logs, count, sharpness):
    covered, width = coverage(logs, count, sharpness)
    print(f"{covered:.1%} covered, {width:.2f} deviations wide")
    assert covered >= 0.93
    assert width < 6


@pytest.mark.parametrize(
    ("count", "factor", "said"),
    [
        (40, 1, "decisions are worth"),
        (9000, 0.6, "ones that the log never takes"),
        (9000, 4, "probabilities are too small"),
    ],
)
def test_a_log_that_cannot_answer_says_so(count, factor, said):
    logged = bandit(np.random.default_rng(0), count).logged
    with pytest.raises(tfdist.ConfigError, match=f"the log cannot say .*{said}"):
        estimate(logged._replace(weights=factor * logged.weights))


@pytest.mark.parametrize(("count", "wrong_share"), [(150, 0.05), (150, 0.1), (400, 0.05)])
def test_the_interval_holds_when_a_good_policy_seldom_explored(count, wrong_share):
    """The log's rewards then hardly vary, and it may hold none of the mistakes of the policy that is scored."""
    generator, chances, covered = np.random.default_rng(0), np.array([58, 1, 1]) / 60, []
    for _ in range(300):
        actions, wanted = generator.choice(3, count, p=chances), 1 * (generator.random(count) < wrong_share)
        rewards = (actions == 0) * (generator.random(count) < 0.99)
        weights, shares = (actions == wanted) / chances[actions], np.eye(3)[wanted]
        logged = Logged(
            np.arange(count), np.zeros((count, 1)), actions, 1.0 * rewards, weights, shares, shares, actions < 0
        )
        with contextlib.suppress(tfdist.ConfigError):
            found = estimate(logged, np.ones((count, 3)), possible_weight=60)
            covered.append(found.low < 0.99 * (1 - wrong_share) < found.high)
    assert len(covered) > 200, "the rest are refused"
    print(f"{np.mean(covered):.1%} covered")
    assert np.mean(covered) >= 0.93


def test_the_interval_of_the_gain_covers_the_true_gain():
    generator = np.random.default_rng(0)
    large = bandit(generator, 300_000, sharpness=0.3)
    truth = large.value - large.logged.rewards.mean()
    found = [estimate(bandit(generator, 1000, sharpness=0.3).logged) for _ in range(100)]
    assert np.mean([one.gain_low <= truth <= one.gain_high for one in found]) >= 0.93
    assert np.mean([one.gain_high - one.gain_low for one in found]) < 6 * np.std([one.gain for one in found])
    assert found[0].gain == pytest.approx(found[0].estimate - found[0].logged_mean)


def test_a_policy_that_acts_as_the_log_did_is_known_to_gain_nothing():
    logged = bandit(np.random.default_rng(0), 2000).logged
    found = estimate(logged._replace(weights=np.ones(2000), shares=np.eye(4)[logged.actions]))
    assert found.gain_low < 0 < found.gain_high < (found.high - found.estimate) / 4


def test_the_model_stays_small_for_thousands_of_actions(monkeypatch):
    monkeypatch.setattr("tfdist.offline.estimation._MOST_FEATURES", 64)
    actions = np.arange(50) * 50
    shares = 1.0 * (actions[:, None] == np.arange(2500))
    logged = Logged(np.arange(50), np.zeros((50, 1)), actions, np.ones(50), np.ones(50), shares, shares, actions < 0)
    tracemalloc.start()
    predicted = RewardModel(logged).predict(logged)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(predicted, np.ones((50, 2500)))
    assert peak < 2**24
