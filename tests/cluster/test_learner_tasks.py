"""`cluster.learner`: processes that share each update, and are replaced when they are lost."""

import json
import os
import signal
import sys

import numpy as np
import pytest
from network import Network
from processes import free_address, status_of, tfdist_command

import tfdist
from tfdist.cli import main
from tfdist.store.checkpoints import read_latest

SETTINGS = {
    "env": "toys:Drowsy",
    "algorithm": {"batch_steps": 64, "unroll_steps": 16, "minibatch_steps": 32, "epochs": 8, "target_kl": 0.01},
    "model": {"hidden": [8]},
    "evaluation": False,
    "inference": "tensorflow",
    "workers": 1,
}
OPEN = {"security": {"open": True}, "timeouts": {"lease": 5}}
STEPS = 64 * 40


def weights_of(directory):
    return np.concatenate([array.ravel() for array in tfdist.load_policy(directory)._snapshot.weights])


def test_a_killed_and_a_frozen_learner_leave_the_weights_of_an_undisturbed_run(tmp_path):
    config = {**SETTINGS, **OPEN, "steps": STEPS, "cluster": {"learner": [free_address(), free_address()]}}
    (tmp_path / "run.json").write_text(json.dumps(config))

    def learner_once_training_goes_on(rank):
        updates = status_of(tmp_path / "run").get("updates", 0)
        command.until(lambda: status_of(tmp_path / "run").get("updates", 0) > updates, "it trained")
        return next(task["pid"] for task in status_of(tmp_path / "run")["tasks"] if task["name"] == f"learner-{rank}")

    with tfdist_command("train", "run.json", "directory=run", folder=tmp_path) as command:
        os.kill(learner_once_training_goes_on(0), signal.SIGKILL)
        command.until(lambda: command.output.count("will repeat the update") == 1, "it noticed the kill")
        command.until(lambda: status_of(tmp_path / "run")["waiting_for"], "it waited")
        os.kill(learner_once_training_goes_on(1), signal.SIGSTOP)
        assert command.succeeds().count("will repeat the update") == 2
        command.leaves_nothing()
    (tmp_path / "calm.json").write_text(json.dumps(config))
    with tfdist_command("train", "calm.json", "directory=calm", folder=tmp_path) as command:
        assert "will repeat" not in command.succeeds()
    hashes = {json.loads((tmp_path / name / "summary.json").read_text())["weights_sha256"] for name in ("run", "calm")}
    assert len(hashes) == 1


@pytest.mark.parametrize("is_stopped", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["stopped", "given up"])
def test_a_run_that_ends_while_its_learners_are_away_saves_its_update(is_stopped, tmp_path):
    cluster = {"chief": free_address(), "learner": [free_address(), free_address()]}
    config = {**SETTINGS, **OPEN, "steps": STEPS, "cluster": cluster, "directory": "run"}
    (tmp_path / "run.json").write_text(json.dumps(config))
    with tfdist_command("task", "run.json", "--job=chief", "timeouts.join=20", folder=tmp_path) as command:
        if is_stopped:
            command.until(lambda: status_of(tmp_path / "run").get("steps"), "it sampled a batch")
            command.process.terminate()
        assert command.wait() == (128 + signal.SIGTERM if is_stopped else 1), command.output
    assert read_latest(tmp_path / "run/checkpoints", print).snapshot.version == 1


@pytest.mark.parametrize("job", ["chief", "learner"])
def test_learners_from_tf_config_need_an_open_cluster_too(job, monkeypatch, capsys):
    cluster = {"chief": [free_address()], "learner": [free_address(), free_address()]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}}))
    assert main(["task", "env=CartPole-v1", "timeouts.join=1"]) == 2
    assert "security.open=true" in capsys.readouterr().err


@pytest.mark.slow
def test_learners_on_separate_hosts_agree_with_one(tmp_path, tf):
    hosts = [f"learner{rank}" for rank in range(4)]
    cluster = {"chief": "chief:2222", "learner": [f"{host}:2222" for host in hosts]}
    (tmp_path / "run.json").write_text(
        json.dumps({**SETTINGS, "security": {"open": True}, "steps": 64, "cluster": cluster})
    )
    task = [sys.executable, "-m", "tfdist", "task", "run.json"]
    with Network(tmp_path) as network:
        network.add("chief", *hosts)
        network.publish_names()
        commands = [network.start(host, [*task, "--job=learner", f"--index={rank}"]) for rank, host in enumerate(hosts)]
        network.start("chief", [*task, "--job=chief", "directory=shared"]).succeeds()
        for command in commands:
            command.succeeds()
    tfdist.train(SETTINGS, steps=64, directory=tmp_path / "alone")
    np.testing.assert_allclose(weights_of(tmp_path / "shared"), weights_of(tmp_path / "alone"), rtol=1e-4, atol=1e-5)
