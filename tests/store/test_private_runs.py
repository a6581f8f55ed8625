"""A real run is its owner's alone, stores no secret, and outlives the deletion of what it can do without."""

import json
import os
import shutil
import stat
import zipfile

import paid
import pytest
from processes import ROOT, rows, wait_until

import tfdist

SMALL = {
    "algorithm": {"batch_steps": 10, "unroll_steps": 10, "epochs": 1},
    "model": {"hidden": [4]},
    "evaluation": {"episodes": 1},
    "workers": 1,
    "xla": False,
    "inference": "tensorflow",
    "progress": False,
}
PASSWORD = "set-while-it-runs"


def files_that_hold(folder, text):
    def contents(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in contents(path)]


class Meddler(tfdist.Callback):
    """Sets a secret on the envs, and deletes all that the run can do without."""

    def __init__(self, run):
        self.run = run

    def on_update(self, update):
        if update.policy_version == 1:
            update.run.set_env(password=PASSWORD)
            self.worker_log = self.run / "logs/worker-0.log"
            wait_until(lambda: f"with {'*' * len(paid.KEY)}" in self.worker_log.read_text(), "the key to be blanked")
            self.log_modes = {stat.S_IMODE(path.stat().st_mode) for path in self.run.glob("logs/*")}
        if update.policy_version == 2:
            for name in ("tensorboard", "logs"):
                shutil.rmtree(self.run / name)
            for name in ("status.json", ".lock", "run.json", "metrics.jsonl"):
                (self.run / name).unlink(missing_ok=True)
            wait_until((self.run / "logs").exists, "the logs folder")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("private") / "run"
    meddler = Meddler(run)
    kwargs = {"api_key": paid.KEY, "db": {"host": "far", "password": "the-db-password"}}
    umask = os.umask(0)
    try:
        result = tfdist.train(SMALL, env="paid:make", env_kwargs=kwargs, steps=40, directory=run, callbacks=[meddler])
    finally:
        os.umask(umask)
    return result, meddler


def test_a_run_goes_on_when_what_is_not_essential_is_deleted(trained):
    result, _ = trained
    assert rows(result.directory / "metrics.jsonl")[-1]["steps"] == result.steps == 40
    assert b"totals/steps" in next(result.directory.glob("tensorboard/*")).read_bytes()
    assert json.loads((result.directory / "status.json").read_text())["state"] == "finished"


def test_a_new_run_is_its_owners_alone_whatever_the_umask(trained):
    result, meddler = trained
    assert [path.name for path in (result.directory, *result.directory.rglob("*")) if path.stat().st_mode & 0o77] == []
    assert meddler.log_modes == {0o600}


@pytest.mark.parametrize("secret", [paid.KEY, "the-db-password", PASSWORD])
def test_no_file_of_a_run_holds_a_secret(trained, secret):
    assert files_that_hold(trained[0].directory, secret) == []


def test_evaluate_asks_for_the_secrets_by_name(trained):
    with pytest.raises(tfdist.ConfigError, match=r"env_kwargs\.api_key, env_kwargs\.db\.password: a secret is not"):
        tfdist.evaluate(trained[0].directory)


def test_evaluate_completes_the_stored_arguments_with_the_secrets(trained, monkeypatch):
    monkeypatch.setenv("PAID_KEY", paid.KEY)
    secrets = {"api_key": "${env:PAID_KEY}", "db": {"password": "the-db-password"}}
    assert tfdist.evaluate(trained[0].directory, episodes=1, env_kwargs=secrets).episodes == 1


def test_an_export_follows_the_umask(trained, tmp_path):
    umask = os.umask(0o022)
    try:
        tfdist.export(trained[0].directory, tmp_path / "policy.tflite")
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "policy.tflite").stat().st_mode) == 0o644


def test_an_envs_error_does_not_repeat_a_key_from_the_environment(trained, tmp_path, monkeypatch, capfd):
    run = shutil.copytree(trained[0].directory, tmp_path / "run")
    monkeypatch.setenv("PAID_KEY", "an-expired-key")
    kwargs = {"api_key": "${env:PAID_KEY}", "db": {"password": "the-db-password"}}
    with pytest.raises(tfdist.EnvError, match=r"key=\$\{env:PAID_KEY\} has refused") as raised:
        tfdist.train(run, env_kwargs=kwargs, steps=50)
    assert "an-expired-key" not in str(raised.value)
    assert files_that_hold(run, "an-expired-key") == []
    assert "the envs start without password" in capfd.readouterr().err


def test_a_run_that_stored_a_secret_resumes_without_storing_it_again(tmp_path):
    run = shutil.copytree(ROOT / "tests/support/paid-run-of-0.2", tmp_path / "run")
    earlier = files_that_hold(run / "checkpoints", paid.KEY)
    assert "config.yaml" in files_that_hold(run, paid.KEY)
    assert tfdist.train(run, steps=30, workers=0).steps == 30
    assert set(files_that_hold(run, paid.KEY)) <= set(earlier)
    assert tfdist.load_policy(run).version == 3
