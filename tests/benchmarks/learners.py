"""Times PPO's update of the Atari network, with no sampling: one learner on one core, and two with a core each.

python tests/benchmarks/learners.py [--repeats 3]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1] / "support"))
from processes import Command, free_address

CORES = sorted(os.sched_getaffinity(0))[:2]
ALGORITHM = {"batch_steps": 1024, "unroll_steps": 128, "minibatch_steps": 256, "epochs": 4}


class Frames:
    """Makes an env with Atari's spaces."""

    def __new__(cls):
        from gymnasium.spaces import Box, Discrete
        from stored_policies import RandomEnv

        return RandomEnv(Box(0, 255, (4, 84, 84), "uint8"), Discrete(6), masked=False)


def time_updates(settings):
    from tfdist.config.loading import load_config
    from tfdist.training.loop import TrainingLoop
    from tfdist.training.run import Run
    from tfdist.training.setup import with_training_defaults

    config = load_config(settings, keywords={"env": "learners:Frames", "algorithm": ALGORITHM, "evaluation": False})
    with Run(with_training_defaults(config)) as run:
        loop = TrainingLoop(run)
        batch = loop.next_batch()
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            loop.learner.update(batch, 0)
            seconds.append(time.perf_counter() - began)
    print("SECONDS", median(seconds[2:]))


def pinned(cores, *words):
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), sys.executable, *map(str, words)]


def measure(cores, folder, **settings):
    words = pinned(cores, Path(__file__).resolve(), "--time", json.dumps({"workers": 1, "progress": False, **settings}))
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout.rpartition("SECONDS")[2])


def on_tasks(folder):
    cluster = {"chief": free_address(), "learner": [free_address(), free_address()]}
    settings = {"cluster": cluster, "security": {"open": True}}
    Path(folder, "tasks.json").write_text(json.dumps(settings))
    first, second = (
        Command(pinned([core], "-m", "tfdist", "task", "tasks.json", "--job=learner", f"--index={rank}"), folder)
        for rank, core in enumerate(CORES)
    )
    with first, second:
        return measure(CORES, folder, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--time", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        return time_updates(json.loads(arguments.time))
    entries = {
        "one learner, on one core": lambda folder: measure(CORES[:1], folder),
        "two learner tasks, with a core each": on_tasks,
        "learners=2, on both cores": lambda folder: measure(CORES, folder, learners=2),
    }
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[entry(folder) for entry in entries.values()] for _ in range(arguments.repeats)]
    seconds = list(map(median, zip(*rounds, strict=True)))
    for name, own in zip(entries, seconds, strict=True):
        print(f"{name:38}{own:6.2f} s  {seconds[0] / own:.2f}x")
    return int(seconds[0] / seconds[1] < 1.4)


if __name__ == "__main__":
    sys.exit(main())
