"""Sweeps whose trials are trained."""

import json
import os
import shutil
import signal

import pytest
from processes import ROOT, free_address, rows, status_of, tfdist_command
from store_0_2 import SWEEP

import tfdist
from tfdist.cli import main

CONFIG = """
env: toys:Fragile
algorithm: {batch_steps: 64, unroll_steps: 32, epochs: 1}
model: {hidden: []}
evaluation: {episodes: 2, every_steps: 256}
steps: 512
workers: 1
xla: false
inference: tensorflow
directory: sweep
sweep:
  seeds: 2
"""


def stored(folder, name="sweep.json"):
    return json.loads((folder / name).read_text()) if (folder / name).exists() else {"trials": []}


def test_a_sweep_that_is_killed_resumes_to_a_result_that_can_be_repeated(tmp_path, monkeypatch, capfd):
    (tmp_path / "sweep.yaml").write_text(CONFIG)
    words = ["sweep", "sweep.yaml", "sweep.trials=3", "sweep.space.algorithm.learning_rate={low: 1e-3, high: 1e-2}"]
    folder = tmp_path / "sweep"
    with tfdist_command(*words, folder=tmp_path) as command:
        command.until(lambda: (folder / "trial-001/run.json").exists(), "the second trial")
        command.process.send_signal(signal.SIGKILL)
        command.leaves_nothing()
    before = stored(folder)["trials"]
    monkeypatch.chdir(tmp_path)
    assert main(words) == 0
    found = stored(folder)
    assert [trial["state"] for trial in found["trials"]] == ["complete"] * 3
    assert (before[0], before[1]["settings"]) == (found["trials"][0], found["trials"][1]["settings"])
    assert stored(folder, "trial-000/run.json")["starts"] == 1
    assert [seed["settings"]["seed"] for seed in found["seeds"]] == [1, 2]
    assert found["low"] <= found["score"] == pytest.approx(sum(seed["score"] for seed in found["seeds"]) / 2)
    assert "On 2 fresh seeds, the mean score is" in capfd.readouterr().err

    runs = [folder / seed["directory"] for seed in found["seeds"]]
    assert len(rows(runs[0] / "metrics.jsonl")) == 8, "a short run has a point for each update"
    assert len({task["pid"] for run in runs for task in status_of(run)["tasks"] if task["job"] == "worker"}) == 1
    alone = tfdist.train(folder / "best.yaml", directory=tmp_path / "alone", workers=0, progress=False)
    assert alone.weights_sha256 == stored(runs[0], "summary.json")["weights_sha256"]
    assert alone.evaluation.mean_return == found["seeds"][0]["score"]
    assert main(["plot", str(folder)]) == 0
    with pytest.raises(tfdist.ConfigError, match="after changing steps from 512 to 600"):
        tfdist.sweep(tmp_path / "sweep.yaml", steps=600, sweep=found["config"]["sweep"], directory=folder)


@pytest.mark.slow
def test_a_trial_whose_env_fails_on_a_remote_worker_does_not_stop_the_sweep(tmp_path):
    (tmp_path / "sweep.yaml").write_text(CONFIG)
    address, space = free_address(), {"env_kwargs.breaks": [True, False]}
    settings = {"sweep": {"space": space, "sampler": "grid", "seeds": 1}, "cluster": {"chief": address, "worker": []}}
    with tfdist_command("worker", address, folder=tmp_path) as worker:
        result = tfdist.sweep(tmp_path / "sweep.yaml", directory=tmp_path / "sweep", **settings)
        assert "The tasks start again" in worker.succeeds()
    failed, complete = sorted(result.trials, key=lambda trial: trial.state, reverse=True)
    assert "the simulator has diverged" in failed.error
    assert (result.best_trial, result.score > 0, result.low) == (complete.number, True, None)


def test_a_sweep_with_no_workers_goes_on_after_a_trial_whose_env_fails(tmp_path):
    (tmp_path / "sweep.yaml").write_text(CONFIG)
    search = {"space": {"env_kwargs.breaks": [True, False]}, "sampler": "grid", "seeds": 1}
    result = tfdist.sweep(tmp_path / "sweep.yaml", workers=0, sweep=search, directory=tmp_path / "sweep")
    failed, complete = sorted(result.trials, key=lambda trial: trial.state, reverse=True)
    assert "the simulator has diverged" in failed.error
    assert (result.best_trial, result.score > 0) == (complete.number, True)
    assert {task["pid"] for task in status_of(tmp_path / "sweep" / complete.directory)["tasks"]} == {os.getpid()}


def test_a_sweep_whose_sweep_json_is_damaged_has_the_same_results_again(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/release-0.2/sweep", tmp_path / "sweep")
    before = stored(folder)
    (folder / "sweep.json").write_text('{"format": 1, "id')
    tfdist.sweep(SWEEP, workers=0, directory=folder)
    assert (stored(folder)["trials"], stored(folder)["seeds"]) == (before["trials"], before["seeds"])


def test_a_sweep_of_0_2_scores_new_trials_through_the_wrapper_that_clipped_the_old_ones(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/release-0.2/sweep", tmp_path / "sweep")
    wrappers = [{"name": "ClipReward", "kwargs": {"min_reward": -1, "max_reward": 0}}]
    before = stored(folder)
    before["config"]["env_wrappers"] = wrappers
    (folder / "sweep.json").write_text(json.dumps(before))
    result = tfdist.sweep(SWEEP, env_wrappers=wrappers, sweep={"trials": 3}, workers=0, directory=folder)
    assert result.trials[2].score == 0
