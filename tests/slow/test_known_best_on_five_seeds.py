"""Each algorithm that can learn the best policy of a tiny env finds it on its defaults, on five seeds."""

import known_best
import pytest
from known_best import learned, solves

# The replay algorithms value an action by its observation alone, so they cannot learn to mix where places look alike.
STEPS = {
    "RareLoss": {"ppo": 60_000, "impala": 100_000, "a2c": 100_000, "a3c": 100_000, "dqn": 12_000},
    "RarePrize": {"ppo": 100_000, "impala": 200_000, "a2c": 200_000, "a3c": 300_000, "dqn": 60_000},
    "OddUnits": {"ppo": 8000, "impala": 10_000, "a2c": 10_000, "a3c": 10_000, "dqn": 4000, "sac": 1800, "crossq": 800},
    "Delay": {"ppo": 12_000, "impala": 80_000, "a2c": 20_000, "a3c": 40_000, "dqn": 5000, "sac": 3000, "crossq": 1200},
    "LookAlike": {"ppo": 30_000, "impala": 60_000, "a2c": 60_000, "a3c": 60_000},
    "VaryingDiscount": {"ppo": 8000, "impala": 8000, "a2c": 8000, "a3c": 8000, "dqn": 4000, "sac": 2000, "crossq": 800},
    "UnevenTime": {"ppo": 8000, "impala": 8000, "a2c": 8000, "a3c": 8000, "dqn": 4000, "sac": 2000, "crossq": 800},
}
SEEDS = range(5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "algorithm"), [(name, algorithm) for name in STEPS for algorithm in STEPS[name]])
def test_the_defaults_find_the_best_policy(name, algorithm, seed):
    env = getattr(known_best, name)
    steps = STEPS[name][algorithm]
    settings = {"seed": seed}
    if algorithm in ("ppo", "dqn", "sac", "crossq"):  # these take enough gradient steps to gain from XLA
        settings["xla"] = None
    if steps > 50_000:  # a shorter run would not win back the time of the conversion
        settings["inference"] = "auto"
    if algorithm == "a3c":  # in lock-step it is a2c
        settings["max_policy_lag"] = None
    assert solves(learned(env, algorithm, steps, **settings).policy(), env)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("algorithm", ["sac", "crossq"])
@pytest.mark.parametrize("name", ["RareLoss", "RarePrize"])
def test_a_soft_actor_heeds_a_rare_reward_early_in_a_run_of_the_default_length(name, algorithm, seed):
    """A whole run of 200,000 steps would take half an hour."""
    env = getattr(known_best, name)
    # CrossQ first tries the ranges of the action in which it has seen no loss yet.
    steps = 22_000 if (name, algorithm) == ("RareLoss", "crossq") else 12_500
    assert solves(learned(env, algorithm, 200_000, stop_after=steps, seed=seed, xla=None).policy(), env)
