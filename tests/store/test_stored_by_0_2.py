"""What release 0.2 stored opens whole. If one of these fails, change the code, and not what is under tests/released."""

import contextlib
import json
import shutil
import sqlite3

import pandas as pd
import pyarrow.parquet
import pytest
from processes import ROOT, free_address, rows, status_of
from store import SPACES
from store_0_2 import RUNS, SWEEP, flat_actions

import tfdist
from tfdist.config.loading import load_config
from tfdist.store.checkpoints import read_latest

STORED = ROOT / "tests/released/release-0.2"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, tmp_path / "stored"))
    return folder


@pytest.mark.parametrize("then", EXPECTED["policies"], ids=lambda then: then["policy"] or then["run"])
def test_a_policy_acts_as_it_did(then):
    policy = tfdist.load_policy(then["run"], policy=then["policy"])
    assert flat_actions(policy, then["observations"]) == pytest.approx(then["actions"], abs=1e-4)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(
    "changes", [{"workers": 0}, pytest.param({}, marks=pytest.mark.slow)], ids=["in this process", "on a cluster"]
)
def test_a_run_trains_on_with_the_settings_that_it_had(name, changes, stored):
    result = tfdist.train(name, steps=96, progress=False, **changes)
    assert (result.steps, result.updates) == (96, 3)
    assert {row["setting"] for row in rows(stored / name / "changes.jsonl")} <= {"steps", *changes}
    assert "Warning" not in (stored / name / "logs/chief.log").read_text()
    if "env" in RUNS[name]:
        before, after = (load_config(folder / name / "config.yaml") for folder in (STORED, stored))
        assert (after.envs, after.envs_per_worker) == (before.envs, before.envs_per_worker)


def test_a_sweep_goes_on_from_its_stored_trials(stored):
    before = json.loads((stored / "sweep/sweep.json").read_text())["trials"]
    result = tfdist.sweep(SWEEP, sweep={"trials": 3}, workers=0, directory="sweep")
    assert [trial.score for trial in result.trials[:2]] == [trial["score"] for trial in before]
    assert result.trials[2].state == "complete"
    old, new = (load_config(stored / f"sweep/trial-00{number}/config.yaml") for number in (0, 2))
    assert (new.envs, new.envs_per_worker) == (old.envs, old.envs_per_worker)


def test_a_new_trial_of_dqn_learns_as_the_stored_trials_did(stored):
    sweep = json.loads((stored / "sweep/sweep.json").read_text())
    sweep["config"]["algorithm"] = {**SWEEP["algorithm"], "name": "dqn", "n_steps": 8, "normalize_observations": False}
    (stored / "sweep/sweep.json").write_text(json.dumps(sweep))
    algorithm = {**SWEEP["algorithm"], "name": "dqn"}
    tfdist.sweep({**SWEEP, "algorithm": algorithm}, sweep={"trials": 3}, workers=0, directory="sweep")
    trial = read_latest(stored / "sweep/trial-002/checkpoints", print)
    assert trial.about["settings"]["algorithm"]["n_steps"] == 8
    assert [name for name in trial.snapshot.names if "action_norm" in name] == []


def test_a_gated_service_goes_on_from_all_that_it_stored(stored):
    count, address, steps = len(pd.read_parquet("record")), free_address(), status_of("gated")["steps"]
    with tfdist.Agent(address, **SPACES, record="record") as agent:
        assert agent.reward(EXPECTED["waiting"], 7)
        for _ in range(31):
            agent.reward(agent.act([0, 0]).id, 0)
        assert tfdist.train("gated", cluster={"chief": address}, steps=steps + 32, progress=False).steps == steps + 32
    assert (status_of("gated")["promotions"], status_of("gated")["promoted_version"]) == (
        1,
        EXPECTED["promoted_version"],
    )
    assert pd.read_parquet("record")["reward"].tolist()[count:] == [7] + [0] * 31
    with tfdist.Agent(free_address(), **SPACES, cache="gated/served.zip") as agent:
        assert agent.act([0, 0]).policy_version == EXPECTED["promoted_version"]


def test_each_later_format_asks_for_an_upgrade_without_being_changed(stored):
    for path in (stored / "gated/checkpoints/gate.json", stored / "sweep/sweep.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    with contextlib.closing(sqlite3.connect("record/.0.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    table = pyarrow.parquet.read_table("record")
    pyarrow.parquet.write_table(table.replace_schema_metadata({"tfdist.format": "99"}), "later.parquet")
    for opening in (
        lambda: tfdist.train("gated", cluster={"chief": free_address()}),
        lambda: tfdist.sweep(SWEEP, directory="sweep"),
        lambda: tfdist.Agent(free_address(), **SPACES, record="record"),
        lambda: tfdist.check(data="later.parquet", algorithm="bc"),
    ):
        with pytest.raises(tfdist.ConfigError, match=r"has format 99.*upgrade tfdist"):
            opening()
    assert json.loads((stored / "gated/checkpoints/gate.json").read_text())["format"] == 99
