import contextlib
import json
import os
import shutil
import signal
import tracemalloc
import zipfile

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT

import tfdist
from tfdist.algorithms.replay import Replay
from tfdist.cli import main
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.config.sections import CheckpointSettings
from tfdist.core.events import Evaluation
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.policy.policy import policy_fields
from tfdist.policy.program import Graph, Program, Programs
from tfdist.reporting.log import printable
from tfdist.reporting.tensorboard import TensorBoardWriter
from tfdist.sampling.evaluation import Played
from tfdist.store import checkpoints, tracked
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.directory import RunDirectory
from tfdist.store.files import JsonLines, WriteError, iterate_rows
from tfdist.store.settings import StoredSettings
from tfdist.store.store import Store
from tfdist.training.checkpointer import CheckpointSchedule

PROGRAMS = Programs.of_one(Program(Spaces(Discrete(2), Discrete(2)), (("gumbel", 2),), 0, Graph(b"graph", 2, 3, (0,))))


def save(folder, steps, keep=2):
    snapshot = Snapshot.pack("s", steps, ["w"], [np.full(2000, steps, np.float32)])
    checkpoint = checkpoints.Checkpoint(PROGRAMS, snapshot, {"counters": {"steps": steps}}, {"a/0": np.arange(3)})
    return checkpoints.save(checkpoint, folder, keep)


def test_only_the_latest_few_checkpoints_stay(tmp_path):
    paths = [save(tmp_path, steps) for steps in (9, 10, 100)]
    assert sorted(tmp_path.iterdir()) == paths[1:]
    latest = checkpoints.read_latest(tmp_path, print)
    assert (latest.snapshot.version, latest.state["a/0"].tolist()) == (100, [0, 1, 2])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path):
    first = save(tmp_path, 1, keep=1)
    (tmp_path / f".step-000000000002.zip.{os.getpid()}.partial").symlink_to("/dev/full")
    with pytest.raises(tfdist.TfdistError, match=r"No space left on device.*make room"):
        save(tmp_path, 2, keep=1)
    assert list(tmp_path.iterdir()) == [first]
    assert checkpoints.read_latest(tmp_path, print).snapshot.version == 1


@pytest.mark.parametrize("damage", [lambda data: data[:3000], lambda data: data[:3000] + b"!" + data[3001:]])
def test_a_damaged_checkpoint_is_set_aside_with_a_warning(tmp_path, damage):
    save(tmp_path, 1)
    path, warnings = save(tmp_path, 5), []
    path.write_bytes(damage(path.read_bytes()))
    assert checkpoints.read_latest(tmp_path, warnings.append).snapshot.version == 1
    assert path.name in warnings[0]
    save(tmp_path, 2)
    assert checkpoints.read_latest(tmp_path, print).snapshot.version == 2
    assert path.with_suffix(".damaged").exists()


def test_a_checkpoint_from_a_later_release_is_not_taken_for_damage(tmp_path):
    save(tmp_path, 1)
    with zipfile.ZipFile(tmp_path / "step-000000000002.zip", "w") as archive:
        archive.writestr("checkpoint.json", json.dumps({"format": 99}))
    with pytest.raises(tfdist.ConfigError, match="upgrade tfdist"):
        checkpoints.read_latest(tmp_path, print)


def test_a_log_of_strict_json_is_wound_back_on_resuming(tmp_path):
    log = JsonLines(tmp_path / "log", 0)
    log.append({"loss": float("nan")})
    size = log.size
    log.append({"loss": 1})
    JsonLines(tmp_path / "log", size).append({"loss": 2})
    assert list(iterate_rows(tmp_path / "log")) == [{"loss": None}, {"loss": 2}]


def test_a_folder_of_the_users_own_files_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(tfdist.ConfigError, match=r"config\.yaml would be overwritten"):
        RunDirectory(tmp_path, {}, 0, print)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.yaml", "mine")]


def test_text_from_an_env_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\r\nok") == "é\\x1b[2J\\r\nok"


def test_every_flipped_bit_of_a_checkpoint_is_caught_or_changes_nothing(tmp_path):
    def contents(checkpoint):
        arrays = {key: (array.dtype, array.shape, array.tobytes()) for key, array in checkpoint.state.items()}
        return checkpoint.about, checkpoint.snapshot.data, checkpoint.of_policy().program.to_files(), arrays

    path, state = tmp_path / "one.zip", {"a/0": np.full(3000, 7, np.float32), "a/1": np.array(3)}
    checkpoints.Checkpoint(PROGRAMS, Snapshot.pack("s", 1, ["w"], [np.ones(2)]), {}, state).write(path)
    whole, expected, caught = path.read_bytes(), contents(checkpoints.Checkpoint.read(path)), 0
    body = whole.index(state["a/0"].tobytes())  # longer than `zipfile` reads ahead, and all alike, so mostly left out
    with path.open("r+b", buffering=0) as file:
        for position in (*range(body + 4), *range(body + state["a/0"].nbytes - 4, len(whole))):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([whole[position] ^ 1 << bit]), position)
                try:
                    found = checkpoints.Checkpoint.read(path)
                except checkpoints.Damaged:
                    caught += 1
                else:
                    assert contents(found) == expected, (position, bit)
            os.pwrite(file.fileno(), whole[position : position + 1], position)
    assert caught > 8000


