"""One run through three starts: interrupted, killed, and finished. Each fixture follows the one before."""

import json
import os
import signal
import socket
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from in_process import code_in
from keys import channel_with_token
from processes import free_address, rows, status_of, tfdist_command, wait_until

import tfdist
from tfdist.cli import main
from tfdist.store.checkpoints import Checkpoint, newest_first

CONFIG = """\
env: toys:Match
algorithm: {batch_steps: 200, unroll_steps: 25, minibatch_steps: 100, epochs: 2, normalize_observations: true}
steps: 1e6
workers: 2
evaluation: {every_episodes: 200, episodes: 10}
directory: my run
"""
QUICK_START = ("xla=false", "inference=tensorflow")  # the first start has the defaults


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    (folder / "run.yaml").write_text(CONFIG)
    with socket.create_server(("127.0.0.1", 0)) as deaf_proxy:
        proxy = f"http://127.0.0.1:{deaf_proxy.getsockname()[1]}"
        env = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "NO_PROXY": "", "CUDA_VISIBLE_DEVICES": "0"}
        run = SimpleNamespace(folder=folder, directory=folder / "my run", config=str(folder / "run.yaml"))
        run.start = lambda *words: tfdist_command("train", "run.yaml", *words, folder=folder, env=env)
        run.latest = lambda: Checkpoint.read(newest_first(run.directory / "checkpoints")[0])
        yield run


@pytest.fixture(scope="module")
def running(run):
    run.ps = free_address()
    with run.start(f"cluster.ps={run.ps}") as command:
        command.until(lambda: status_of(run.directory)["steps"] >= 2400, "version 10 was on the ps")
        yield command


def test_status_lists_the_tasks_that_have_joined_past_a_proxy(run, running, capsys):
    for where in (run.directory, status_of(run.directory)["address"]):
        assert main(["status", str(where), "--json"]) == 0
        status = json.loads(capsys.readouterr().out)
        tasks = [(task["job"], task["index"]) for task in status["tasks"]]
        assert tasks == [("chief", 0), ("worker", 0), ("worker", 1), ("evaluator", 0), ("ps", 0)]
        assert {task["pid"] for task in status["tasks"]} < {process.pid for process in running.family()}
        assert abs(status["steps"] - 200 * status["policy_version"]) <= 200
    assert main(["status", str(run.directory)]) == 0
    assert "worker-1" in capsys.readouterr().out
    assert "Cannot read" not in (run.directory / "logs/worker-0.log").read_text()


def test_the_ps_gives_the_newest_weights_by_name(run, running):
    before = status_of(run.directory)["policy_version"]
    names = {"tfdist": tfdist, "address": run.ps}
    exec(code_in("docs/tensorflow.md", "read_weights("), names)
    assert names["version"] >= before - 1
    assert [shape for name, shape in names["shapes"].items() if name.endswith("kernel")][:2] == [(1, 64), (64, 64)]


def test_the_chief_gives_the_same_weights_as_its_ps(run, running):
    def same_version():
        pair = [tfdist.read_weights(address) for address in (status_of(run.directory)["address"], run.ps)]
        return pair if pair[0].version == pair[1].version else None

    from_chief, from_ps = wait_until(same_version, "both had one version")
    np.testing.assert_equal(from_chief.variables, from_ps.variables)


def test_no_weights_are_read_with_another_token(run, running, monkeypatch):
    monkeypatch.setenv("TFDIST_TOKEN", "0123456789abcdef" * 4)
    for address in (status_of(run.directory)["address"], run.ps):
        with pytest.raises(tfdist.ClusterError, match="the token is wrong"):
            tfdist.read_weights(address)


def test_reading_weights_where_nothing_listens_fails_with_the_address():
    address = free_address()
    with pytest.raises(tfdist.ClusterError, match=f"no ps or chief answers at {address}"):
        tfdist.read_weights(address)


def test_the_chief_answers_the_standard_health_check(run, running):
    with channel_with_token(status_of(run.directory)["address"]) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20)
    assert reply.status == reply.SERVING


def test_only_the_chief_sees_the_gpu(run, running):
    seen = {task["job"]: psutil.Process(task["pid"]).environ() for task in status_of(run.directory)["tasks"]}
    visible = {job: environment["CUDA_VISIBLE_DEVICES"] for job, environment in seen.items()}
    assert visible == {"chief": "0", "worker": "-1", "evaluator": "-1", "ps": "-1"}


def test_a_second_run_is_refused_what_the_first_one_holds(run, running, capsys):
    config = (run.directory / "config.yaml").read_bytes()
    assert main(["train", run.config, f"directory={run.directory}", "seed=9"]) == 2
    assert "in use by another run" in capsys.readouterr().err
    address = status_of(run.directory)["address"]
    assert main(["train", run.config, f"directory={run.folder / 'other'}", f"cluster.chief={address}"]) == 2
    assert f"cannot listen on port {address.split(':')[1]}" in capsys.readouterr().err
    assert (run.directory / "config.yaml").read_bytes() == config


