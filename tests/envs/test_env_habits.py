"""An env behaves in a worker as it does in the user's own process, whatever its habits."""

import json
import sys
from types import SimpleNamespace

import pytest
from habits import HABITS
from processes import SUPPORT, Command


@pytest.fixture(scope="module", params=["fork", pytest.param("exec", marks=pytest.mark.slow)])
def run(request, tmp_path_factory):
    folder, workers = tmp_path_factory.mktemp("habits"), 4 if request.param == "fork" else 1
    words = [sys.executable, "-X", "utf8", SUPPORT / "habits.py", request.param, workers, "--wage", "5"]
    with Command(words, folder) as command:
        output = command.succeeds(300)
        command.leaves_nothing()
    results = json.loads(output.partition("RESULTS ")[2].splitlines()[0])
    return SimpleNamespace(results=results, output=output, folder=folder, pid=command.pid)


@pytest.mark.parametrize("habit", HABITS)
def test_the_transitions_in_a_worker_are_those_in_the_users_own_process(run, habit):
    assert run.results[habit]["worker"] == run.results[habit]["alone"]


def test_no_habit_crashes_a_worker_or_keeps_it_from_stopping(run):
    assert "Warning: worker" not in run.output


def test_what_an_env_logs_is_in_the_workers_log(run):
    logs = b"".join(path.read_bytes() for path in run.folder.glob("run/logs/worker-*.log"))
    assert logs.count(b"the simulator has stepped") == 3


def test_an_envs_atexit_handler_runs_in_the_worker(run):
    assert {path.name for path in run.folder.glob("atexit-*")} - {f"atexit-{run.pid}"}
