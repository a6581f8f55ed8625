"""Trains crossq and dqn on their defaults for few steps, and prints each final policy's mean over 20 episodes.

    python tests/benchmarks/few_steps.py [TASK ...] [--first-seed N] [--seeds N] [--jobs N] [--output FOLDER]

Runs that have finished in FOLDER are not repeated. It needs gymnasium[box2d,mujoco], shimmy and dm_control.
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from learning import tfdist

TASKS = {
    "halfcheetah": ("crossq", "HalfCheetah-v5", 20_000),
    "hopper": ("crossq", "Hopper-v5", 50_000),
    "walker": ("crossq", "Walker2d-v5", 50_000),
    "ant": ("crossq", "Ant-v5", 50_000),
    "reacher-hard": ("crossq", "tests.benchmarks.control_suite:reacher_hard", 50_000),
    "swingup-sparse": ("crossq", "tests.benchmarks.control_suite:swingup_sparse", 50_000),
    "lunarlander": ("dqn", "LunarLander-v3", 100_000),
    "mountaincar": ("dqn", "MountainCar-v0", 120_000),
}


def score(task, seed, output):
    algorithm, env, steps = TASKS[task]
    run = output / f"{task}-{seed}"
    if not (run / "summary.json").exists():
        settings = {"env": env, "algorithm": algorithm, "steps": steps, "seed": seed, "directory": run, "workers": 0}
        only_at_the_end = ("evaluation.episodes=20", f"evaluation.every_steps={2 * steps}", "baseline=false")
        tfdist("train", *(f"{key}={value}" for key, value in settings.items()), *only_at_the_end)
    return json.loads((run / "evaluations.jsonl").read_text().splitlines()[-1])["mean_return"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--first-seed", type=int, default=601)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, each with one thread")
    parser.add_argument("--output", type=Path, default=Path("runs/few-steps"))
    arguments = parser.parse_args()
    os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1", "MUJOCO_GL": "disable"}
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {task: [pool.submit(score, task, seed, arguments.output) for seed in seeds] for task in arguments.tasks}
    for task, own in runs.items():
        scores = [run.result() for run in own]
        print(f"| {task} | {', '.join(f'{mean:,.0f}' for mean in scores)} | {fmean(scores):,.0f} |")


if __name__ == "__main__":
    main()
