"""Each algorithm that can express the best policy of a tiny env finds it on its defaults, on five seeds."""

import known_best
import pytest
from known_best import learned, solves

STEPS = {"ppo": 200_000, "impala": 200_000, "a2c": 200_000, "dqn": 20_000, "sac": 5_000, "crossq": 5_000}
ENVS = ["RareLoss", "RarePrize", "OddUnits", "Delay", "LookAlike", "VaryingDiscount"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("name", "algorithm"),
    [(name, algorithm) for name in ENVS for algorithm in STEPS if (name, algorithm) != ("LookAlike", "dqn")],
)
def test_the_defaults_find_the_best_policy(name, algorithm, seed):
    env = getattr(known_best, name)
    assert solves(learned(env, algorithm, STEPS[algorithm], seed=seed, xla=None, inference="auto").policy(), env)
