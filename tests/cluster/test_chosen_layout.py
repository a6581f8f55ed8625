"""With `workers` unset, a run times its env and chooses its layout. One cluster serves all the runs, as in a sweep."""

import itertools
import logging

import pytest
from in_process import QUICK
from processes import rows, status_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import tfdist
from tfdist.cluster import spec
from tfdist.cluster.spec import place
from tfdist.training import run as run_module
from tfdist.training.loop import run_training
from tfdist.training.setup import pack_envs, start_cluster

SETTINGS = {
    **QUICK,
    "workers": None,
    "env": "simulators:Licensed",
    "envs": 4,
    "algorithm": {"batch_steps": 64, "unroll_steps": 16, "minibatch_steps": 64, "epochs": 1},
    "model": {"hidden": [4]},
    "steps": 256,
    "evaluation": False,
}
EVALUATION = {"episodes": 6, "every_steps": 128, "deterministic": False}


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spec, "usable_cpus", lambda: 2)
        config = tfdist.Config(**SETTINGS)
        placement = place(config)
        cluster = start_cluster(config, placement, pack_envs(config, placement), "shared", logging.getLogger(), None)
        yield cluster
        cluster.close("stopped")


def train(cluster, directory, **settings):
    return run_training(tfdist.Config(**SETTINGS | settings, directory=directory), cluster=cluster)


def log_of(result):
    return (result.directory / "logs/chief.log").read_text()


def jobs_of(result):
    return [task["job"] for task in status_of(result.directory)["tasks"]]


@pytest.fixture(scope="module")
def spread(cluster, tmp_path_factory):
    """A run on an env that waits, and its ledger of the copies that were opened or closed."""
    folder = tmp_path_factory.mktemp("spread")
    result = train(cluster, folder / "run", env_kwargs={"ledger": str(folder / "ledger")}, evaluation=EVALUATION)
    return result, (folder / "ledger").read_text()


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    return train(None, tmp_path_factory.mktemp("fixed"), workers=0, evaluation=EVALUATION)


def test_each_env_that_waits_gets_a_process(spread):
    jobs = jobs_of(spread[0])
    assert (jobs.count("worker"), jobs.count("evaluator")) == (4, 4)


def test_the_run_says_what_it_chose(spread):
    assert "Layout: 4 workers for 4 envs, and 4 evaluators. A step takes 1" in log_of(spread[0])
    assert "\nworkers: 4\n" in (spread[0].directory / "config.yaml").read_text()


def test_an_env_that_keeps_state_across_resets_gives_the_weights_of_a_fixed_layout(spread, in_one_process):
    assert spread[0].weights_sha256 == in_one_process.weights_sha256


def test_several_evaluators_give_the_scores_of_one(spread, in_one_process):
    assert spread[0].evaluation.returns == in_one_process.evaluation.returns
    assert rows(spread[0].directory / "evaluations.jsonl") == rows(in_one_process.directory / "evaluations.jsonl")


def test_one_spare_copy_is_closed_before_any_other_is_made(spread):
    assert spread[1] == "+-" + "+" * 8


def test_an_env_that_draws_from_a_modules_generator_keeps_a_worker_for_each_core(cluster, spread, tmp_path):
    result = train(cluster, tmp_path, env_kwargs={"draws": "module"}, steps=64 * 2)
    assert jobs_of(result) == ["chief", "worker", "worker", "ps"]
    assert "It stays fixed, since the env draws from a global random generator" in log_of(result)


def test_the_runs_of_a_cluster_never_have_more_copies_open_than_one_needs(cluster, tmp_path):
    ledger = {"ledger": str(tmp_path / "ledger")}
    train(cluster, tmp_path / "first", env_kwargs=ledger)
    result = train(cluster, tmp_path / "second", env_kwargs=ledger | {"draws": "late"}, steps=64 * 6)
    signs = (tmp_path / "ledger").read_text()
    assert max(itertools.accumulate(1 if sign == "+" else -1 for sign in signs)) == 4
    assert "drawn from a global random generator, which it did not while it was timed" in log_of(result)


def test_an_algorithm_with_lag_keeps_its_number_of_envs(cluster, tmp_path):
    algorithm = {"name": "dqn", "batch_steps": 64, "learning_starts": 10_000}
    result = train(cluster, tmp_path, algorithm=algorithm, envs=None)
    assert "Layout: 4 workers for 4 envs." in log_of(result)
    assert "global random generator" not in log_of(result)


@pytest.mark.parametrize(("wants_gradients", "workers"), [(False, 4), (True, 2)])
def test_a_loop_of_your_own_is_spread_unless_it_wants_gradients(
    cluster, monkeypatch, tmp_path, wants_gradients, workers
):
    monkeypatch.setattr(run_module, "start_cluster", lambda *_: cluster)
    monkeypatch.setattr(cluster, "close", lambda *_: None)
    with tfdist.Chief(SETTINGS, directory=tmp_path) as chief:
        if not wants_gradients:
            next(chief.batches())
        chief.gradients(lambda batch: chief.values(batch)[0, 0], batch_steps=64)
    log = (tmp_path / "logs/chief.log").read_text()
    assert f"Layout: {workers} workers" in log
    assert ("To repeat the run, set workers=4" in log) != wants_gradients
    assert f"\nworkers: {workers}\n" in (tmp_path / "config.yaml").read_text()
    (content,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().PluginTagToContent("hparams").values()
    assert parse_session_start_info_plugin_data(content).hparams["workers"].number_value == workers


def test_an_env_that_cannot_be_made_fails_with_its_own_error(cluster, tmp_path):
    with pytest.raises(tfdist.EnvError, match=r"(?s)worker-.* while it was being made.*no licence is left"):
        train(cluster, tmp_path, env="simulators:fails_when_made")
