"""Stores a small sample of each format that release 0.3 changed, for every later release to open.

    PYTHONPATH=tests/support python tests/released/store_0_3.py tests/released/release-0.3

What it has written is never changed.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
from store import BATCH, REPLAY, SMALL
from store_0_2 import behaviour, gated

import tfdist
from tfdist.store import replay_parts

IN_PROCESS = {**SMALL, "workers": 0, "envs": 2, "model": {"hidden": [4]}}
RUNS = {
    "large-replay": {**IN_PROCESS, "env": "CartPole-v1", "algorithm": {"name": "dqn", **REPLAY}},
    "crossq": {**IN_PROCESS, "env": "Pendulum-v1", "algorithm": {"name": "crossq", **REPLAY}},
    "own-model": {**IN_PROCESS, "env": "CartPole-v1", "algorithm": BATCH, "model": "store_0_3:own_model"},
    "sets": {
        **IN_PROCESS,
        "env": "pair_parts:Noise",
        "env_kwargs": {"observations": "flat", "actions": "item", "has_secret": True},
        "choose": "jobs",
        "elapsed": "seconds",
        "critic_only": "secret",
        "algorithm": BATCH,
    },
    "table": {
        "data": {"path": "offers.csv", "columns": {"observation": ["device", "basket", "time"], "action": "offer"}},
        "algorithm": {"name": "bc", **REPLAY, "learning_rate": 0.05},
        "model": {"hidden": [4]},
        "steps": 64,
        "xla": False,
        "progress": False,
    },
}
SHOWN = "large-replay", "crossq", "own-model", "gated/checkpoints/promoted.zip"
VISITS = [
    {
        "device": ("phone", "desktop", "tablet")[row % 3],
        "basket": row / 4 if row % 5 else None,
        "time": f"2024-03-{1 + row % 28:02} {row % 24:02}:15:00",
    }
    for row in range(64)
]


def own_model():
    import keras

    return keras.Sequential([keras.layers.Dense(2)])


def offers(policy):
    return [policy.act(visit) for visit in VISITS]


def store(folder):
    folder.mkdir()
    os.chdir(folder)
    replay_parts.LARGE_BYTES = 0  # so that a replay of a few rows is stored as a large one is
    offered = ["gift" if visit["device"] == "phone" else "none" for visit in VISITS]
    pd.DataFrame(VISITS).assign(offer=offered).to_csv("offers.csv", index=False)
    for name, settings in RUNS.items():
        tfdist.train(settings, directory=name)
    expected = gated()
    expected["policies"] = [behaviour(run) for run in SHOWN]
    expected["offers"] = offers(tfdist.load_policy("table"))
    expected["choices"] = choices(tfdist.load_policy("sets"))
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for path in [*Path().rglob("logs"), *Path().rglob("tensorboard")]:
        shutil.rmtree(path)
    for path in Path().rglob("*.lock"):
        path.unlink()


def choices(policy):
    jobs = [{"place": [row / 9 - 0.5, 0.9 - row % 4 / 2], "kind": row % 2} for row in range(12)]
    return [int(policy.act({"rest": [0, 0], "jobs": jobs[row : row + 3]}, deterministic=True)) for row in range(10)]


if __name__ == "__main__":
    store(Path(sys.argv[1]))