@pytest.mark.parametrize("text", [b"", b"\0" * 90, b'{"format": 1, "run', None])
def test_a_run_whose_run_json_is_lost_stays_the_same_run(tmp_path, text):
    run, warnings = shutil.copytree(ROOT / "tests/released/format-1/ppo", tmp_path / "run"), []
    run_id = json.loads((run / "run.json").read_text())["run_id"]
    (run / "run.json").unlink()
    if text is not None:
        (run / "run.json").write_bytes(text)
    directory = RunDirectory(run, {"algorithm": "ppo"}, 0, warnings.append)
    directory.close()
    assert (directory.run_id, directory.starts, len(warnings)) == (run_id, 1, 1)


@given(st.integers(0, 39), st.integers(0, 39), st.integers(0, 45))
def test_a_log_with_any_bytes_missing_stays_usable(tmp_path_factory, start, end, keep_bytes):
    path, whole = tmp_path_factory.mktemp("log") / "log", b'{"steps": 1}\n' * 3
    path.write_bytes(whole[: min(start, end)] + whole[max(start, end) :])
    JsonLines(path, keep_bytes).append({"steps": 2})
    assert list(iterate_rows(path))[-1] == {"steps": 2}


def test_a_run_with_a_torn_row_can_be_plotted(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"steps": 1, "mean_re\n7\n{"steps": 2, "mean_return": 1}\n')
    assert main(["plot", str(tmp_path)]) == 0


def test_a_replay_goes_through_a_checkpoint_with_no_second_copy_in_memory(tmp_path):
    full, empty = (Replay(Spaces(Box(0, 255, (8000,), np.uint8), Discrete(2)), 4000, None) for _ in range(2))
    ones = {key: np.ones((4000, *array.shape[1:]), array.dtype) for key, array in full.state().items()}
    full.load_state({**ones, "written": np.array(4000), "tails": np.zeros((0, 2), int), "top": np.array(1.0)})
    tracemalloc.start()
    try:
        snapshot, state = Snapshot.pack("s", 1, [], []), tracked.capture({"replay": full})
        checkpoints.Checkpoint(PROGRAMS, snapshot, {}, state).write(tmp_path / "one.zip")
        tracked.restore({"replay": empty}, checkpoints.Checkpoint.read(tmp_path / "one.zip").state, [])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.2 * state["replay/frame0"].nbytes
    np.testing.assert_equal(empty.state(), full.state())


@given(st.floats(0.5, 60), st.floats(0.1, 100))
def test_slow_saves_take_under_a_tenth_of_the_time(save_seconds, every_seconds):
    schedule = CheckpointSchedule(CheckpointSettings(every_seconds=every_seconds), 0, 0)
    now = 0
    saves = []
    warnings = []
    while len(saves) < 5:
        now += 0.5
        if schedule.is_due(1, now):
            saves.append(now)
            warnings += filter(None, [schedule.saved(1, now, now + save_seconds)])
            now += save_seconds
    assert save_seconds / np.diff(saves).min() < 0.1
    if every_seconds < 9 * save_seconds:
        assert len(warnings) == 1
    if every_seconds > 20 * save_seconds:
        assert (warnings, np.diff(saves).max() <= every_seconds + save_seconds + 0.51) == ([], True)


def test_signals_stay_taken_over_until_the_last_of_several_chiefs_has_closed():
    first, second = Interrupts(), Interrupts()
    first.close()
    reached = []

    def update():
        with second.deferred():
            signal.raise_signal(signal.SIGINT)
            reached.append("the end of the update")

    with pytest.raises(KeyboardInterrupt):
        update()
    second.close()
    assert (reached, signal.getsignal(signal.SIGINT)) == (["the end of the update"], signal.default_int_handler)


def test_a_best_policy_that_cannot_be_written_is_an_error(tmp_path):
    config = tfdist.Config(env="CartPole-v1")
    evaluated = Checkpoint.read(ROOT / "tests/released/format-1/served.zip", policy_only=True)
    evaluation = Evaluation(
        steps=1,
        training_episodes=1,
        policy_version=1,
        **policy_fields(evaluated.programs, evaluated.snapshot),
        **Played([tfdist.Episode(1.0, 1, 0)]).scores(),
    )
    with contextlib.closing(RunDirectory(tmp_path, {}, 0, pytest.fail)) as directory:
        directory.claim()
        store = Store(
            directory, config, StoredSettings.of(config, []), None, 2, TensorBoardWriter(tmp_path / "board", 0, 0)
        )
        (tmp_path / "checkpoints/best.zip").mkdir()
        with pytest.raises(WriteError):
            store.keep_best(evaluation, evaluated)
