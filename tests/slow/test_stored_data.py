"""Learning from, and scoring on, other projects' data. Run it with -s for the figures."""

import subprocess
import sys
from statistics import fmean

import gymnasium
import numpy as np
import pandas as pd
import pytest
from bandits import click_log, share_of_least_squares_gain
from gate_simulation import EQUALLY_GOOD, promotes_any_of_20
from gymnasium.spaces import Discrete

import tfdist


def test_of_1000_runs_of_20_equally_good_candidates_few_promote_any():
    promoting = sum(
        promotes_any_of_20(kind, seed) for kind in EQUALLY_GOOD for seed in range(1000 // len(EQUALLY_GOOD))
    )
    print(f"{promoting} of 1,000 promote any")
    assert promoting <= 67


def mediocre(observation, generator):
    """It balances CartPole's pole, but acts at random more than half of the time."""
    return generator.integers(2) if generator.random() < 0.6 else int(observation[2] + 0.5 * observation[3] > 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_iql_beats_the_policy_of_a_minari_dataset_that_bc_matches(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, generator, episodes = gymnasium.make("CartPole-v1"), np.random.default_rng(0), []
    for seed in range(400):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            observation, *outcome, _ = env.step(action := mediocre(observations[-1], generator))
            observations.append(observation), steps.append((action, *outcome))
        columns = dict(
            zip(("actions", "rewards", "terminations", "truncations"), map(list, zip(*steps, strict=True)), strict=True)
        )
        episodes.append(EpisodeBuffer(id=seed, observations=observations, **columns))
    minari.create_dataset_from_buffers("cartpole/mediocre-v0", episodes, env=env)
    logged, scores = fmean(sum(episode.rewards) for episode in episodes), {}
    for name in ("bc", "iql"):
        run = tfdist.train(
            data="minari:cartpole/mediocre-v0", algorithm=name, directory=tmp_path / name, progress=False
        ).directory
        for deterministic in (False, True):
            found = tfdist.evaluate(run, env="CartPole-v1", episodes=200, deterministic=deterministic)
            scores[name, deterministic] = found.mean_return
    print(f"the data's policy: {logged:.0f}; by algorithm, and whether greedy: {scores}")
    assert scores["bc", False] == pytest.approx(logged, rel=0.2)
    assert min(scores["iql", False], scores["iql", True]) > 1.5 * logged


def test_digits_as_a_bandit_are_scored_to_within_2_percent(tmp_path):
    """As in Open Bandit Pipeline's multiclass example: 30% trains both policies, and each log is of the rest."""
    pytest.importorskip("sklearn")  # not among the development tools, since Keras would import it in every process
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import train_test_split

    x, held_x, y, held_y = train_test_split(*load_digits(return_X_y=True), test_size=0.7, random_state=0)
    pd.DataFrame({"observation": list(x), "action": y}).to_parquet(tmp_path / "labels.parquet")
    settings = {"algorithm": "bc", "action_space": Discrete(10), "steps": 20_000, "directory": tmp_path / "run"}
    policy = tfdist.train(data=tmp_path / "labels.parquet", **settings).policy
    truth, errors = (policy.act_batch(held_x) == held_y).mean(), []
    chances = 0.02 + 0.8 * np.eye(10)[LogisticRegression(max_iter=10_000).fit(x, y).predict(held_x)]
    for generator in map(np.random.default_rng, range(30)):
        actions = np.array([generator.choice(10, p=row) for row in chances])
        log = {"observation": list(held_x), "action": actions, "reward": 1.0 * (actions == held_y)}
        pd.DataFrame(log | {"probability": chances[np.arange(len(actions)), actions]}).to_parquet(tmp_path / "log.pq")
        errors.append(abs(tfdist.evaluate(tmp_path / "run", data=tmp_path / "log.pq").estimate / truth - 1))
    print(f"the policy's value is {truth:.3f}, and the mean relative error {fmean(errors):.4f}")
    assert fmean(errors) <= 0.02


def test_iql_gets_95_percent_of_least_squares_gain_on_click_logs(tmp_path):
    shares = []
    for seed in (11, 12, 13):
        log = click_log(seed)
        result = tfdist.train(data=log.table, algorithm="iql", seed=seed, directory=tmp_path / str(seed))
        shares.append(share_of_least_squares_gain(log, result.policy))
    print(f"shares of the gain: {np.round(shares, 3)}")
    assert fmean(shares) >= 0.95


PEAK = """
import resource, sys, tfdist
tfdist.train(data=sys.argv[1], algorithm={"name": "iql", "samples_per_insert": 1}, steps=100_000, directory=sys.argv[2])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_ten_times_the_rows_take_about_the_same_memory(tmp_path):
    peaks, generator = [], np.random.default_rng(0)
    for count in (300_000, 3_000_000):
        table = {f"observation_{i}": generator.random(count, np.float32) for i in range(16)}
        table |= {
            "action": generator.integers(3, size=count),
            "reward": generator.random(count),
            "stream": np.arange(count) % 97,
        }
        pd.DataFrame(table).to_parquet(tmp_path / "log.parquet")
        # A fresh process inherits its parent's peak, so a shell stands in between.
        words = [
            "sh",
            "-c",
            '"$@"; exit',
            "-",
            sys.executable,
            "-c",
            PEAK,
            tmp_path / "log.parquet",
            tmp_path / str(count),
        ]
        peaks.append(int(subprocess.run(words, capture_output=True, check=True).stdout))
    print(f"{peaks[0] / 1024:,.0f} MiB, and then {peaks[1] / 1024:,.0f}")
    assert peaks[1] < 1.1 * peaks[0]
