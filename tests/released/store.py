"""Stores small runs, for every later release to open.

    python tests/released/store.py tests/released/format-N

Run it once for each new format. What it has written is never changed.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

import tfdist
from tfdist.cli import main

SMALL = {"workers": 1, "steps": 64, "xla": False, "evaluation": {"episodes": 2, "every_steps": 64}, "progress": False}
BATCH = {"batch_steps": 32, "unroll_steps": 16}
REPLAY = {**BATCH, "replay_steps": 100, "learning_starts": 0, "minibatch_steps": 8, "samples_per_insert": 2}
RUNS = {
    "ppo": {
        "env": "CartPole-v1",
        "env_kwargs": {"max_episode_steps": 50},
        "env_wrappers": [{"name": "ClipReward", "kwargs": {"max_reward": 0.5}}],
        "algorithm": {**BATCH, "normalize_observations": True},
        "model": {"hidden": [4], "memory": "gru", "memory_size": 4},
    },
    "dqn": {"env": "CartPole-v1", "algorithm": {"name": "dqn", **REPLAY, "priority_exponent": 0.6}},
    "sac": {"env": "Pendulum-v1", "algorithm": {"name": "sac", **REPLAY}},
}
OWN_LOOP = {"env": "CartPole-v1", "model": {"hidden": [4]}, "envs_per_worker": 2, "max_policy_lag": 0}
SPACES = {"observation_space": Box(-1, 1, (2,)), "action_space": Discrete(3)}
LIVE = {**SPACES, "model": {"hidden": [4]}}


def actions_of(policy):
    """Greedy, on a fixed sweep of observations."""
    actor, size = policy.actor(), policy.observation_space.shape[0]
    return [np.asarray(actor.act(np.sin(np.arange(1, size + 1) * step))).tolist() for step in range(20)]


def own_loop():
    track = {"notes": {"best": (1, 2.5)}, "generator": np.random.default_rng(7), "counts": np.arange(3)}
    with tfdist.Chief(OWN_LOOP, track=track, workers=1, directory="own") as chief:
        next(chief.batches(**BATCH))
        chief.episodes(1, reset_options={"low": -0.01, "high": 0.01})
        chief.publish()


def live():
    with tfdist.Chief(LIVE, directory="live") as chief:
        with tfdist.Agent(chief.address, **SPACES, cache="served.zip") as agent:
            while agent.stats()["policy_version"] is None:
                time.sleep(0.1)
            for step in range(4):
                decision = agent.act([step / 4, 0], stream="s")
                agent.reward(decision.id, step + 1)
            agent.end_episode("s")
            next(chief.batches(batch_steps=4, unroll_steps=4))
            chief.publish()
        main(["pin", chief.address])


def store(folder):
    folder.mkdir()
    os.chdir(folder)
    for name, settings in RUNS.items():
        tfdist.train({"model": {"hidden": [4]}, **SMALL, **settings}, directory=name)
    own_loop()
    live()
    expected = {}
    for name in (*RUNS, "own", "live"):
        policy = tfdist.load_policy(name, latest=True)
        expected[name] = {"version": policy.version, "actions": actions_of(policy)}
        shutil.rmtree(Path(name, "logs"))
        Path(name, ".lock").unlink(missing_ok=True)
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
