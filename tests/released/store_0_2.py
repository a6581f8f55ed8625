"""Stores a small run of each kind that release 0.2 added, for every later release to open.

    PYTHONPATH=tests/support python tests/released/store_0_2.py tests/released/release-0.2

What it has written is never changed.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from store import BATCH, REPLAY, SMALL, SPACES

import tfdist

BY_WORKERS = {**SMALL, "model": {"hidden": [4]}}
FROM_DATA = {"data": "decisions.csv", "steps": 64, "model": {"hidden": [4]}, "xla": False, "progress": False}
OPTIMIZER = {
    "name": "adamw",
    "kwargs": {"learning_rate": {"name": "CosineDecay", "kwargs": {"initial_learning_rate": 0.01, "decay_steps": 99}}},
}
RUNS = {
    "crossq": {
        **BY_WORKERS,
        "env": "pair_parts:Noise",
        "env_kwargs": {"observations": "goal", "actions": "box"},
        "algorithm": {"name": "crossq", **REPLAY, "hindsight": True, "noise_correlation": 0.5},
    },
    "optimizer": {
        **BY_WORKERS,
        "env": "CartPole-v1",
        "algorithm": {"name": "a2c", **BATCH, "optimizer": OPTIMIZER, "normalize_observations": True},
        "envs": 2,
        "reproducible": True,
    },
    "team": {
        **BY_WORKERS,
        "env": "games:Guessing",
        "algorithm": {**BATCH, "central_critic": True},
        "policies": {
            "cats": {"agents": "cat_*"},
            "dog": {"agents": "dog_0", "algorithm": {"name": "dqn", "replay_steps": 100}},
        },
    },
    "self-play": {**BY_WORKERS, "env": "games:Nim", "algorithm": BATCH, "self_play": {"every_steps": 32}},
    "bc": {**FROM_DATA, "algorithm": {"name": "bc", **REPLAY}},
    "iql": {**FROM_DATA, "algorithm": {"name": "iql", **REPLAY}},
}
GATED = {
    **SPACES,
    "model": {"hidden": [4]},
    "algorithm": {"name": "dqn", **REPLAY},
    "deployment": {"share": 0.5},
    "xla": False,
}
SWEEP = {
    **BY_WORKERS,
    "env": "CartPole-v1",
    "algorithm": BATCH,
    "sweep": {"trials": 2, "seeds": 1, "space": {"algorithm.learning_rate": {"low": 1e-4, "high": 0.01, "log": True}}},
}


def flat_actions(policy, observations):
    """Greedy, for a batch as the JSON holds it."""
    return np.ravel(policy.act_batch(observations)).tolist()


def behaviour(run, name=None):
    policy = tfdist.load_policy(run, policy=name)
    policy.observation_space.seed(0)
    seen = [policy.observation_space.sample() for _ in range(10)]
    for observation in seen:
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"][0] = 1
    observations = json.loads(json.dumps(seen, default=lambda array: array.tolist()))
    return {"run": run, "policy": name, "observations": observations, "actions": flat_actions(policy, observations)}


def gated():
    """Any action but the fallback's earns more, so a candidate is soon promoted. One decision is left waiting."""
    options = {"fallback": lambda _: 0, "record": "record", "cache": "gated/served.zip", "reward_timeout": 600}
    generator, address = np.random.default_rng(0), "localhost:22522"
    settings = {"cluster": {"chief": address}, "directory": "gated"}
    script = f"import store_0_2, tfdist; tfdist.train(store_0_2.GATED, **{settings})"
    trainer = subprocess.Popen([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": ":".join(sys.path)})
    with tfdist.Agent(address, **SPACES, **options) as agent:
        while agent.stats()["promoted_version"] is None:
            if agent.stats()["connected"]:
                decision = agent.act(generator.uniform(-1, 1, 2).round(1))
                agent.reward(decision.id, float(decision.action != 0))
            time.sleep(0.02)
        expected = {"waiting": agent.act([0, 0]).id, "promoted_version": agent.stats()["promoted_version"]}
    trainer.terminate()
    trainer.wait(30)
    return expected


def store(folder):
    folder.mkdir()
    os.chdir(folder)
    lines = [f"{np.sin(row):.2f},{row % 3},{row % 2}\n" for row in range(64)]
    Path("decisions.csv").write_text("".join(["observation,action,reward\n", *lines]))
    for name, settings in RUNS.items():
        tfdist.train(settings, directory=name)
    tfdist.sweep(SWEEP, directory="sweep")
    expected = gated()
    policies = [(run, None) for run in [*RUNS, "sweep/trial-000", "gated/checkpoints/promoted.zip"] if run != "team"]
    expected["policies"] = [behaviour(*which) for which in [*policies, ("team", "cats"), ("team", "dog")]]
    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for path in [*Path().rglob("logs"), *Path().rglob("tensorboard")]:
        shutil.rmtree(path)
    for path in Path().rglob("*.lock"):
        path.unlink()


if __name__ == "__main__":
    store(Path(sys.argv[1]))
