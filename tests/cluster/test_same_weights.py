"""With `envs` set, the workers change only the speed. Each cluster here serves many runs, one after another."""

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

QUICK = [
    ("ppo", "lag-1", ENGINES[0]),
    ("dqn", "lag-1", "tensorflow"),
    ("crossq", "lock-step", "tensorflow"),
    ("hindsight", "lag-1", "tensorflow"),
]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        clusters, results = {}, {}

        def train(workers, *case, **more):
            key = (workers, *case, *more.items())
            if workers not in clusters:
                clusters[workers] = stack.enter_context(cluster_of(workers))
            if key not in results:
                folder = tmp_path_factory.mktemp("run")
                config = tfdist.Config(**settings_of(*case), workers=workers, directory=folder, **more)
                results[key] = run_training(config, cluster=clusters[workers])
            return results[key]

        yield train


@pytest.mark.parametrize("case", QUICK, ids="-".join)
def test_one_worker_and_three_give_the_same_weights(train, case):
    assert train(1, *case).weights_sha256 == train(3, *case).weights_sha256


@pytest.mark.slow
@pytest.mark.parametrize("case", list(itertools.product(ALGORITHMS, MODES, ENGINES)), ids="-".join)
def test_every_algorithm_mode_and_engine_gives_the_same_weights_on_1_2_3_and_8_workers(train, case):
    assert len({train(workers, *case).weights_sha256 for workers in (1, 2, 3, 8)}) == 1


def test_env_threads_give_the_same_weights_and_another_seed_does_not(train):
    plain = train(1, *QUICK[0]).weights_sha256
    assert train(3, *QUICK[0], env_threads=True).weights_sha256 == plain
    assert train(3, *QUICK[0], seed=1).weights_sha256 != plain


def test_the_runs_of_one_cluster_have_the_same_processes(train):
    pids = [{task["pid"] for task in status_of(train(3, *case).directory)["tasks"]} for case in QUICK[:2]]
    assert (pids[0], len(pids[0])) == (pids[1], 5)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [["a:1", "b:1"], []], ids=["listed", "joining"])
def test_workers_on_other_hosts_give_the_same_weights(train, workers, tmp_path):
    cluster = {"chief": "chief:2222", "worker": workers}
    settings = {**settings_of(*QUICK[0]), "workers": 2, "cluster": cluster, "directory": "run"}
    (tmp_path / "run.json").write_text(json.dumps(settings))
    with Network(tmp_path) as network:
        network.add("chief", "a", "b")
        network.publish_names()
        task = [sys.executable, "-m", "tfdist", "task", "run.json", "--job"]
        commands = [network.start("chief", [*task, "chief"])]
        for index, host in enumerate("ab"):
            words = [*task, "worker", "--index", index] if workers else [*task[:3], "worker", "chief:2222"]
            commands.append(network.start(host, words))
        expected = train(1, *QUICK[0]).weights_sha256
        for command in commands:
            command.succeeds()
    assert json.loads((tmp_path / "run/summary.json").read_text())["weights_sha256"] == expected


def test_in_a_loop_of_your_own_batch_n_is_sampled_by_version_n_less_the_lag_exactly():
    settings = {key: COMMON[key] for key in ("env", "envs")} | {"model": {"hidden": [4]}, "inference": "tensorflow"}
    with tfdist.Chief(settings, workers=2, max_policy_lag=2, reproducible=True) as chief:
        versions = []
        for batch in chief.batches(steps=7 * 44, batch_steps=44, unroll_steps=4):
            assert batch.env_indices.tolist() == list(range(11))
            versions += np.unique(batch.policy_versions).tolist()
            chief.publish()
        assert versions == [0, 0, 0, 1, 2, 3, 4]
        assert {version for episode in chief.episodes(3) for version in episode.policy_versions} == {7}
