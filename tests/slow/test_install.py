"""Installs what is committed, outside the checkout, beside a TensorFlow that is already there."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
from processes import ROOT, Command

pytestmark = pytest.mark.timeout(1800)
OLDEST_TENSORFLOW = "2.21.0"


def run(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env={**os.environ, "PYTHONPATH": ""})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", f"tensorflow=={OLDEST_TENSORFLOW}")
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, venv):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", ROOT, folder / "source")
    run(venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", folder, folder / "source")
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_carries_the_whole_package_alone(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {"tfdist/cluster/wire/chief.proto", "tfdist/py.typed"} <= set(names)
    assert [name for name in names if not name.startswith("tfdist")] == []


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_beside_the_tensorflow_that_was_there(venv, wheel, source, tmp_path):
    run(venv / "bin/pip", "uninstall", "--yes", "tfdist")
    run(venv / "bin/pip", "install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    assert f"tensorflow=={OLDEST_TENSORFLOW}" in run(venv / "bin/pip", "freeze").split()
    with Command([venv / "bin/tfdist", "train", "env=CartPole-v1"], tmp_path, {"PYTHONPATH": ""}) as command:
        command.succeeds(300)
    (summary,) = tmp_path.glob("runs/*/summary.json")
    assert json.loads(summary.read_text())["best_return"] == 500


def test_each_feature_that_needs_an_extra_names_it(venv, wheel, tmp_path):
    run(venv / "bin/pip", "install", wheel)
    shutil.copytree(ROOT / "tests/released/format-1/dqn", tmp_path / "run")
    for extra, line in [
        ("plot", "tfdist plot run"),
        ("video", "tfdist evaluate run --video run.gif"),
        ("onnx", "tfdist export run run.onnx"),
        ("sweep", "tfdist sweep env=CartPole-v1 'sweep.space={algorithm.epochs: [1, 2]}'"),
        ("pettingzoo", "tfdist train env=classic/tictactoe-v3"),
        ("minari", "tfdist train data=minari:any-v0 algorithm=bc"),
    ]:
        program, *words = shlex.split(line)
        with Command([venv / "bin" / program, *words], tmp_path, {"PYTHONPATH": ""}) as command:
            assert command.wait() == 2, command.output
        assert f"tfdist[{extra}]" in command.output
