"""Stores a small sweep of format 2, which has several seeds for each trial, for every later release to open.

    PYTHONPATH=tests/support python tests/released/store_sweep_2.py tests/released/sweep-2

What it has written is never changed. The trials' own runs are left out, since they are ordinary runs.
"""

import os
import shutil
import sys
from pathlib import Path

import tfdist

SWEEP = {
    "env": "CartPole-v1",
    "algorithm": {"batch_steps": 32, "unroll_steps": 16, "epochs": 1},
    "model": {"hidden": []},
    "evaluation": {"episodes": 3, "deterministic": False},
    "envs": 2,
    "steps": 32,
    "workers": 0,
    "xla": False,
    "inference": "tensorflow",
    "sweep": {"seeds_per_trial": 2, "seeds": 1, "space": {"algorithm.learning_rate": [0.001, 0.5]}},
}

if __name__ == "__main__":
    target = Path(sys.argv[1])
    os.chdir(target.parent)
    tfdist.sweep(SWEEP, directory=target.name)
    for folder in Path(target.name).glob("*/"):
        if folder.is_dir():
            shutil.rmtree(folder)
    Path(target.name, ".lock").unlink(missing_ok=True)
