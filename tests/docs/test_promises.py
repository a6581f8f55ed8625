"""What was released still works. If one of these fails, change the code, and not what is under tests/released."""

import json
import shutil

import interface
import numpy as np
import pytest
from in_process import Training
from processes import ROOT
from store import RUNS, actions_of

import tfdist
from tfdist.cli import main
from tfdist.store import tracked
from tfdist.store.checkpoints import Checkpoint, newest_first
from tfdist.store.settings import load_run_config

FORMATS = sorted(ROOT.glob("tests/released/format-*"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_each_name_that_a_releases_docs_showed_is_still_there():
    assert sorted(interface.pinned() - interface.current()) == []


def test_the_current_format_is_among_those_stored():
    from tfdist.core.formats import FORMAT

    assert [path.name for path in FORMATS] == [f"format-{number}" for number in range(1, FORMAT + 1)]


@pytest.mark.parametrize("name", [*RUNS, "own", "live"])
def test_a_stored_policy_acts_as_it_did(stored, name):
    policy = tfdist.load_policy(stored / name, latest=True)
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert policy.version == expected["version"]
    np.testing.assert_allclose(actions_of(policy), expected["actions"], atol=1e-4)


def test_every_command_reads_a_stored_run(stored, capsys):
    run = str(stored / "ppo")
    assert main(["evaluate", run, "--best", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["mean_return"] == scores["mean_length"], "it is scored beneath its ClipReward"
    assert scores["mean_length"] <= 50, "its env_kwargs are applied"
    assert main(["status", run]) == main(["plot", run, "--output", str(stored / "plot.png")]) == 0
    assert main(["export", run, str(stored / "model")]) == 0
    assert "finished | policy version 2 | steps 64/64" in capsys.readouterr().out


@pytest.mark.parametrize("name", RUNS)
def test_all_of_a_stored_algorithms_state_is_restored_to_learn_on(stored, name):
    checkpoint = Checkpoint.read(newest_first(stored / name / "checkpoints")[0])
    run = Training(RUNS[name]["env"], config=load_run_config(stored / name), directory=stored / name, steps=128)
    # Adam's second variable is its learning rate, which follows from the settings and the step.
    state = {key: array for key, array in checkpoint.state.items() if not key.endswith("optimizer/1")}
    restored = tracked.capture(run.algorithm.tracked())
    assert (restored.pop("replay/discount", np.ones(1)) == 1).all()
    np.testing.assert_equal(restored, state)
    expected = json.loads((stored / "expected.json").read_text())[name]["actions"]
    np.testing.assert_allclose(actions_of(run.policy()), expected, atol=1e-4, err_msg="the variables' order")
    assert np.isfinite(list(run.update(run.batch()).values())).all()


def test_a_later_format_asks_for_an_upgrade(stored):
    about = json.loads((stored / "ppo/run.json").read_text())
    (stored / "ppo/run.json").write_text(json.dumps({**about, "format": 99}))
    with pytest.raises(tfdist.ConfigError, match="upgrade tfdist"):
        tfdist.train(stored / "ppo/config.yaml", directory=stored / "ppo")
