"""Starts real commands, and finds every process that they started in turn."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

SUPPORT = Path(__file__).resolve().parent
ROOT = SUPPORT.parents[1]
PATIENCE = 150
TF_AGENTS = [
    "tf-agents==0.19.0",
    "tensorflow-probability",
    "gin-config",
    "gym==0.23.0",
    "gym-notices",
    "decorator",
    "dm-tree",
]


def wait_until(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what() if callable(what) else what}"
        time.sleep(0.05)
    return found


def free_address():
    """Below the range that the system hands out, so that nothing takes the port meanwhile."""
    while True:
        port = 10_000 + uuid.uuid4().int % 20_000
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            return f"localhost:{port}"


def program(name):
    """Skips the test if it is not installed."""
    path = os.pathsep.join(filter(None, [os.environ.get("TFDIST_TEST_PROGRAMS"), os.environ["PATH"], "/usr/sbin"]))
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}; see docs/contributing.md")


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]] if Path(path).exists() else []


def status_of(directory):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((Path(directory) / "status.json").read_text())
    return {"steps": 0, "state": "unknown", "tasks": [], "time": 0}


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    """Its descendants inherit a mark in the environment, so even orphans can be found, and ended by pid."""

    def __init__(self, words, folder, env=None, **options):
        self._mark = uuid.uuid4().hex
        self._log = Path(folder) / f"output-{self._mark[:8]}.txt"
        path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "TFDIST_TEST_MARK": self._mark, **(env or {})}
        with self._log.open("wb") as log:
            options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, **options}
            self.process = subprocess.Popen(
                list(map(str, words)), cwd=folder, env=env, start_new_session=True, **options
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def family(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TFDIST_TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def until(self, condition, what, seconds=PATIENCE):
        """Waits for something while the command runs."""

        def check():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"it exited with {self.process.returncode} before {what}:\n{self.output}"
            return found

        return wait_until(check, lambda: f"{what}:\n{self.output}", seconds)

    def says(self, text, seconds=PATIENCE):
        self.until(lambda: text in self.output, f"it said {text!r}", seconds)

    def wait(self, seconds=PATIENCE):
        wait_until(lambda: self.process.poll() is not None, lambda: f"it to exit:\n{self.output}", seconds)
        return self.process.returncode

    def succeeds(self, seconds=PATIENCE):
        assert self.wait(seconds) == 0, self.output
        return self.output

    def leaves_nothing(self):
        wait_until(lambda: not self.family(), lambda: f"these to end: {self.family()}", 10)

    def kill(self):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def tfdist_command(*words, folder, prefix=(), **options):
    return Command([*prefix, sys.executable, "-m", "tfdist", *words], folder, **options)


def install_beside(folder, *packages):
    """Installs packages without their dependencies, whose pins may clash with ours. Returns a command's `env`."""
    side = Path(folder) / "side"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", side, *packages], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(side)]))}
