import json
import os
import zipfile

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import tfdist
from tfdist.envs.spaces import Spaces
from tfdist.policy.program import Graph, Program
from tfdist.policy.snapshot import Snapshot
from tfdist.run import checkpoints
from tfdist.run.console import printable
from tfdist.run.directory import RunDirectory
from tfdist.run.files import JsonLines, read_rows

PROGRAM = Program(Spaces(Discrete(2), Discrete(2)), (("gumbel", 2),), 0, Graph(b"graph", 2, 3, (0,)))


def save(folder, steps, keep=2):
    snapshot = Snapshot.pack("s", steps, ["w"], [np.full(2000, steps, np.float32)])
    checkpoint = checkpoints.Checkpoint(PROGRAM, snapshot, {"counters": {"steps": steps}}, {"a/0": np.arange(3)})
    return checkpoints.save(checkpoint, folder, keep)


def test_only_the_latest_few_checkpoints_stay(tmp_path):
    paths = [save(tmp_path, steps) for steps in (9, 10, 100)]
    assert sorted(tmp_path.iterdir()) == paths[1:]
    latest = checkpoints.read_latest(tmp_path, print)
    assert (latest.snapshot.version, latest.state["a/0"].tolist()) == (100, [0, 1, 2])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named_and_leaves_the_previous_checkpoint_whole(tmp_path):
    first = save(tmp_path, 1, keep=1)
    (tmp_path / f".step-000000000002.zip.{os.getpid()}.partial").symlink_to("/dev/full")
    with pytest.raises(tfdist.TfdistError, match=r"No space left on device.*make room"):
        save(tmp_path, 2, keep=1)
    assert list(tmp_path.iterdir()) == [first]
    assert checkpoints.read_latest(tmp_path, print).snapshot.version == 1


@pytest.mark.parametrize("damage", [lambda data: data[:3000], lambda data: data[:3000] + b"!" + data[3001:]])
def test_a_damaged_checkpoint_is_passed_over_with_a_warning_and_kept(tmp_path, damage):
    save(tmp_path, 1)
    path, warnings = save(tmp_path, 5), []
    path.write_bytes(damage(path.read_bytes()))
    assert checkpoints.read_latest(tmp_path, warnings.append).snapshot.version == 1
    assert path.name in warnings[0]
    save(tmp_path, 2)
    assert checkpoints.read_latest(tmp_path, print).snapshot.version == 2
    assert path.with_suffix(".damaged").exists()


def test_a_checkpoint_from_a_later_release_is_refused_and_not_taken_for_damage(tmp_path):
    save(tmp_path, 1)
    with zipfile.ZipFile(tmp_path / "step-000000000002.zip", "w") as archive:
        archive.writestr("checkpoint.json", json.dumps({"format": 99}))
    with pytest.raises(tfdist.ConfigError, match="upgrade tfdist"):
        checkpoints.read_latest(tmp_path, print)


def test_a_log_is_strict_json_and_is_wound_back_on_resuming(tmp_path):
    log = JsonLines(tmp_path / "log", 0)
    log.append({"loss": float("nan")})
    size = log.size
    log.append({"loss": 1})
    JsonLines(tmp_path / "log", size).append({"loss": 2})
    assert read_rows(tmp_path / "log") == [{"loss": None}, {"loss": 2}]


def test_a_folder_of_the_users_own_files_is_not_overwritten(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(tfdist.ConfigError, match=r"config\.yaml would be overwritten"):
        RunDirectory(tmp_path, {}, 0, print)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("config.yaml", "mine")]


def test_text_from_an_env_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\r\nok") == "é\\x1b[2J\\r\nok"
