"""`set_env` and `log` in real runs."""

import os
import signal

import gymnasium
import numpy as np
import pytest
from in_process import QUICK
from processes import ROOT, free_address, rows, status_of, tfdist_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Graded

import tfdist
from tfdist.store.checkpoints import read_latest

SMALL = {"env": "toys:Graded", "model": {"hidden": [4]}, "inference": "tensorflow"}


def levels(batch):
    """Those that the envs showed at their steps, and that their episodes were reset at."""
    return [np.unique(batch.observations[..., column]).tolist() for column in (Graded.LEVEL, Graded.LEVEL_AT_RESET)]


def test_a_level_reaches_only_the_training_envs_through_every_kind_of_restart(tmp_path):
    address, directory = free_address(), tmp_path / "run"
    settings = {**SMALL, "directory": directory, "cluster": {"chief": address, "worker": []}, "envs_per_worker": 1}
    with tfdist_command("worker", address, folder=tmp_path) as remote:
        with pytest.raises(KeyboardInterrupt), tfdist.Chief(settings) as chief:  # noqa: PT012
            batches = chief.batches(batch_steps=2, unroll_steps=2)
            assert levels(next(batches)) == [[0], [0]]
            chief.set_env(level=3)
            assert (next(batches).next_observations[..., Graded.LEVEL] == 3).all()

            def worker():
                return [task["pid"] for task in status_of(directory)["tasks"] if task["job"] == "worker"]

            os.kill(remote.until(worker, "it joined")[0], signal.SIGKILL)
            assert levels(next(batches)) == [[3], [3]]
            chief.set_env(level=5)
            raise KeyboardInterrupt
        with tfdist.Chief(settings, evaluation={"episodes": 1}) as chief:
            assert chief.env_state == {"level": 5}
            assert levels(next(chief.batches(batch_steps=2, unroll_steps=2))) == [[5], [5]]
            chief.publish()
        remote.succeeds()
    assert rows(directory / "evaluations.jsonl")[-1]["info"] == {"level": 0}


def test_a_run_keeps_only_the_values_that_were_accepted(tmp_path):
    class Raise(tfdist.Callback):
        def on_update(self, update):
            run = update.run
            calls = {
                "no attribute or settable property 'levle'.*did you mean 'level'": lambda: run.set_env(
                    level=9, levle=1
                ),
                "level: module is not plain data": lambda: run.set_env(level=gymnasium),
                "log: expected names with single numbers": lambda: run.log(level=[1, 2]),
                "the run itself logs steps": lambda: run.log(steps=1),
                "the run itself logs learning_rate": lambda: run.log(learning_rate=1),
                "over the limit of 16 MiB": lambda: run.set_env(level="x" * 2**24),
            }
            for said, call in calls.items():
                with pytest.raises(tfdist.ConfigError, match=said):
                    call()
            with pytest.raises(TypeError):
                run.env_state["level"] = 1
            assert update.metrics["final/level"] == run.env_state.get("level", 0)
            run.set_env(level=[1, 2, -1][update.policy_version - 1])
            run.log(difficulty=update.policy_version)

    algorithm = {"batch_steps": 16, "unroll_steps": 8}
    with pytest.raises(tfdist.EnvError, match=r"(?s)raised in set_env.*a level is at least 0"):
        tfdist.train(SMALL | QUICK, algorithm=algorithm, evaluation=False, directory=tmp_path, callbacks=[Raise()])
    checkpoint = read_latest(tmp_path / "checkpoints", print)
    assert (checkpoint.about["env_state"], checkpoint.snapshot.version) == ({"level": "2"}, 3)
    assert rows(tmp_path / "metrics.jsonl")[-1]["difficulty"] == 3
    assert EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/difficulty")[-1].value == 3


@pytest.mark.slow
def test_the_example_is_not_solved_in_the_same_steps_without_its_curriculum(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = (ROOT / "docs/examples/curriculum.py").read_text()
    exec(source.replace("callbacks=[Curriculum()],", "workers=0,"), {"__name__": "example"})
    assert "in 0% of episodes" in capsys.readouterr().out
