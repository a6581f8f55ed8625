import subprocess
import sys

import pytest

from tfdist.cli import main


def test_importing_tfdist_and_asking_for_help_load_no_tensorflow():
    code = (
        "import sys, tfdist, tfdist.cli\ntry: tfdist.cli.main(['--help'])\nfinally: print('tensorflow' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "evaluate" in output
    assert output.endswith("False\n")


def test_check_passes_a_sound_config(capsys):
    assert main(["check", "env=Pendulum-v1"]) == 0
    assert "workers act through" in capsys.readouterr().out


def test_check_lists_every_problem_with_the_envs_and_the_model(capsys, tmp_path):
    (tmp_path / "raise").touch()
    words = ["env=toys:Puppet", f"env_kwargs.folder={tmp_path}", "evaluation.env=CartPole-v1", "model=toys:nothing"]
    assert main(["check", *words]) == 2
    error = capsys.readouterr().err
    for text in ("found 3 problems", "the tank is full", "spaces differ", "toys has no 'nothing'"):
        assert text in error


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["train"], "env=CartPole-v1"),
        (["train", "missing.yaml"], "cannot read the config missing.yaml"),
        (["train", "env=CartPol-v1"], "CartPole"),
        (["task", "env=X"], "--job"),
        (["task", "--job", "worker"], "cluster.chief"),
        (["worker", "nowhere"], "HOST:PORT"),
        (["worker", "localhost:1", "envs_per_worker=2"], "set the rest on the chief"),
        (["train", "env=X", "model=mine:make", "model.hidden=8"], "but the model is mine:make"),
        (["status", "nowhere"], "not a run directory"),
        (["evaluate", "nowhere"], "not a run directory"),
        (["plot", "nowhere"], "no metrics.jsonl"),
    ],
)
def test_bad_usage_exits_2_with_the_fix_and_leaves_nothing_behind(capsys, tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    assert said in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
