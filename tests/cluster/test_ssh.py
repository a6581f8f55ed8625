"""launch/ssh.sh against a real sshd, on test hosts."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from network import Network
from processes import ROOT, is_alive, program, status_of, wait_until

CONFIG = """
env: toys:Match
algorithm: {batch_steps: 64, unroll_steps: 16, epochs: 1}
model: {hidden: [4]}
xla: false
inference: tensorflow
evaluation: false
"""


@pytest.fixture
def launch(tmp_path):
    for name in ("host-key", "user-key"):
        subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    (tmp_path / "known").write_text(f"* {(tmp_path / 'host-key.pub').read_text()}")
    (tmp_path / "my config.yaml").write_text(CONFIG)
    options = {"HostKey": "host-key", "AuthorizedKeysFile": "user-key.pub", "PidFile": "sshd.pid"}
    sshd = [
        program("sshd"),
        "-D",
        "-e",
        "-f",
        "/dev/null",
        *(f"-o{key}={tmp_path / name}" for key, name in options.items()),
    ]
    sshd += ["-oStrictModes=no", "-oPasswordAuthentication=no"]
    # sshd wants a user and a folder to drop its privileges into. Both exist only in the test host's own mounts.
    (tmp_path / "passwd").write_text("root::0:0::/mnt:/bin/sh\nsshd::99:99::/mnt:/bin/false\n")
    prepare = f"""
        mount --bind {tmp_path}/passwd /etc/passwd; mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /var
        mkdir /run/sshd /var/empty; exec "$@" "-oSetEnv=PYTHONPATH=$PYTHONPATH TFDIST_TEST_MARK=$TFDIST_TEST_MARK"
    """
    ssh = f"{program('ssh')} -F /dev/null -i {tmp_path}/user-key -o UserKnownHostsFile={tmp_path}/known"
    env = {"TFDIST_SSH": ssh, "TFDIST_REMOTE_PYTHON": sys.executable, "TFDIST_TOKEN": "", "HOME": str(tmp_path)}
    with Network(tmp_path) as network:
        network.add("desk", "alpha", "beta")
        network.publish_names()
        for host in ("alpha", "beta"):
            network.start(host, ["sh", "-ec", prepare, "sh", *sshd]).says("listening")
        words = [ROOT / "launch/ssh.sh", "my config.yaml", "root@alpha", "beta"]
        yield lambda *settings: network.start("desk", [*words, *settings], env=env)


def test_ctrl_c_stops_every_task_that_the_script_started(launch, tmp_path):
    directory = tmp_path / "it's $(a) `run`"
    command = launch(f"directory={directory}", "steps=1e9")
    command.until(lambda: status_of(directory)["steps"] > 0, "it trained")
    tasks = status_of(directory)["tasks"]
    assert [(task["job"], task["host"]) for task in tasks] == [("chief", "alpha"), ("worker", "beta"), ("ps", "alpha")]
    token = (tmp_path / ".tfdist/token").read_text().strip()
    assert {psutil.Process(task["pid"]).environ()["TFDIST_TOKEN"] for task in tasks} == {token}
    assert not [process for process in psutil.process_iter(["cmdline"]) if token in str(process.info["cmdline"])]
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait(30) == 130
    assert "chief-0 | Saved step" in command.output
    wait_until(lambda: not any(is_alive(task["pid"]) for task in tasks), "every task to end", 10)


@pytest.mark.slow
def test_the_script_exits_0_when_the_run_has_finished(launch, tmp_path):
    assert "worker-0 | The run has finished" in launch(f"directory={tmp_path}/run", "steps=640").succeeds()
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps"] == 640
