"""Trains each algorithm on its defaults over 5 seeds, and prints each final policy's mean over 100 episodes.

    python tests/benchmarks/defaults.py [ALGORITHM ...] [--odd-units] [--seeds N] [--jobs N] [--output FOLDER]

Runs that have finished in FOLDER are not repeated. It exits 1 if the worst seed misses its target.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from learning import tfdist

REWARD_FACTORS = (0.001, 1000, 30)
TARGETS = {"CartPole-v1": 400, "Pendulum-v1": -200}
RUNS = {
    "ppo": ("CartPole-v1", 200_000),
    "a2c": ("CartPole-v1", 500_000),
    "a3c": ("CartPole-v1", 500_000),
    "impala": ("CartPole-v1", 1_000_000),
    "dqn": ("CartPole-v1", 100_000),
    "sac": ("Pendulum-v1", 20_000),
    "crossq": ("Pendulum-v1", 20_000),
}


def score(algorithm, seed, output, odd_units):
    """Returns the final score in the env's usual units."""
    (env, steps), run = RUNS[algorithm], output / f"{algorithm}{'-odd' * odd_units}-{seed}"
    factor = REWARD_FACTORS[seed % len(REWARD_FACTORS)] if odd_units else 1
    if not (run / "summary.json").exists():
        only_at_the_end = ("evaluation.episodes=100", f"evaluation.every_steps={2 * steps}")
        settings = {"env": env, "algorithm": algorithm, "steps": steps, "seed": seed, "directory": run}
        if odd_units:
            kwargs = f"{{name: {env}, reward_factor: {factor}}}"
            settings |= {"env": "tests.benchmarks.odd_units:make", "env_kwargs": kwargs}
        tfdist("train", *(f"{key}={value}" for key, value in settings.items()), *only_at_the_end)
    return json.loads((run / "evaluations.jsonl").read_text().splitlines()[-1])["mean_return"] / factor


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--odd-units", action="store_true", help="rescale and shift the features and the rewards")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--output", type=Path, default=Path("runs/defaults"))
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        submit = partial(pool.submit, score, output=arguments.output, odd_units=arguments.odd_units)
        runs = {name: [submit(name, seed) for seed in range(arguments.seeds)] for name in arguments.names}
    scores = {name: [run.result() for run in seeds] for name, seeds in runs.items()}
    for name, seeds in scores.items():
        env, steps = RUNS[name]
        print(f"| `{name}` | {env} | {steps:,} | {', '.join(f'{mean:.0f}' for mean in seeds)} |")
    return any(min(seeds) < TARGETS[RUNS[name][0]] for name, seeds in scores.items())


if __name__ == "__main__":
    sys.exit(main())
