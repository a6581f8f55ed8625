"""A run that has stopped at `stop_at_return`, and is started again."""

import shutil

import pytest
import toys
from in_process import QUICK

import tfdist

SETTINGS = {
    **QUICK,
    "env": toys.Match,
    "envs": 2,
    "algorithm": {"batch_steps": 320, "unroll_steps": 160, "epochs": 1},
    "model": {"hidden": [4]},
    "evaluation": {"episodes": 10},
    "steps": 320 * 4,
    "stop_at_return": -1,  # any policy reaches it
}


def best_version(run):
    return tfdist.load_policy(run, best=True).version


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    result = tfdist.train(SETTINGS, directory=tmp_path_factory.mktemp("stopped"))
    assert result.steps < SETTINGS["steps"]
    return result


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped.directory, tmp_path / "run")


@pytest.mark.parametrize("change", [{}, {"stop_at_return": -2}], ids=["the same", "a lower goal"])
def test_the_run_is_found_finished(stopped, run, change, capsys):
    result = tfdist.train(SETTINGS, directory=run, progress=True, **change)
    assert (result.steps, result.weights_sha256) == (stopped.steps, stopped.weights_sha256)
    assert (run / "run.json").read_text() == (stopped.directory / "run.json").read_text()
    assert "has reached its stop_at_return" in capsys.readouterr().err


def test_a_new_score_keeps_the_weights_and_the_best_policy(stopped, run):
    for _ in range(2):
        result = tfdist.train(SETTINGS, directory=run, evaluation={"episodes": 12})
        assert (result.steps, result.evaluation.episodes) == (stopped.steps, 12)
        assert best_version(run) == best_version(stopped.directory)


@pytest.mark.parametrize("change", [{"stop_at_return": 99}, {"stop_at_return": None}, {"seed": 1}], ids=str)
def test_a_higher_goal_or_another_learning_setting_trains_on(stopped, run, change):
    assert tfdist.train(SETTINGS, directory=run, steps=stopped.steps + 1, **change).steps > stopped.steps


def test_a_loop_of_your_own_with_no_evaluation_gets_no_more_batches(tmp_path):
    def count_batches():
        with tfdist.Chief(SETTINGS, algorithm=None, xla=None, evaluation=False, directory=tmp_path) as chief:
            return len(list(chief.batches(batch_steps=320, unroll_steps=160)))

    assert 0 < count_batches() < 4
    assert count_batches() == 0
