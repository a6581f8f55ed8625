"""Runs that are started again, and runs whose storage fails."""

import json
import os
import shutil
import signal
import sys
import urllib.request
from types import SimpleNamespace

import pytest
import toys
from in_process import QUICK
from processes import ROOT, Command, free_address, program, rows, status_of, tfdist_command
from prometheus_client.parser import text_string_to_metric_families

import tfdist
from tfdist.store import tracked
from tfdist.store.checkpoints import read_latest

RELEASED = ROOT / "tests/released/format-1"
SMALL = {**QUICK, "algorithm": {"batch_steps": 10, "unroll_steps": 10, "epochs": 1}}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"http://127.0.0.1:{port}/metrics", timeout=20).read().decode()
    return {sample.name: sample for family in text_string_to_metric_families(text) for sample in family.samples}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A run of the first release that has been moved and has an empty run.json, resumed with one change."""
    run = shutil.copytree(RELEASED / "dqn", tmp_path_factory.mktemp("resumed") / "moved")
    (run / "run.json").write_text("")
    port, scrapes = int(free_address().split(":")[1]), []

    class Scrape(tfdist.Callback):
        def on_update(self, update):
            scrapes.append(scrape(port))

    changes = {"steps": 128, "algorithm": {"discount": 0.5}, "model": {"activation": "relu"}, "metrics_port": port}
    result = tfdist.train(run, **changes, workers=0, inference="tensorflow", callbacks=[Scrape()])
    return SimpleNamespace(run=run, result=result, scrapes=scrapes)


def test_a_moved_run_resumes_with_what_it_stored(resumed):
    about = read_latest(resumed.run / "checkpoints", print).about
    assert (resumed.result.steps, resumed.result.updates, about["network_revision"]) == (128, 4, 1)
    assert {"replay_steps": 100, "discount": 0.5}.items() <= about["settings"]["algorithm"].items()


def test_each_change_is_logged_with_its_step(resumed):
    changes = {row["setting"]: row for row in rows(resumed.run / "changes.jsonl")}
    assert changes.keys() == {"steps", "algorithm.discount", "model.activation", "metrics_port", "inference", "workers"}
    assert changes["algorithm.discount"] == {"steps": 64, "setting": "algorithm.discount", "old": 0.99, "new": 0.5}
    log = (resumed.run / "logs/chief.log").read_text()
    assert "Warning: at step 64, this start changes algorithm.discount from 0.99 to 0.5" in log
    assert "The chief learns on" in log


def test_only_prometheus_counters_start_from_0_at_a_resume(resumed):
    first = resumed.scrapes[0]
    found = [first[f"tfdist_{name}"].value for name in ("steps_total", "run_steps", "run_target_steps")]
    assert found == [32, 96, 128]
    assert list(first["tfdist_tasks"].labels) == ["role"]


def test_a_finished_run_that_is_started_again_is_untouched(resumed, capfd):
    before = files_in(resumed.run)
    again = tfdist.train(directory=resumed.run, warm_start="other", workers=0)
    assert (again.weights_sha256, again.evaluation.returns) == (
        resumed.result.weights_sha256,
        resumed.result.evaluation.returns,
    )
    assert files_in(resumed.run) == before
    assert "warm_start is not used" in capfd.readouterr().err


def test_a_finished_run_lists_the_learning_settings_that_it_refuses(resumed):
    before = files_in(resumed.run)
    with pytest.raises(
        tfdist.ConfigError, match=r"nothing would be trained.*activation from relu to tanh; seed from 0 to 5"
    ):
        tfdist.train(directory=resumed.run, seed=5, model={"activation": "tanh"}, workers=0)
    assert files_in(resumed.run) == before


def test_a_run_with_every_standard_stream_closed_records_its_success_rate(tmp_path):
    (tmp_path / "winning.py").write_text(
        "import toys\nclass Win(toys.Match):\n    def step(self, action):\n        print('a step')\n"
        "        return *super().step(action)[:4], {'is_success': self.age == 5, 'age': self.age}\n"
    )
    settings = {**SMALL, "workers": 1, "progress": True, "env": "winning:Win", "steps": 10, "directory": "run"}
    (tmp_path / "run.json").write_text(json.dumps(settings))
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with tfdist_command("train", "run.json", folder=tmp_path, prefix=closing) as command:
        command.succeeds()
    _, row = rows(tmp_path / "run/evaluations.jsonl")
    assert (row["success_rate"], row["info"]) == (1, {"age": 5, "is_success": 1})
    assert "success rate 100%" in (tmp_path / "run/logs/chief.log").read_text()
    assert b"evaluation/success_rate" in next(tmp_path.glob("run/tensorboard/*")).read_bytes()


class AtSecondUpdate(tfdist.Callback):
    def __init__(self, action):
        self.action = action

    def on_update(self, update):
        if update.policy_version == 2:
            self.action()


def test_a_run_whose_directory_is_deleted_saves_there_again(tmp_path):
    run = tmp_path / "run"
    delete = AtSecondUpdate(lambda: shutil.rmtree(run, ignore_errors=True))
    with pytest.raises(tfdist.TfdistError, match="was deleted or moved"):
        tfdist.train(SMALL, env=toys.Match, evaluation=False, directory=run, callbacks=[delete])
    status = status_of(run)
    assert (status["state"], status["steps"]) == ("failed", 10 * tfdist.load_policy(run).version)
    assert {"run.json", "config.yaml"} < set(os.listdir(run))


@pytest.mark.slow
def test_a_run_whose_disk_is_full_is_saved_elsewhere(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "temporary").mkdir()
    script = (
        "import contextlib, os, processes, tfdist\n"
        "class Fill(tfdist.Callback):\n"
        "    def on_checkpoint(self, saved):\n"
        "        processes.wait_until(lambda: os.path.exists('disk/run/status.json'), 'a status')\n"
        "        with contextlib.suppress(OSError), open('disk/filler', 'ab', 0) as file:\n"
        "            while True: file.write(bytes(4096))\n"
        f"tfdist.train({SMALL!r}, env='toys:Match', evaluation=False, directory='disk/run', callbacks=[Fill()],\n"
        "             checkpoints={'every_steps': 20})\n"
    )
    shell = 'mount -t tmpfs -o size=4m none disk || exit 77; "$@"; cp disk/run/status.json .'
    words = [program("unshare"), "-rm", "sh", "-c", shell, "sh", sys.executable, "-c", script]
    with Command(words, tmp_path, {"TMPDIR": str(tmp_path / "temporary")}) as command:
        if command.wait() == 77 or command.output.startswith("unshare:"):
            pytest.skip("needs user namespaces")
    assert "No space left on device" in command.output
    (rescued,) = tmp_path.glob("temporary/tfdist-run-*")
    assert f"is saved in {rescued} instead" in command.output
    status = status_of(tmp_path)
    assert (status["state"], status["steps"]) == ("failed", 10 * tfdist.load_policy(rescued).version)


def dense_model(activation):
    import keras

    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(8, activation), keras.layers.Dense(2)])


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory, tf):
    """A loop that gets SIGTERM between its second update and `publish`, after another chief has closed."""
    import keras

    run, track = tmp_path_factory.mktemp("interrupted"), {"optimizer": keras.optimizers.Adam(0.1), "notes": {"n": 0}}
    spaces = {"observation_space": toys.Match.observation_space, "action_space": toys.Match.action_space}
    other = tfdist.Chief(**spaces, inference="tensorflow")

    def loop():
        with tfdist.Chief(
            QUICK, env=toys.Match, model=dense_model("tanh"), directory=run, track=track, xla=True
        ) as chief:
            other.close()
            assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL, "which would end this process"
            for _ in chief.batches(batch_steps=10, unroll_steps=10):
                variables = chief.trainable_variables
                track["optimizer"].apply([tf.ones_like(variable) for variable in variables], variables)
                track["notes"]["n"] += 1
                if track["notes"]["n"] == 2:
                    signal.raise_signal(signal.SIGTERM)
                chief.publish()

    with pytest.raises(SystemExit):
        loop()
    return run


def test_a_loop_that_is_stopped_in_mid_update_is_saved_as_it_last_published(interrupted):
    checkpoint, notes = read_latest(interrupted / "checkpoints", print), {}
    tracked.restore({"notes": notes}, checkpoint.state, [])
    found = (checkpoint.snapshot.version, checkpoint.state["optimizer/0"], notes["n"])
    assert (found, checkpoint.about["counters"]["steps"]) == ((1, 1, 1), 10)


def test_a_chief_warns_of_a_setting_that_it_does_not_use(interrupted):
    assert "Warning: xla is not used" in (interrupted / "logs/chief.log").read_text()


def test_a_model_of_the_users_that_makes_something_else_of_the_stored_weights_is_refused(interrupted, tmp_path):
    run = shutil.copytree(interrupted, tmp_path / "run")
    with pytest.raises(tfdist.ConfigError, match="acts otherwise than the one that trained its weights"):
        tfdist.Chief(run, model=dense_model("relu"))
    with tfdist.Chief(run, model=dense_model("tanh"), inference="auto") as chief:
        assert chief.steps == 10
