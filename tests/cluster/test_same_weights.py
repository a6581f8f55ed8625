"""In lock-step or with `reproducible`, the workers change only the speed. Each cluster serves many runs."""

import contextlib
import itertools
import json
import sys

import numpy as np
import pytest
from network import Network
from processes import status_of
from same_weights import ALGORITHMS, COMMON, ENGINES, MODES, cluster_of, settings_of

import tfdist
from tfdist.training.loop import run_training

PPO = ("ppo", "lag-1", ENGINES[0])
ONE_LAYER = {"model": {"hidden": [32]}}
DQN_WITH_HINDSIGHT = {"algorithm": ALGORITHMS["dqn"]["algorithm"] | {"hindsight": True}}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        clusters, results = {}, {}

        def train(workers, *case, **more):
            key = (workers, *case, repr(more))
            if workers not in clusters:
                clusters[workers] = stack.enter_context(cluster_of(workers))
            if key not in results:
                folder = tmp_path_factory.mktemp("run")
                settings = {key: value for key, value in (settings_of(*case) | more).items() if value is not None}
                config = tfdist.Config(**settings, workers=workers, directory=folder)
                results[key] = run_training(config, cluster=clusters[workers])
            return results[key]

        yield train


@pytest.mark.parametrize(
    ("case", "more"),
    [
        (PPO, {}),
        (("crossq", "lock-step", "tensorflow"), ONE_LAYER),
        (("hindsight", "lag-1", "tensorflow"), ONE_LAYER | DQN_WITH_HINDSIGHT),
    ],
    ids=["ppo", "crossq", "dqn with hindsight"],
)
def test_the_weights_are_the_same_on_0_or_3_workers(train, case, more):
    """With 0, one worker has all the envs."""
    assert train(0, *case, **more).weights_sha256 == train(3, *case, **more).weights_sha256


def with_nothing_set(train, workers, **more):
    return train(workers, "ppo", "lock-step", "tensorflow", envs=None, max_policy_lag=None, **ONE_LAYER, **more)


def test_with_nothing_set_the_weights_are_the_same_on_0_or_3_workers(train):
    assert with_nothing_set(train, 0).weights_sha256 == with_nothing_set(train, 3).weights_sha256


@pytest.mark.slow
@pytest.mark.parametrize("case", list(itertools.product(ALGORITHMS, MODES, ENGINES)), ids="-".join)
def test_every_case_gives_the_same_weights_on_up_to_8_workers(train, case):
    assert len({train(workers, *case).weights_sha256 for workers in (0, 1, 2, 3, 8)}) == 1


def test_env_threads_give_the_same_weights(train):
    plain = train(0, *PPO).weights_sha256
    assert train(3, *PPO, env_threads=True).weights_sha256 == plain


def test_another_seed_gives_other_weights(train):
    assert with_nothing_set(train, 0, seed=1).weights_sha256 != with_nothing_set(train, 0).weights_sha256


def test_the_runs_of_one_cluster_have_the_same_processes(train):
    results = train(3, *PPO), with_nothing_set(train, 3)
    pids = [{task["pid"] for task in status_of(result.directory)["tasks"]} for result in results]
    assert (pids[0], len(pids[0])) == (pids[1], 5)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [["a:1", "b:1"], []], ids=["listed", "joining"])
def test_workers_on_other_hosts_give_the_same_weights(train, workers, tmp_path):
    cluster = {"chief": "chief:2222", "worker": workers}
    settings = {**settings_of(*PPO), "workers": 2, "cluster": cluster, "directory": "run"}
    (tmp_path / "run.json").write_text(json.dumps(settings))
    with Network(tmp_path) as network:
        network.add("chief", "a", "b")
        network.publish_names()
        task = [sys.executable, "-m", "tfdist", "task", "run.json", "--job"]
        commands = [network.start("chief", [*task, "chief"])]
        for index, host in enumerate("ab"):
            words = [*task, "worker", "--index", index] if workers else [*task[:3], "worker", "chief:2222"]
            commands.append(network.start(host, words))
        expected = train(0, *PPO).weights_sha256
        for command in commands:
            command.succeeds()
    assert json.loads((tmp_path / "run/summary.json").read_text())["weights_sha256"] == expected


def test_in_a_loop_of_your_own_batch_n_is_sampled_by_version_n_less_the_lag_exactly():
    settings = {key: COMMON[key] for key in ("env", "envs")} | {"model": {"hidden": [4]}, "inference": "tensorflow"}
    with tfdist.Chief(settings, workers=0, max_policy_lag=2, reproducible=True) as chief:
        versions = []
        for batch in chief.batches(steps=7 * 44, batch_steps=44, unroll_steps=4):
            assert batch.env_indices.tolist() == list(range(11))
            versions += np.unique(batch.policy_versions).tolist()
            chief.publish()
        assert versions == [0, 0, 0, 1, 2, 3, 4]
        assert {version for episode in chief.episodes(3) for version in episode.policy_versions} == {7}
