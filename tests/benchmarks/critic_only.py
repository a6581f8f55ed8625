"""Trains on the defaults with and without `critic_only`, on a task whose rewards are mostly luck that is hidden.

It prints, for each seed, the chance that the final policy takes the right action. An untrained one has 0.5.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from in_process import Training
from known_best import Market

STEPS = {"ppo": 20_480, "impala": 61_440, "a2c": 61_440}


def share_right(algorithm, seed, is_privileged):
    settings = {"critic_only": "luck"} if is_privileged else {"env_kwargs": {"shows_luck": False}}
    run = Training(Market, algorithm=algorithm, steps=STEPS[algorithm], seed=seed, **settings)
    while run.steps < STEPS[algorithm]:
        run.train(1)
    return Market.share_right(run.policy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(STEPS))
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for algorithm in arguments.algorithms:
        for is_privileged in (False, True):
            shares = (f"{share_right(algorithm, seed, is_privileged):.2f}" for seed in range(arguments.seeds))
            print(algorithm, "with" if is_privileged else "without", *shares, flush=True)
