"""One chief lives through each fault in turn, until the last ends it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from processes import is_alive, status_of, tfdist_command, wait_until
from toys import Puppet

import tfdist
from tfdist.cluster.processes.supervisor import MAX_LOG_BYTES
from tfdist.envs.pool import CRASH_LOOP
from tfdist.reporting.progress import describe


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    settings = {"workers": 2, "envs_per_worker": 2, "timeouts": {"env": 4, "lease": 2}, "directory": folder / "run"}
    with tfdist.Chief(
        env=Puppet, env_kwargs={"folder": folder}, restart_on=ConnectionError, inference="tensorflow", **settings
    ) as chief:
        batches = chief.batches(batch_steps=16, unroll_steps=4)
        run = SimpleNamespace(chief=chief, folder=folder, directory=folder / "run", seen=[])
        run.log = (folder / "run/logs/chief.log").read_text

        def batch():
            run.seen.append(next(batches))
            assert run.seen[-1].rewards.shape == (4, 4)
            return run.seen[-1]

        def both_workers():
            """The pids of two live workers, once both sample again."""
            return wait_until(
                lambda: len(pids := set(batch().observations[..., Puppet.PID].flat)) == 2 and pids, "two workers"
            )

        run.batch, run.both_workers = batch, both_workers
        both_workers()
        yield run


def test_a_worker_that_segfaults_is_replaced(run):
    before = run.both_workers()
    (run.folder / "segfault").touch()
    run.batch()
    assert len(run.both_workers() - before) == 1
    assert "was killed by SIGSEGV. It is being replaced; at most 8 steps were lost" in run.log()
    assert "toys.py" in run.log()


def test_crashes_with_deliveries_between_them_are_no_crash_loop(run):
    for _ in range(2 * CRASH_LOOP - 1):  # so one of the two workers has at least CRASH_LOOP
        before = run.both_workers()
        (run.folder / "segfault").touch()
        run.batch()
        assert run.both_workers() != before


def test_a_worker_that_hangs_is_replaced_with_its_stack_logged(run):
    before = run.both_workers()
    (run.folder / "hang").touch()
    run.batch()
    (hung,) = before - run.both_workers()
    assert not is_alive(int(hung))
    assert "longer than timeouts.env" in run.log()
    assert "wait_for_a_licence_that_never_comes" in run.log()


def test_a_frozen_worker_is_replaced(run):
    frozen = int(min(run.both_workers()))
    os.kill(frozen, signal.SIGSTOP)
    run.batch()
    assert frozen not in run.both_workers()
    assert "was frozen for longer than timeouts.lease" in run.log()


def test_a_lost_connection_replaces_only_that_env(run):
    before, made = run.both_workers(), {path: path.stat().st_mtime_ns for path in run.folder.glob("made-*")}
    (run.folder / "disconnect").touch()
    assert run.both_workers() == before
    assert sum(path.stat().st_mtime_ns != moment for path, moment in made.items()) == 1
    assert "raised ConnectionResetError('the simulator hung up') at step" in run.log()


def test_what_an_env_prints_is_capped(run):
    (run.folder / "shout").touch()
    run.batch()

    def sizes():
        return [path.stat().st_size for path in run.directory.glob("logs/worker-*")]

    wait_until(lambda: max(sizes()) == MAX_LOG_BYTES and sum(sizes()) < 2.1 * MAX_LOG_BYTES, sizes, 10)


def test_a_killed_ps_is_replaced_with_the_newest_weights(run):
    def ps_pids():
        return [task["pid"] for task in status_of(run.directory)["tasks"] if task["job"] == "ps"]

    (before,) = wait_until(ps_pids, "the status to list the ps")
    os.kill(before, signal.SIGKILL)
    run.chief.publish()
    assert (run.batch().policy_versions == run.chief.policy.version).all()
    wait_until(lambda: ps_pids() not in ([], [before]), "a new ps")


def test_the_global_generators_differ_in_each_worker_process(run):
    run.seen.clear()
    run.both_workers()
    (run.folder / "segfault").touch()
    run.batch()
    run.both_workers()
    observations = np.concatenate([batch.observations for batch in run.seen]).reshape(-1, 6)
    assert len(set(observations[:, Puppet.PID])) == 3
    draws = [tuple(row) for row in observations[:, [Puppet.PYTHON_RANDOM, Puppet.NUMPY_RANDOM]]]
    assert len(set(draws)) == len(draws)


def test_a_slow_env_shows_its_progress_for_longer_than_the_lease(run):
    before = run.both_workers()
    (run.folder / "slow").touch()
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(run.batch)
        wait_until(lambda: 4 <= status_of(run.directory).get("sampled_steps", 0) < 16, "progress within the batch")
        assert set(batch.result().observations[..., Puppet.PID].flat) == before
    (run.folder / "slow").unlink()


def test_the_default_model_has_a_value_for_each_step_of_a_batch(run):
    batch = run.batch()
    np.testing.assert_allclose(
        run.chief.values(batch.observations)[1], run.chief.model(batch.observations[1])["value"], atol=1e-5
    )


def test_weights_that_are_not_finite_are_never_published(run):
    variable, version = run.chief.trainable_variables[0], run.chief.policy.version
    good = variable.numpy()
    variable.assign(good * np.nan)
    with pytest.raises(tfdist.TfdistError, match=r"at step [\d,]+ made loss, .*kernel NaN or infinite"):
        run.chief.publish({"loss": np.nan})
    np.testing.assert_array_equal(variable.numpy(), good)
    assert (run.batch().policy_versions == version).all()


def test_an_env_that_raises_shows_its_own_traceback_within_5_seconds(run):
    children = psutil.Process().children(recursive=True)
    (run.folder / "raise").touch()
    start = time.monotonic()
    with pytest.raises(tfdist.EnvError, match=r"worker-\d: env \d .* raised at step") as raised, run.chief:
        run.batch()
    assert time.monotonic() - start < 5
    assert 'raise OverflowError("the tank is full")' in str(raised.value)
    assert not [child for child in children if is_alive(child.pid)]
    assert status_of(run.directory)["state"] == "failed"
    assert tfdist.load_policy(run.directory).version == run.chief.policy.version


def test_a_run_tells_of_its_workers_troubles(tmp_path, capsys):
    (tmp_path / "segfault").touch()
    small = {"algorithm": {"batch_steps": 8, "unroll_steps": 8}, "steps": 32, "xla": False, "evaluation": False}
    tfdist.train(
        small,
        model={"hidden": [2]},
        inference="tensorflow",
        env=Puppet,
        env_kwargs={"folder": tmp_path},
        workers=2,
        directory=tmp_path / "run",
    )
    said = "".join(capsys.readouterr())
    assert ("1 of its 2 workers stand idle" in said, "Workers were replaced 1 time." in said) == (True, True)
    assert "restarts 1" in describe(status_of(tmp_path / "run"))


def test_a_crash_loop_ends_the_run_with_exit_1(tmp_path):
    (tmp_path / "always-segfault").touch()
    words = ["env=toys:Puppet", "env_kwargs.folder=.", "workers=1", "inference=tensorflow", "xla=false"]
    with tfdist_command("train", *words, "model.hidden=[2]", folder=tmp_path) as command:
        assert command.wait() == 1
        assert "died 5 times in a row" in command.output
        assert "SIGSEGV" in command.output.rpartition("Error:")[2]
        command.leaves_nothing()


@pytest.mark.parametrize(
    ("broken", "where"),
    [
        ("control.cluster.read_report", "the chief's Report call"),
        ("control.membership.Deadlines.pass_time", "the chief's clock thread"),
        ("ps.publisher.Publisher._fill", "the chief's publisher thread"),
    ],
)
def test_an_unexpected_error_in_the_chief_fails_the_run_with_its_traceback(broken, where, monkeypatch):
    def slip(*_, **__):
        raise KeyError("a slip")

    monkeypatch.setattr(f"tfdist.cluster.{broken}", slip)
    small = {"workers": 1, "model": {"hidden": [2]}, "inference": "tensorflow"}
    with (
        pytest.raises(tfdist.TfdistError, match=f'(?s){where} failed.*raise KeyError."a slip".'),
        tfdist.Chief(small, env="toys:Match") as chief,
    ):
        chief.episodes(1)
