"""Whole runs that are compared with their start and their baseline, or that start from that baseline."""

import json
import shutil

import numpy as np
import pytest
from games import Nim
from in_process import QUICK
from processes import ROOT
from toys import Match, Push, Steady

import tfdist
from tfdist.store.files import iterate_rows

SMALL = {
    **QUICK,
    "progress": True,
    "model": {"hidden": [8]},
    "algorithm": {"batch_steps": 64, "unroll_steps": 16, "epochs": 2, "learning_rate": 0.02},
    "steps": 640,
}


def train(directory, env=Match, **settings):
    return tfdist.train(env=env, **SMALL | {"directory": directory} | settings)


def follow_cue(observation):
    return int(observation[0] > 0)


def baseline_returns(run):
    return [row["baseline_return"] for row in iterate_rows(run / "evaluations.jsonl")]


def test_the_baseline_changes_no_weight(tmp_path, capsys):
    compared = train(tmp_path / "rule", Push, baseline=lambda _: [0, 2])
    assert "The run learned, and its policy beats its baseline." in capsys.readouterr().err
    alone = train(tmp_path / "none", Push, baseline=False, stop_at_return=6)
    assert (alone.weights_sha256, alone.evaluation.baseline_return) == (compared.weights_sha256, None)
    assert "ended without showing that it reaches stop_at_return=6." in capsys.readouterr().err


def test_a_run_that_cannot_learn_gets_a_cause_in_place_of_advice_on_speed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tfdist.reporting.summary.advice", lambda *_: "Use a GPU.")
    train(tmp_path, Steady, steps=128)
    said = capsys.readouterr().err
    assert said.index("The run did not learn") < said.index("cause: the reward was 1 at each") < said.index("Finished")
    assert "GPU" not in said
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["learned"], summary["baseline_return"], set(baseline_returns(tmp_path))) == (False, 4, {4})


def test_a_resumed_run_is_compared_with_its_start_until_its_env_changes(tmp_path, capsys):
    train(tmp_path, steps=64)
    capsys.readouterr()
    train(tmp_path, steps=128)
    assert "for its start" in capsys.readouterr().err
    train(tmp_path, steps=192, env_kwargs={"length": 50})
    said = capsys.readouterr().err
    assert ("for its start" in said, "for random actions" in said) == (False, True)


def test_a_rule_plays_each_side_against_the_opponent(tmp_path):
    def winning(observation, mask):
        return int(observation["observation"] % 3 == 2 and mask[1])

    result = train(tmp_path, Nim, baseline=winning, self_play=True, steps=64, evaluation={"episodes": 60})
    assert result.evaluation.baseline_return > 0.4  # random play gets 0, with a standard error of 0.13


def test_a_warm_start_begins_as_good_as_the_rule(tmp_path):
    rule = lambda observation: np.array([observation[0], 3])  # noqa: E731
    result = train(tmp_path, Push, baseline=rule, warm_start="baseline", steps=64)
    first = next(iterate_rows(tmp_path / "evaluations.jsonl"))
    assert (first["steps"], first["baseline_return"], result.steps) == (0, 5, 64)
    assert first["mean_return"] > 4.9


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"warm_start": "baseline"}, "give one as baseline=module:function"),
        ({"baseline": "follow_cue"}, "expected random, false, or a rule"),
        ({"baseline": "toys:missing"}, "baseline: cannot import"),
        ({"baseline": follow_cue, "warm_start": "baseline", "model": {"memory": "gru"}}, "a recurrent policy"),
        ({"baseline": follow_cue, "warm_start": "baseline", "algorithm": "bc", "data": "x.csv"}, "needs an env"),
    ],
)
def test_a_baseline_that_cannot_work_is_refused(tmp_path, settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        train(tmp_path, **settings)


def test_a_run_named_baseline_is_not_taken_for_the_rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/released/format-1/ppo", "baseline")
    with pytest.raises(tfdist.ConfigError, match="absolute path"):
        train("next", baseline=follow_cue, warm_start="./baseline")
