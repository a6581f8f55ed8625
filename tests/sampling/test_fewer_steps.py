"""Hindsight on another host's worker, and what a run with slow envs is told."""

import pytest
import toys
from processes import free_address, rows, tfdist_command

import tfdist
from tfdist.sampling.hindsight import GOALS_PER_STEP

SMALL = {"model": {"hidden": [8]}, "xla": False, "inference": "tensorflow", "evaluation": False}


@pytest.mark.slow
def test_the_copies_that_a_remote_worker_relabels_outlast_a_resume(tmp_path):
    address, sizes = free_address(), []
    algorithm = {"name": "dqn", "hindsight": True, "samples_per_insert": 1, "learning_starts": 0}
    settings = {**SMALL, "env": "toys:BitFlip", "algorithm": algorithm, "workers": 1, "cluster": {"chief": address}}
    for steps in (1024, 1280):
        with tfdist_command("worker", address, folder=tmp_path) as remote:
            tfdist.train(settings, steps=steps, directory=tmp_path / "run", progress=False)
            remote.succeeds()
        sizes.append(rows(tmp_path / "run/metrics.jsonl")[-1]["replay_size"])
    assert GOALS_PER_STEP * 256 < sizes[0] < sizes[1]
    assert sizes[1] > GOALS_PER_STEP * 1280


def test_check_advises_a_run_whose_envs_are_slow(capsys, monkeypatch):
    monkeypatch.setattr("tfdist.tools.env_probe._RANDOM_SECONDS", 0.2)
    monkeypatch.setattr("tfdist.tools.env_probe._REPLAY_SECONDS", 0.2)
    tfdist.check(SMALL, env=toys.Sluggish, env_kwargs={"seconds": 0.2}, workers=0, envs=1)
    said = capsys.readouterr().out
    assert "learning begins only after 6:" in said or "learning begins only after 7:" in said
    assert "try algorithm=crossq" in said


def test_the_summary_advises_it_too_once_the_learner_has_idled(tmp_path, capfd):
    algorithm = {"batch_steps": 16, "unroll_steps": 8, "epochs": 1}
    tfdist.train(SMALL, env=toys.Sluggish, algorithm=algorithm, steps=96, workers=0, directory=tmp_path)
    assert "try algorithm=crossq" in capfd.readouterr().err


@pytest.mark.slow
def test_with_a_second_a_step_the_wait_for_the_first_update_is_told_within_a_minute(tmp_path):
    with tfdist_command("train", "env=toys:Sluggish", "env_kwargs.seconds=1", "workers=2", folder=tmp_path) as command:
        command.says("To begin sooner, lower algorithm.batch_steps", seconds=60)
