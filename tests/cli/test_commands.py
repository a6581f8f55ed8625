import json
import subprocess
import sys

import pytest
from in_process import QUICK
from processes import free_address, status_of

import tfdist
from tfdist.cli import main

# A supervisor that forks imports TensorFlow first, which takes seconds, as does converting a model for LiteRT.
BRIEF = ["start_method=exec", "inference=tensorflow", "xla=false"]


def test_asking_for_help_loads_no_tensorflow():
    code = (
        "import sys, tfdist, tfdist.cli\ntry: tfdist.cli.main(['--help'])\nfinally: print('tensorflow' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "evaluate" in output
    assert output.endswith("False\n")


def test_a_setting_that_is_given_as_an_option_is_explained(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "env=CartPole-v1", "--steps", "100"])
    assert "with no dashes, as in steps=1000" in capsys.readouterr().err


def test_check_passes_a_sound_config(capsys):
    assert main(["check", "env=Pendulum-v1"]) == 0
    assert "workers act through" in capsys.readouterr().out


def test_check_lists_every_problem_at_once(capsys, tmp_path):
    (tmp_path / "raise").touch()
    words = ["env=toys:Puppet", f"env_kwargs.folder={tmp_path}", "evaluation.env=CartPole-v1", "model=toys:nothing"]
    assert main(["check", *words, "workers=2", *BRIEF]) == 2
    error = capsys.readouterr().err
    for text in ("found 3 problems", "the tank is full", "evaluation: its env has", "toys has no 'nothing'"):
        assert text in error


def test_check_goes_on_to_the_model_after_a_simulator_crashes(capsys, tmp_path):
    (tmp_path / "segfault").touch()
    words = ["env=toys:Puppet", f"env_kwargs.folder={tmp_path}", "model=toys:nothing", "workers=17", "evaluation=false"]
    assert main(["check", *words, *BRIEF]) == 2
    output, error = capsys.readouterr()
    for text in ("found 2 problems", "was killed by SIGSEGV", "toys.py", "toys has no 'nothing'"):
        assert text in error
    assert "child.py" not in error, "only the innermost frames are shown"
    assert "1 of its 17 workers stand idle" in output


def test_check_finds_a_model_whose_output_is_not_a_number(capsys, tmp_path, monkeypatch):
    model = "import keras\ndef make(): return keras.Sequential([keras.layers.Lambda(lambda x: (-1 - x[:, :2]) ** 0.5)])"
    (tmp_path / "rooted.py").write_text(model)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["check", "env=CartPole-v1", "model=rooted:make", "workers=0", "evaluation=false", *BRIEF]) == 2
    assert "first observation is NaN" in capsys.readouterr().err


def test_manifests_warn_of_workers_that_would_stand_idle(capsys):
    assert main(["manifests", "env=CartPole-v1", "--image", "example/image", "workers=9", "worker_processes=2"]) == 0
    assert "2 of its 18 workers stand idle" in capsys.readouterr().err


@pytest.fixture(scope="module")
def run_with_no_workers(tmp_path_factory):
    """The directory of a finished run with `workers=0`."""
    algorithm = {"batch_steps": 32, "unroll_steps": 16, "epochs": 1}
    settings = {**QUICK, "algorithm": algorithm, "model": {"hidden": [4]}, "evaluation": False, "steps": 64}
    return tfdist.train(env="CartPole-v1", **settings, directory=tmp_path_factory.mktemp("run")).directory


def test_status_shows_a_run_with_no_workers(run_with_no_workers, capsys):
    assert main(["status", str(run_with_no_workers)]) == 0
    assert capsys.readouterr().out.startswith("finished | policy version 2 | steps 64/64")
    assert main(["status", str(run_with_no_workers), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 64


@pytest.mark.parametrize(("state", "shown"), [("finished", "finished"), ("running", "lost")])
def test_status_shows_no_tasks_or_rates_of_a_run_that_has_ended(run_with_no_workers, tmp_path, capsys, state, shown):
    stale = {"state": state, "time": 0, "steps_per_second": 9, "bottleneck": "envs"}
    (tmp_path / "status.json").write_text(json.dumps(status_of(run_with_no_workers) | stale))
    assert main(["status", str(tmp_path)]) == main(["status", str(tmp_path), "--json"]) == 0
    _, as_json = capsys.readouterr().out.splitlines()
    status = json.loads(as_json)
    assert [status[key] for key in ("state", "tasks", "steps_per_second", "bottleneck")] == [shown, [], None, None]


def test_a_pin_on_a_run_with_no_workers_is_refused_by_name(run_with_no_workers, capsys):
    assert main(["pin", str(run_with_no_workers)]) == 2
    assert "this run has workers=0" in capsys.readouterr().err


def test_a_pin_with_no_trainer_says_so(tmp_path, capsys):
    (tmp_path / "status.json").write_text(json.dumps({"run_id": "stopped", "address": free_address()}))
    assert main(["pin", str(tmp_path)]) == 1
    assert "is not running" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["train"], "env=CartPole-v1"),
        (["train", "missing.yaml"], "cannot read the config missing.yaml"),
        (["train", "env=CartPol-v1"], "CartPole"),
        (["train", "env=toys.Match"], "write toys:Match"),
        (["train", "env=__main__:Shop"], "move it into a module"),
        (["train", "env=X", "gamma=0.9"], "did you mean 'algorithm.discount'"),
        (["task", "env=X"], "--job"),
        (["task", "--job", "worker"], "cluster.chief"),
        (["train", "env=CartPole-v1", "workers=0", "cluster.chief=localhost:1"], "unset `workers` or `cluster`"),
        (["manifests", "env=CartPole-v1", "workers=0", "--image", "example/image"], "workers=0 runs the envs in one"),
        (["worker", "nowhere"], "HOST:PORT"),
        (["worker", "localhost:1", "envs_per_worker=2"], "set the rest on the chief"),
        (["train", "env=X", "model=mine:make", "model.hidden=8"], "but the model is mine:make"),
        (["status", "nowhere"], "not a run directory"),
        (["status", "runs/a", "runs/b"], "expected key=value"),
        (["evaluate", "nowhere"], "not a run directory"),
        (["plot", "nowhere"], "no metrics.jsonl"),
    ],
)
def test_bad_usage_is_explained_before_anything_is_written(capsys, tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    assert said in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


LICENSED = """
import os, signal, toys

class OneLicence(toys.Match):
    def __init__(self):
        super().__init__()
        os.close(os.open("licence", os.O_CREAT | os.O_EXCL))

class NeedsTheMainThread(toys.Match):
    def __init__(self):
        super().__init__()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
"""


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["env=licensed:OneLicence", "workers=2", "envs_per_worker=1"], "FileExistsError"),
        (["env=licensed:NeedsTheMainThread", "env_threads=true"], "only works in main thread"),
        (["env=[CartPole-v1, CartPole-v1, Acrobot-v1]", "workers=3"], "the envs differ"),
    ],
)
def test_check_fails_what_only_a_worker_would_meet(words, said, capsys, tmp_path, monkeypatch):
    (tmp_path / "licensed.py").write_text(LICENSED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["check", *words, "evaluation=false", *BRIEF]) == 2
    assert said in capsys.readouterr().err
