"""launch/slurm.sh on a real Slurm of one node. It needs root, and Debian's slurmctld, slurmd and munge."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
from processes import ROOT, Command, free_address, rows, status_of, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("slurmd") or os.geteuid() != 0, reason="it needs Slurm, and root")

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=3
PartitionName=test Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path):
    folder, ports = tmp_path / "slurm", [free_address().rpartition(":")[2] for _ in range(2)]
    (folder / "spool").mkdir(parents=True)
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname(), ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "TFDIST_PYTHON": sys.executable}
    files = [
        f"--{name}={folder}/munge.{name.partition('-')[0]}" for name in ("socket", "key-file", "pid-file", "seed-file")
    ]

    def call(*words):
        return subprocess.run(words, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True).stdout

    with contextlib.ExitStack() as stack:
        munge = stack.enter_context(Command(["munged", "--foreground", "--force", *files], folder))
        munge.until((folder / "munge.socket").exists, "its socket")
        stack.enter_context(Command(["slurmctld", "-D"], folder, env))
        node = stack.enter_context(Command(["slurmd", "-D"], folder, env))
        node.until(lambda: "idle" in call("sinfo"), "the node was idle")
        yield call
        call("scancel", "--partition=test")
        wait_until(lambda: not call("squeue", "--noheader"), "the jobs to end")


def test_three_tasks_train_to_the_end_and_resume_after_each_kind_of_requeue(slurm, tmp_path):
    words = ["env=CartPole-v1", "steps=400_000", "evaluation.every_steps=200_000"]
    job = slurm("sbatch", "--parsable", ROOT / "launch/slurm.sh", *words).strip()
    run, steps = tmp_path / f"runs/slurm-{job}", 0

    def output():
        return "".join(path.read_text() for path in tmp_path.glob("slurm-*.out"))

    def state():
        return re.search(r"JobState=(\w+)", slurm("scontrol", "show", "job", job))[1]

    # The second is the signal that comes before the time limit.
    for requeue in (["scontrol", "requeue", job], ["scancel", "--batch", "--signal=USR1", job]):
        wait_until(lambda: status_of(run)["state"] == "running" and status_of(run)["steps"] > steps, output)  # noqa: B023
        assert sum(task["job"] == "worker" for task in status_of(run)["tasks"]) == 2
        slurm(*requeue)
        wait_until(lambda: state() == "PENDING", output)
        steps = status_of(run)["steps"]
        time.sleep(2)  # Slurm refuses to start a job in the second in which it revoked its credential
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        wait_until(lambda: f"Resuming from step {steps:,}," in output(), output)  # noqa: B023
    wait_until(lambda: state() not in ("RUNNING", "COMPLETING"), output, 250)
    assert "ExitCode=0:0" in slurm("scontrol", "show", "job", job), output()
    assert (state(), json.loads((run / "run.json").read_text())["starts"]) == ("COMPLETED", 3)
    logged = [row["steps"] for row in rows(run / "metrics.jsonl")]
    assert logged == sorted(set(logged))
