"""`cluster.learner`: processes that share each update, and are replaced when they are lost."""

import contextlib
import json
import logging
import os
import signal
import sys

import numpy as np
import pytest
from network import Network
from processes import free_address, is_alive, status_of, tfdist_command, wait_until

import tfdist
from tfdist.cli import main
from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.control.membership import ClusterIdentity
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.processes.child import Exit
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.spec import place
from tfdist.store.checkpoints import read_latest
from tfdist.training.loop import run_training

SETTINGS = {
    "env": "toys:Drowsy",
    "algorithm": {"batch_steps": 64, "unroll_steps": 16, "minibatch_steps": 32, "epochs": 4, "target_kl": 0.01},
    "model": {"hidden": [8]},
    "evaluation": False,
    "inference": "tensorflow",
    "workers": 1,
}
OPEN = {"security": {"open": True}, "timeouts": {"lease": 5}}
STEPS = 64 * 40


def weights_of(directory):
    return np.concatenate([array.ravel() for array in tfdist.load_policy(directory)._snapshot.weights])


class Saboteur(tfdist.Callback):
    """Sends the first signal to one learner after the first update, and any second to the other after the second."""

    def __init__(self, directory, signals):
        self.directory = directory
        self.signals = signals

    def learners(self):
        tasks = status_of(self.directory)["tasks"]
        return {task["index"]: task["pid"] for task in tasks if task["job"] == "learner" and is_alive(task["pid"])}

    def on_update(self, update):
        if update.policy_version <= len(self.signals):
            rank = update.policy_version - 1
            pid = wait_until(lambda: self.learners().get(rank), "the status to list the learner")
            os.kill(pid, self.signals[rank])


@pytest.mark.parametrize(
    "signals",
    [[signal.SIGSTOP], pytest.param([signal.SIGKILL, signal.SIGSTOP], marks=pytest.mark.slow)],
    ids=["frozen", "killed and frozen"],
)
def test_a_lost_learner_leaves_the_weights_of_an_undisturbed_run(signals, tmp_path):
    cluster, steps = {"learner": [free_address(), free_address()]}, 64 * (len(signals) + 1)
    config = tfdist.Config(**SETTINGS, **OPEN, steps=steps, cluster=cluster, directory=tmp_path / "run")
    saboteur = Saboteur(config.directory, signals)
    result = run_training(config, [saboteur], start_loopback_tasks=True)
    log = (tmp_path / "run/logs/chief.log").read_text()
    assert log.count("will repeat the update") == len(signals)
    assert "learners took" not in log, "each update has waited for them to start, so none shows their speed"
    assert saboteur.learners() == {}
    calm = tfdist.train(SETTINGS, steps=steps, workers=0, learners=2, directory=tmp_path / "calm")
    assert result.weights_sha256 == calm.weights_sha256


def test_a_workers_error_leaves_the_update_to_the_chief_so_that_it_can_save(tf):
    from tfdist.cluster.learners.processes import ProcessLearners
    from tfdist.policy.sharding import LearnersGone

    config = tfdist.Config(**SETTINGS, **OPEN, cluster={"chief": "a:1", "learner": ["b:1", "c:1"]})
    log = logging.getLogger()
    coordinator = Coordinator(RunPlan(config, place(config), 0, "session"), ClusterIdentity("run", "secret"), None, log)
    coordinator.membership.note_exit(Exit("worker-0", 1, "failed", "its env raised"))
    with contextlib.closing(Interrupts()) as interrupts, pytest.raises(LearnersGone):
        ProcessLearners(coordinator, interrupts, log).run(None, [])
    assert isinstance(coordinator.membership.failure, tfdist.EnvError)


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
