"""launch/slurm.sh, with stand-ins for Slurm's commands that note their calls. The slow tier runs it on a real Slurm."""

import os
import signal
import stat
import sys

import pytest
from processes import ROOT, Command

COMMANDS = {
    # As under `sbatch --export=NONE`, the tasks get the environment only if srun is told to hand it on.
    "srun": """
        [[ " $* " == *" --export=ALL "* ]] && echo "$TFDIST_TOKEN" >token-of-the-tasks
        trap 'sleep "$SAVE_SECONDS"; echo saved >>calls; exit "$EXIT_CODE"' TERM
        [ "$SAVE_SECONDS" ] || exit "$EXIT_CODE"
        echo $$ >step
        echo started
        while true; do sleep 0.05; done
    """,
    "scancel": 'echo "scancel $*" >>calls; kill "$(cat step)"',
    "scontrol": 'echo "scontrol $*" >>calls',
    "squeue": 'echo "$TIME_LEFT"',
}


@pytest.fixture
def job(tmp_path):
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o700)

    def start(**variables):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "SLURM_JOB_ID": "7"}
        env |= {"TFDIST_PYTHON": sys.executable, "TMPDIR": str(tmp_path)}
        env |= {"SAVE_SECONDS": "", "EXIT_CODE": "143", "TIME_LEFT": "1:55", **variables}
        return Command([ROOT / "launch/slurm.sh", "run.yaml"], tmp_path, env)

    return start


def calls_after_the_notice(command, folder):
    with command:
        command.says("started")
        os.kill(command.pid, signal.SIGUSR1)
        command.succeeds(30)
        return (folder / "calls").read_text().splitlines()


def test_the_tasks_get_the_users_own_token(job, tmp_path):
    with job(EXIT_CODE="0", TFDIST_TOKEN="") as command:
        command.succeeds()
    own = tmp_path / ".tfdist/token"
    assert (tmp_path / "token-of-the-tasks").read_text() == own.read_text()
    assert (len(own.read_text()), stat.S_IMODE(own.stat().st_mode)) == (65, 0o600)


def test_without_a_home_the_tasks_get_a_new_token(job, tmp_path):
    with job(EXIT_CODE="0", TFDIST_TOKEN="", HOME=str(tmp_path / "missing")) as command:
        assert command.succeeds() == ""
    assert len((tmp_path / "token-of-the-tasks").read_text()) == 65


def test_a_failed_run_is_not_requeued(job, tmp_path):
    with job(EXIT_CODE="2") as command:
        assert (command.wait(), (tmp_path / "calls").exists()) == (2, False)


def test_the_job_is_requeued_only_after_the_save(job, tmp_path):
    calls = calls_after_the_notice(job(SAVE_SECONDS="1"), tmp_path)
    assert calls == ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"]


def test_a_save_that_hangs_is_given_up_before_the_time_limit(job, tmp_path):
    calls = calls_after_the_notice(job(SAVE_SECONDS="100", TIME_LEFT="0:15"), tmp_path)
    assert calls == ["scancel --signal=TERM 7", "scontrol requeue 7"]


def test_a_run_that_finishes_after_the_notice_is_not_requeued(job, tmp_path):
    assert calls_after_the_notice(job(SAVE_SECONDS="0", EXIT_CODE="0"), tmp_path)[1:] == ["saved"]
