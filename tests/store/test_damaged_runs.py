"""What a run's directory does about damage, deleted files, a second chief, and other users."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import stat
import tracemalloc
import zipfile

import pytest
from processes import ROOT

import tfdist
from tfdist.config.writing import plain
from tfdist.reporting.tensorboard import TensorBoardWriter
from tfdist.store import checkpoints
from tfdist.store.directory import RunDirectory
from tfdist.store.files import JsonLines, WriteError, iterate_rows
from tfdist.store.settings import StoredSettings, load_run_config
from tfdist.store.store import Store
from tfdist.tools.plot import find_groups

RELEASED = ROOT / "tests/released"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED / "release-0.2/optimizer", tmp_path / "run")


@contextlib.contextmanager
def opened(path, resumed=None, **settings):
    config = tfdist.Config(env="CartPole-v1", **settings)
    with contextlib.closing(RunDirectory(path, {}, 0, print)) as directory:
        directory.claim()
        board = TensorBoardWriter(path / "tensorboard", 0, 0)
        yield Store(directory, config, StoredSettings.of(config, []), resumed, 2, board)


def checkpoint_at(steps):
    policy = checkpoints.Checkpoint.read(RELEASED / "format-1/served.zip", policy_only=True)
    return checkpoints.Checkpoint(policy.programs, policy.snapshot, {"counters": {"steps": steps}})


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_config_file_that_is_cut_anywhere_gives_the_settings_that_trained(tmp_path, is_edited):
    kwargs = {"note": "two\nlines\n", "sizes": [10, 20], "rewards": {1: 0.5}}
    stored = StoredSettings.of(tfdist.Config(env="CartPole-v1", env_kwargs=kwargs, steps=12345, seed=67), [])
    stored.write(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    with zipfile.ZipFile(tmp_path / "checkpoints/step-000000000001.zip", "w") as archive:
        archive.writestr("checkpoint.json", json.dumps({"settings": stored.values}))
    path = tmp_path / "config.yaml"
    text = path.read_text().replace("CartPole-v1", "CartPole-v0" if is_edited else "CartPole-v1")
    path.write_text(text)
    expected = plain(load_run_config(tmp_path))
    assert expected["env"].endswith("v0") == is_edited
    for length in [*range(text.index("\n") + 1, 160, 3), *range(160, len(text), 41)]:
        path.write_text(text[:length] + "\0" * (length % 2))
        assert plain(load_run_config(tmp_path)) == expected, text[:length]


def test_an_edit_that_deletes_a_setting_is_believed(run):
    assert load_run_config(run).steps
    lines = (run / "config.yaml").read_text().splitlines(keepends=True)
    (run / "config.yaml").write_text("".join(line for line in lines if not line.startswith("steps:")))
    assert load_run_config(run).steps is None


def test_an_edit_that_is_not_yaml_is_refused_with_its_line(run):
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("vector_env: false", "vector_env: a: b"))
    with pytest.raises(tfdist.ConfigError, match=r"config\.yaml, line 4: not valid YAML"):
        load_run_config(run)


def test_a_cut_config_file_of_the_first_release_is_refused(tmp_path):
    run = shutil.copytree(RELEASED / "format-1/ppo", tmp_path / "run")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().partition("\nmodel:")[0])
    with pytest.raises(tfdist.ConfigError, match="is cut short"):
        load_run_config(run)


def test_deleting_the_lock_file_does_not_let_a_second_chief_in(tmp_path):
    with opened(tmp_path):
        (tmp_path / ".lock").unlink()
        with pytest.raises(tfdist.ConfigError, match="in use by another run"):
            RunDirectory(tmp_path, {}, 0, print)
    RunDirectory(tmp_path, {}, 0, print).close()


def test_a_chief_stops_writing_once_one_on_another_machine_has_resumed_its_run(tmp_path):
    with opened(tmp_path) as store:
        about = json.loads((tmp_path / "run.json").read_text())
        (tmp_path / "run.json").write_text(json.dumps({**about, "starts": 2}))
        with pytest.raises(WriteError, match="another chief has resumed"):
            store.prepare_save(checkpoint_at(1), {})()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_with_no_flock_a_dead_chiefs_marker_is_named(tmp_path, monkeypatch, code):
    def no_flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", no_flock)
    (tmp_path / ".lock").write_text("12345\nanother-host\n")
    with pytest.raises(tfdist.ConfigError, match=rf"marker {tmp_path}/\.lock .* delete that file"):
        RunDirectory(tmp_path, {}, 0, print)
    (tmp_path / ".lock").unlink()
    with opened(tmp_path), pytest.raises(tfdist.ConfigError, match="marked as in use"):
        RunDirectory(tmp_path, {}, 0, print)
    assert not (tmp_path / ".lock").exists()


@pytest.mark.parametrize(("folder", "files"), [(0o755, 0o600), (0o777, 0o600), (0o2775, 0o660), (0o750, 0o640)])
def test_a_folder_that_is_shared_with_a_group_stays_so(tmp_path, folder, files):
    tmp_path.chmod(folder)
    with opened(tmp_path) as store:
        store.log_metrics({"steps": 1})
        store.prepare_save(checkpoint_at(1), {})()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == folder
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {files}


def test_a_deleted_checkpoints_folder_is_made_again(tmp_path):
    with opened(tmp_path) as store:
        shutil.rmtree(tmp_path / "checkpoints")
        assert store.prepare_save(checkpoint_at(1), {})().exists()


def test_a_damaged_checkpoint_is_not_kept_in_place_of_a_whole_one(tmp_path):
    with opened(tmp_path) as store:
        store.prepare_save(checkpoint_at(1), {})()
        store.prepare_save(checkpoint_at(2), {})().write_bytes(b"damaged")
    with opened(tmp_path, checkpoints.read_latest(tmp_path / "checkpoints", print), checkpoints={"keep": 2}) as store:
        store.prepare_save(checkpoint_at(3), {})()
    kept = [checkpoints.Checkpoint.read(path).about for path in checkpoints.newest_first(tmp_path / "checkpoints")]
    assert [about["counters"]["steps"] for about in kept] == [3, 1]


def test_a_run_whose_checkpoints_were_deleted_keeps_its_old_metrics(run):
    before = (run / "metrics.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    with opened(run):
        assert (run / "metrics.jsonl.old").read_bytes() == before != b""


def test_a_log_that_was_deleted_is_wound_back_to_the_right_row(tmp_path):
    log = JsonLines(tmp_path / "log", 0)
    log.append({"steps": 1})
    (tmp_path / "log").unlink()
    log.append({"steps": 2})
    saved_size = log.size
    log.append({"steps": 3})
    JsonLines(tmp_path / "log", saved_size)
    assert list(iterate_rows(tmp_path / "log")) == [{"steps": 2}]


def test_a_long_log_is_plotted_in_little_memory(tmp_path):
    rows = ({"steps": n, "entropy": 2 * n, "loss": 0.5} for n in range(30_000))
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    tracemalloc.start()
    try:
        steps, (values,) = find_groups([tmp_path])[0].curve("entropy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert values == pytest.approx(2 * steps)
    assert (steps[0], steps[-1]) == pytest.approx((0, 30_000), abs=10)


def test_a_last_save_goes_to_the_rescue_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDIST_RESCUE_DIRECTORY", str(tmp_path))
    with opened(tmp_path / "run") as store:
        (tmp_path / "run/run.json").write_text(json.dumps({"format": 1, "run_id": "another", "starts": 1}))
        assert store.save_anywhere(checkpoint_at(1), {}).parents[2] == tmp_path
