"""A `Chief` script that has finished, and is run again."""

import json
import shutil

import pytest
import toys
from in_process import QUICK
from processes import rows

import tfdist


def run_script(directory, **settings):
    """Runs a loop whose one update gives it the best policy, and returns the run's summary."""
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    settings = {**QUICK, "xla": None, "evaluation": {"episodes": 10}, **settings}
    with tfdist.Chief(env=toys.Match, model=model, directory=directory, **settings) as chief:
        for _ in chief.batches(steps=16, batch_steps=16, unroll_steps=4):
            model.trainable_variables[0].assign([[-9, 9]])
            chief.publish({"loss": 2, "mean_return": 77, "policy_lag": 77})
    return json.loads((directory / "summary.json").read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tf):
    directory = tmp_path_factory.mktemp("finished")
    assert run_script(directory)["learned"]
    return directory


def test_the_verdict_stays(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    assert run_script(run)["learned"]
    assert rows(run / "evaluations.jsonl") == rows(finished / "evaluations.jsonl")


def test_a_changed_env_gets_a_new_score(finished, tmp_path):
    summary = run_script(shutil.copytree(finished, tmp_path / "run"), env_kwargs={"length": 3})
    assert (summary["final_return"], summary["best_return"], summary["learned"]) == (3, 3, None)


def test_a_published_metric_with_one_of_the_runs_names_is_left_out_with_a_warning(finished):
    row = rows(finished / "metrics.jsonl")[0]
    assert (row["loss"], row["policy_lag"]) == (2, 0)
    assert "Warning: publish: the run itself logs mean_return" in (finished / "logs/chief.log").read_text()
