"""Trains each tuned config over 3 seeds, scores each final policy on 100 episodes, and prints the table.

    python tests/benchmarks/learning.py [CONFIG_NAME ...] [--jobs N] [--output FOLDER] [--plot FILE]

Runs that have finished in FOLDER are not repeated. An env with goals is scored by its success rate.
It exits 1 if a mean misses its target.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
SEEDS = (0, 1, 2)
TARGETS = {
    "cartpole": 490,
    "acrobot": -86,
    "pendulum": -200,
    "lunarlander": 240,
    "hopper": 2200,
    "impala-cartpole": 475,
    "impala-acrobot": -100,
    "dqn-cartpole": 475,
    "dqn-acrobot": -90,
    "sac-pendulum": -170,
    "sac-mountaincar": 90,
    "crossq-parking": 0.96,
}


def tfdist(*words):
    done = subprocess.run([sys.executable, "-m", "tfdist", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"tfdist {words} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def score(name, seed, output):
    run = output / f"{name}-{seed}"
    if not (run / "summary.json").exists():
        # The layout is fixed, since a lock-step run is reproducible only for one layout.
        tfdist("train", CONFIGS / f"{name}.yaml", f"seed={seed}", f"directory={run}", "workers=2", "evaluation=false")
    found = json.loads(tfdist("evaluate", run, "--episodes", 100, "--seed", 1000 + seed, "--json"))
    mean = found["mean_return"] if found["success_rate"] is None else found["success_rate"]
    print(f"{name}, seed {seed}: {mean:.2f}", file=sys.stderr, flush=True)
    return mean


def curve(run):
    """Returns the thousands of steps at each update, and the mean return of the last 100 training episodes."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return zip(
        *((row["steps"] / 1000, row["mean_return"]) for row in rows if row["mean_return"] is not None), strict=True
    )


def plot(names, output, path):
    from matplotlib.figure import Figure

    rows = -(-len(names) // 4)
    figure = Figure(figsize=(13, 2.6 * rows), layout="constrained")
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 4, position, title=name)
        for seed in SEEDS:
            axes.plot(*curve(output / f"{name}-{seed}"), linewidth=1)
        axes.axhline(TARGETS[name], color="grey", linestyle=":")
    figure.supxlabel("Thousands of steps")
    figure.supylabel("Training return, last 100 episodes")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {name: [pool.submit(score, name, seed, arguments.output) for seed in SEEDS] for name in arguments.names}
    scores = {name: [run.result() for run in seeds] for name, seeds in runs.items()}
    print("| Config | Seeds | Mean | Target |\n|---|---|---|---|")
    for name, seeds in scores.items():
        print(f"| {name} | {', '.join(f'{s:.4g}' for s in seeds)} | {fmean(seeds):.4g} | {TARGETS[name]} |")
    if arguments.plot:
        plot(arguments.names, arguments.output, arguments.plot)
    return any(fmean(seeds) < TARGETS[name] for name, seeds in scores.items())


if __name__ == "__main__":
    sys.exit(main())
