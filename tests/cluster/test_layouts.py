"""The same training in one command, as separate tasks, and against a stock server. They overlap in time."""

import contextlib
import hashlib
import json
import sys

import pytest
import toys
from in_process import code_in
from processes import ROOT, Command, free_address, rows, tfdist_command

import tfdist
from tfdist.training.loop import run_training

SETTINGS = {
    "env": "toys:Noisy",
    "algorithm": {"batch_steps": 120, "unroll_steps": 20, "minibatch_steps": 60, "epochs": 2},
    "steps": 1200,
    "xla": False,
    "inference": "tensorflow",
    "envs_per_worker": 2,
    "evaluation": {"every_steps": 600, "env": "toys:Endless", "max_episode_steps": 30},
}
STOCK_SERVER = """
import json, sys, tensorflow as tf
from tfdist.cluster.tensorflow_ports import hold_to_loopback
cluster = json.loads(sys.argv[1])
server = tf.distribute.Server(tf.train.ClusterSpec(cluster), job_name="ps", task_index=0, start=False)
hold_to_loopback(int(cluster["ps"][0].split(":")[1]))  # only so that the test opens no port to other hosts
server.start()
server.join()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    (folder / "run.json").write_text(json.dumps(SETTINGS))
    return folder


@pytest.fixture(scope="module")
def tasks(folder):
    cluster = {"chief": [free_address()], "ps": [free_address()], "worker": [free_address(), free_address()]}
    with contextlib.ExitStack() as stack:

        def start(job, index=0):
            env = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}
            words = ["task", "run.json", "directory=tasks", "evaluation=false"]
            return stack.enter_context(tfdist_command(*words, folder=folder, env=env))

        commands = [start("worker", 1)]
        commands[0].says(f"Waiting for the chief at {cluster['chief'][0]}")
        commands.append(start("chief"))
        commands[0].says("has reached the chief")
        commands.append(start("ps"))
        script = [ROOT / "launch/task.sh", "worker", "0", "run.json"]
        env = {"TF_CONFIG": json.dumps({"cluster": cluster}), "TFDIST_PYTHON": sys.executable}
        commands.append(stack.enter_context(Command(script, folder, env)))
        yield commands


@pytest.fixture(scope="module")
def stock_server(folder):
    """A plain TensorFlow server that lists the whole cluster. Gives the `cluster` setting that uses it."""
    cluster = {"chief": [free_address()], "ps": [free_address()], "worker": [free_address(), free_address()]}
    with Command([sys.executable, "-c", STOCK_SERVER, json.dumps(cluster)], folder):
        yield {"chief": cluster["chief"], "ps": cluster["ps"]}


@pytest.fixture(scope="module")
def result(folder, tasks, stock_server):
    """The same run as the tasks', in one command, with a stock server as its ps."""
    settings = {"cluster": stock_server, "security": {"open": True}, "directory": folder / "stock"}
    return tfdist.train(folder / "run.json", workers=2, **settings)


def test_separate_tasks_started_in_any_order_all_exit_0(tasks, result):
    tasks[1].succeeds()
    for command in tasks:
        command.succeeds(30)
        command.leaves_nothing()


def test_one_layout_gives_the_same_weights_however_it_is_started(folder, tasks, result):
    tasks[1].succeeds()
    assert json.loads((folder / "tasks/summary.json").read_text())["weights_sha256"] == result.weights_sha256


def test_the_last_weights_can_be_read_from_a_stock_server(stock_server, result):
    version, weights = tfdist.read_weights(stock_server["ps"][0], security={"open": True})
    digest = hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).hexdigest()
    assert (version, digest) == (result.policy_version, result.weights_sha256)


def test_a_finished_run_started_again_returns_its_result_with_no_worker(folder, result):
    cluster = {"chief": free_address(), "worker": []}
    again = tfdist.train(folder / "run.json", cluster=cluster, directory=result.directory, timeouts={"join": 60})
    assert (again.steps, again.weights_sha256) == (result.steps, result.weights_sha256)
    assert (again.evaluation.returns, again.evaluation.policy.version) == (result.evaluation.returns, 10)


def test_evaluation_reports_the_capped_episodes_of_the_held_out_env(result):
    logged = rows(result.directory / "evaluations.jsonl")
    found = [(row["steps"], row["policy_version"], row["episodes"], row["capped_episodes"]) for row in logged]
    assert found == [(0, 0, 10, 10), (600, 5, 10, 10), (1200, 10, 10, 10)]
    assert result.evaluation.returns == (30,) * 10


def test_a_stock_server_is_the_ps_of_an_open_cluster(folder, result):
    assert (result.steps, result.policy.action_space) == (1200, toys.Match.action_space)
    assert [path.read_text() for path in (folder / "stock/logs").glob("worker-*.log")] == ["", ""]


def test_a_stock_server_is_refused_unless_the_cluster_is_open(folder, stock_server):
    live = {"observation_space": toys.Match.observation_space, "action_space": toys.Match.action_space}  # no workers
    with pytest.raises(tfdist.ConfigError, match=r"cluster\.ps: .* set security\.open=true"):
        tfdist.train(live, cluster=stock_server, xla=False, inference="tensorflow", directory=folder / "closed")


def test_plain_tensorflow_reads_the_ps_of_an_open_cluster_as_the_docs_say(tmp_path):
    address, names = free_address(), {}

    class Reader(tfdist.Callback):
        def on_update(self, update):
            if update.policy_version == 2:  # so version 1 has sampled a batch
                exec(code_in("docs/formats.md", "VarHandleOp").replace("localhost:2223", address), names)

    settings = SETTINGS | {"env": "toys:Match", "steps": 240, "evaluation": False, "workers": 1}
    config = tfdist.Config(**settings, cluster={"ps": address}, security={"open": True}, directory=tmp_path)
    run_training(config, [Reader()], start_loopback_tasks=True)
    assert names["header"]["version"] >= 1
    assert [array.shape for array in names["weights"].values()][:2] == [(1, 64), (64,)]
    assert "security.open is set" in (tmp_path / "logs/chief.log").read_text()
