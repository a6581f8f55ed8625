"""With `elapsed`, every algorithm discounts by the time that each step took."""

import gymnasium
import known_best
import numpy as np
import oracles
import pytest
from gymnasium.spaces import Box, Discrete
from in_process import QUICK, Training
from known_best import learned, solves

import tfdist
from tfdist.algorithms.returns import discount_over


class Clock(gymnasium.Env):
    """Pays at random. Its steps take uneven time, and it has a discount of its own too."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        draw = self.np_random
        info = {"dt": self.unit * draw.choice([0, 0.5, 1, 7]), "timestep.discount": draw.choice([0.8, 1])}
        return np.float32([draw.uniform(-1, 1)]), draw.normal(), draw.random() < 0.1, draw.random() < 0.1, info


def frozen_run(name, **settings):
    """Returns a run whose update changes no weight, so that its losses are those of the network that sampled."""
    algorithm = {"name": name, "batch_steps": 32, "unroll_steps": 32, "discount": 0.9, "learning_rate": 0}
    algorithm |= {"normalize_rewards": False, "normalize_observations": False}
    return Training(Clock, elapsed="dt", algorithm=algorithm | settings, model={"hidden": []})


def as_the_oracles_take_it(run, batch):
    values, next_values = (run.network(x).value.numpy()[:, 0] for x in (batch.observations, batch.next_observations))
    discounts = [0.9 ** float(time) * own for time, own in zip(batch.elapsed[:, 0], batch.discounts[:, 0], strict=True)]
    assert set(batch.elapsed.flat) == {0, 0.5, 1, 7}
    return (batch.rewards[:, 0], values, next_values), (batch.terminated[:, 0], batch.truncated[:, 0], discounts)


@pytest.mark.parametrize("name", ["ppo", "a2c"])
def test_the_value_loss_is_that_of_the_oracles_advantages(name):
    run = frozen_run(name, gae_lambda=0.7, **({"epochs": 1} if name == "ppo" else {}))
    batch = (run if name == "ppo" else frozen_run("ppo")).batch()
    numbers, ends = as_the_oracles_take_it(run, batch)
    expected = 0.5 * np.mean(oracles.gae(*numbers, *ends, 0.7) ** 2)
    assert float(run.algorithm.update(batch, 0)["value_loss"]) == pytest.approx(expected, rel=1e-4)


def test_impalas_value_loss_is_that_of_the_oracles_targets():
    run = frozen_run("impala", trace_lambda=1)
    batch = run.batch()
    batch.log_probs[:, 0] -= (log_ratios := np.random.normal(size=32))
    numbers, ends = as_the_oracles_take_it(run, batch)
    targets, _ = oracles.vtrace(*numbers, log_ratios, *ends, 1, 1)
    assert run.update(batch)["value_loss"] == pytest.approx(0.5 * np.mean((targets - numbers[1]) ** 2), rel=1e-4)


@pytest.mark.parametrize(
    ("discount", "time", "expected"), [(0, 0, 1), (0, 2, 0), (1, 3e38, 1), (0.5, 3e38, 0), (1 - 1e-9, 1e9, 1 / np.e)]
)
def test_an_extreme_discount_or_time_gives_the_exact_power(discount, time, expected, tf):
    for elapsed in (np.float32([time]), tf.constant([time], tf.float32)):
        assert float(discount_over(elapsed, discount)[0]) == pytest.approx(expected, rel=1e-5)


def test_rewards_are_scaled_by_returns_that_are_discounted_by_time():
    run = frozen_run("ppo", normalize_rewards=True)
    batch = run.batch()
    (rewards, _, _), (terminated, truncated, discounts) = as_the_oracles_take_it(run, batch)
    rewards[:] = np.sign(rewards)
    sums = [rewards[0]]
    for t in range(31):
        sums.append(rewards[t + 1] + discounts[t] * sums[-1] * (not terminated[t] and not truncated[t]))
    np.testing.assert_allclose(run.algorithm.scaled_rewards(batch)[:, 0], rewards / np.std(sums), rtol=1e-4)


def test_a_long_wait_is_avoided_where_a_short_one_is_worth_it():
    assert solves(learned(known_best.UnevenTime, "a2c", 6_000).policy(), known_best.UnevenTime)


def test_a_resume_with_another_discount_applies_it_to_the_stored_steps(tmp_path):
    algorithm = {"name": "dqn", "batch_steps": 32}
    settings = {"elapsed": "minutes", "directory": tmp_path, "model": {"hidden": []}}
    tfdist.train(env=known_best.UnevenTime, algorithm=algorithm, steps=64, evaluation=False, **QUICK, **settings)
    run = Training(known_best.UnevenTime, algorithm=algorithm | {"discount": 0.999, "n_steps": 1}, **settings)
    slots = np.flatnonzero(run.algorithm.replay.state()["priority"])
    drawn = run.algorithm.minibatches(slots, None, None)
    np.testing.assert_allclose(np.unique(drawn["discounts"]), [0, 0.999**160, 0.999**10], rtol=1e-6)


def test_a_resume_cannot_add_times_to_a_replay_that_has_none(tmp_path):
    settings = {"env": Clock, "algorithm": {"name": "dqn", "batch_steps": 32}, "directory": tmp_path, **QUICK}
    tfdist.train(steps=32, evaluation=False, model={"hidden": []}, **settings)
    with pytest.raises(tfdist.ConfigError, match=r"elapsed: .*warm_start"):
        tfdist.train(steps=64, elapsed="dt", **settings)


def test_a_unit_of_time_that_blinds_the_default_discount_is_named():
    algorithm = {"name": "a2c", "batch_steps": 32}
    run = Training(Clock, elapsed="dt", env_kwargs={"unit": 1000}, algorithm=algorithm, model={"hidden": []})
    (warning,) = [text for text in run.train(2).warnings if text.startswith("elapsed")]
    assert "set algorithm.discount=0.99999" in warning