@pytest.fixture(scope="module")
def interrupted(run, running):
    running.says("bottleneck: ")
    os.killpg(running.pid, signal.SIGINT)  # as a terminal does
    running.wait(30)
    return run.latest()


def test_ctrl_c_saves_before_it_ends_every_process(run, running, interrupted):
    assert running.process.returncode == 130
    running.leaves_nothing()
    assert f"Saved step {interrupted.about['counters']['steps']:,}" in running.output
    assert interrupted.about["counters"]["steps"] == rows(run.directory / "metrics.jsonl")[-1]["steps"] >= 2000


def test_the_output_is_plain_lines_with_none_of_tensorflows_noise(running, interrupted):
    starts = ("Training ppo on toys:Match", "The chief learns on")
    starts += ("[0:", "[1:", "[2:", "Evaluation at step", "Saved step", "Waiting for")
    assert [line for line in running.output.splitlines() if not line.startswith(starts)] == []


def test_another_env_is_refused_at_a_directory_that_holds_a_run(run, interrupted, capsys):
    before = {path: path.read_bytes() for path in run.directory.rglob("*") if path.is_file()}
    assert main(["train", run.config, f"directory={run.directory}", "env=CartPole-v1"]) == 2
    assert "whose env is toys:Match, not CartPole-v1" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.directory.rglob("*") if path.is_file()} == before


@pytest.fixture(scope="module")
def killed(run, interrupted):
    """Saves after every update, and is killed while a save is under way."""
    before = newest_first(run.directory / "checkpoints")[0]
    with run.start("checkpoints.every_steps=1", *QUICK_START) as command:
        command.until(lambda: newest_first(run.directory / "checkpoints")[0] != before, "it saved again")
        chief, deadline = psutil.Process(command.pid), time.monotonic() + 60
        while True:
            assert time.monotonic() < deadline
            if list(run.directory.glob("checkpoints/.step*.partial")):
                chief.suspend()
                time.sleep(0.05)
                if list(run.directory.glob("checkpoints/.step*.partial")):
                    break
                chief.resume()
        chief.kill()
        command.wait()
        yield SimpleNamespace(command=command, checkpoint=run.latest())


def test_sigkill_in_the_middle_of_a_save_leaves_only_a_whole_checkpoint(killed, interrupted):
    killed.command.leaves_nothing()
    assert killed.checkpoint.snapshot.version > interrupted.snapshot.version


@pytest.fixture(scope="module")
def finished(run, killed):
    run.steps = killed.checkpoint.about["counters"]["steps"] + 2000
    with run.start(f"steps={run.steps}", "workers=0", *QUICK_START) as command:
        command.succeeds()
        command.leaves_nothing()
        return command


def test_a_resume_goes_on_with_the_whole_training_state(run, killed, finished):
    assert f"Resuming from step {run.steps - 2000:,}" in finished.output
    summary, checkpoint = json.loads((run.directory / "summary.json").read_text()), run.latest()
    updates = run.steps // 200
    assert [summary[key] for key in ("steps", "updates", "policy_version")] == [run.steps, updates, updates]
    assert (summary["episodes"], summary["weights_sha256"]) == (run.steps // 5, checkpoint.snapshot.sha256())
    assert checkpoint.state["optimizer/0"] == 4 * updates
    assert checkpoint.snapshot.weights[-3] == checkpoint.state["rewards/moments"][0] == run.steps
    assert rows(run.directory / "metrics.jsonl")[-1]["learning_rate"] <= 1e-3 * 2000 / run.steps
    assert not list(run.directory.glob("checkpoints/.*"))


def test_the_logs_hold_each_row_once(run, finished):
    steps = [row["steps"] for row in rows(run.directory / "metrics.jsonl")]
    assert steps == sorted(set(steps))
    evaluations = rows(run.directory / "evaluations.jsonl")
    total = run.steps // 5
    assert [row["training_episodes"] for row in evaluations] == sorted({*range(0, total, 200), total})
    assert {row["episodes"] for row in evaluations} == {10}


def test_tensorboard_shows_the_same_rows(run, finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(run.directory / "tensorboard")).Reload()
    logged = rows(run.directory / "metrics.jsonl")
    assert [event.step for event in board.Scalars("policy/approx_kl")] == [row["steps"] for row in logged]
    assert {"entropy", "clip_fraction", "explained_variance", "policy_lag", "info/hit"} < set(logged[-1])


@pytest.mark.parametrize("more", [["--best"], pytest.param([], marks=pytest.mark.slow)], ids=["best", "default"])
def test_each_tool_reads_the_result(run, finished, more, capsys):
    assert main(["evaluate", str(run.directory), "--episodes", "7", "--json", *more]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["mean_return"], scores["std_return"], scores["episodes"]) == (5, 0, 7)
    policy = tfdist.load_policy(run.directory)
    assert [policy.act(np.float32([cue])) for cue in (-1, 1)] == [0, 1]
    assert main(["evaluate", str(run.directory), "--env", "CartPole-v1"]) == 2
    assert main(["plot", str(run.directory)]) == 0
    assert (run.directory / "plot.png").stat().st_size > 10_000
