"""On its defaults, an algorithm finds the best policy of a tiny env. The slow tier has every pair, on five seeds."""

import known_best
import numpy as np
import pytest
from in_process import Training
from known_best import learned, solves

from tfdist.config.loading import load_config
from tfdist.training.setup import with_training_defaults


@pytest.mark.parametrize(
    ("env", "algorithm", "steps"),
    [
        (known_best.RareLoss, "ppo", 40_000),
        (known_best.OddUnits, "ppo", 6_000),
        (known_best.VaryingDiscount, "ppo", 6_000),
        pytest.param(known_best.VaryingDiscount, "impala", 6_000, marks=pytest.mark.slow),
        pytest.param(known_best.VaryingDiscount, "a2c", 6_000, marks=pytest.mark.slow),
        (known_best.OddUnits, "dqn", 4_000),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_defaults_find_the_best_policy(env, algorithm, steps):
    assert solves(learned(env, algorithm, steps).policy(), env)


class InCents(known_best.VaryingDiscount):
    def step(self, action):
        step = super().step(action)
        return step._replace(reward=100 * step.reward)


def test_q_values_are_in_the_envs_units_under_its_own_discount():
    values = learned(InCents, "dqn", 5_000).policy().values(np.float32([[-1], [1]]))
    np.testing.assert_allclose(values, [[100, 0.99 * 0.2 * 200], [100, 0.99 * 0.9 * 200]], atol=8)


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_an_extra_loss_gets_rewards_in_the_envs_units(name, tf):
    def largest_reward(batch, outputs):
        return {"largest": tf.reduce_max(batch.rewards)}

    sizes = {"learning_starts": 0} if name == "dqn" else {}
    algorithm = {"name": name, "batch_steps": 256, "extra_loss": largest_reward, **sizes}
    run = Training(InCents, algorithm=algorithm, model={"hidden": []})
    assert run.train(1).update(run.batch())["loss/largest"] == pytest.approx(200)


@pytest.mark.parametrize(
    ("algorithm", "steps", "expected"),
    [
        ("sac", 20_000, 1000),
        ("crossq", 1000, 200),
        ("crossq", 8000, 800),
        ("crossq", 50_000, 1500),
        ("crossq", 100_000, 5000),
        ("sac", None, 10_000),
        ({"name": "sac", "learning_starts": 7}, None, 7),
    ],
)
def test_a_long_run_of_a_soft_actor_explores_for_longer_before_it_learns(algorithm, steps, expected):
    config = load_config({"env": "Pendulum-v1", "algorithm": algorithm, "steps": steps})
    assert with_training_defaults(config).algorithm.learning_starts == expected


LIVE = {"observation_space": {"type": "Discrete", "n": 2}, "action_space": {"type": "Discrete", "n": 2}}


@pytest.mark.parametrize(
    ("settings", "own", "expected"),
    [
        ({"env": "X"}, {}, 8),
        ({"env": "X", "choose": "jobs"}, {}, 3),
        ({"env": "X", "choose": "jobs"}, {"n_steps": 5}, 5),
        (LIVE, {}, 3),
    ],
)
def test_dqn_has_shorter_returns_for_live_agents_or_items(settings, own, expected):
    algorithm = with_training_defaults(load_config({**settings, "algorithm": {"name": "dqn", **own}})).algorithm
    assert algorithm.n_steps == expected
