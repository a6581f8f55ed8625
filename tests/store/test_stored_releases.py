"""What releases 0.2 and 0.3 stored opens whole. If one of these fails, change the code, and not tests/released."""

import contextlib
import json
import shutil
import sqlite3
import zipfile

import pandas as pd
import pyarrow.parquet
import pytest
import store_0_2
import store_0_3
from in_process import Training
from processes import ROOT, free_address, rows, status_of
from store import SPACES
from store_0_2 import SWEEP, flat_actions

import tfdist
from tfdist.config.loading import load_config
from tfdist.store.checkpoints import read_latest
from tfdist.store.migrations import with_defaults_of_0_2
from tfdist.training.setup import with_training_defaults

RUNS = {"0.2": store_0_2.RUNS, "0.3": store_0_3.RUNS}
STORED = {release: ROOT / f"tests/released/release-{release}" for release in RUNS}
EXPECTED = {release: json.loads((folder / "expected.json").read_text()) for release, folder in STORED.items()}
of_0_2 = pytest.mark.parametrize("release", ["0.2"])
of_0_3 = pytest.mark.parametrize("release", ["0.3"])


@pytest.fixture(autouse=True)
def stored(release, tmp_path, monkeypatch):
    """A copy of what the release stored, which is also the working directory."""
    monkeypatch.chdir(folder := shutil.copytree(STORED[release], tmp_path / "stored"))
    return folder


@pytest.mark.parametrize(
    ("release", "then"),
    [(release, then) for release in RUNS for then in EXPECTED[release]["policies"]],
    ids=lambda value: value if isinstance(value, str) else value.get("policy") or value["run"],
)
def test_a_policy_acts_as_it_did(then):
    policy = tfdist.load_policy(then["run"], policy=then.get("policy"))
    assert flat_actions(policy, then["observations"]) == pytest.approx(then["actions"], abs=1e-4)


@pytest.mark.parametrize(
    ("release", "name", "changes"),
    [
        *(("0.2", name, {"workers": 0}) for name in RUNS["0.2"]),
        *(pytest.param("0.2", name, {}, marks=pytest.mark.slow) for name in RUNS["0.2"]),  # on a cluster
        *(("0.3", name, {}) for name in RUNS["0.3"]),
    ],
    ids=str,
)
def test_a_run_trains_on_with_the_settings_that_it_had(release, name, changes, stored):
    result = tfdist.train(name, steps=96, progress=False, **changes)
    assert (result.steps, result.updates) == (96, 3)
    assert {"steps"} <= {row["setting"] for row in rows(stored / name / "changes.jsonl")} <= {"steps", *changes}
    assert "Warning" not in (stored / name / "logs/chief.log").read_text()
    if "env" in RUNS[release][name]:
        before, after = (load_config(folder / name / "config.yaml") for folder in (STORED[release], stored))
        assert (after.envs, after.envs_per_worker) == (before.envs, before.envs_per_worker)


@of_0_2
def test_crossq_resumes_with_the_discount_and_the_entropy_that_it_had(stored):
    algorithm = {**RUNS["0.2"]["crossq"]["algorithm"], "normalize_rewards": False}
    settings = {"algorithm": algorithm, "directory": "crossq", "steps": 96}
    crossq = Training(RUNS["0.2"]["crossq"]["env"], "crossq/config.yaml", **settings).algorithm
    assert (crossq.scheduled(0)["discount_cut"], crossq.default_target_entropy) == (0, -crossq.network.action_size)


@of_0_2
def test_a_sweep_goes_on_from_its_stored_trials(stored):
    before = json.loads((stored / "sweep/sweep.json").read_text())["trials"]
    result = tfdist.sweep(SWEEP, sweep={"trials": 3}, workers=0, directory="sweep")
    assert [trial.score for trial in result.trials[:2]] == [trial["score"] for trial in before]
    assert result.trials[2].state == "complete"
    old, new = (load_config(stored / f"sweep/trial-00{number}/config.yaml") for number in (0, 2))
    assert (new.envs, new.envs_per_worker) == (old.envs, old.envs_per_worker)


@of_0_2
def test_a_sweeps_trials_keep_the_defaults_that_have_changed():
    config = load_config({"env": "X", "algorithm": "crossq", "steps": 100_000})
    algorithm = with_training_defaults(with_defaults_of_0_2(config, is_trial=True)).algorithm
    assert (algorithm.noise_correlation, algorithm.learning_starts) == (0, 200)


@of_0_2
def test_a_policys_own_algorithm_keeps_the_defaults_of_its_sweep():
    config = load_config({"env": "X", "policies": {"cat": {"algorithm": {"name": "dqn", "n_steps": 2}}}})
    own = with_defaults_of_0_2(config, is_trial=True).of_policy("cat").algorithm
    assert (own.normalize_rewards, own.n_steps) == (False, 2)


@of_0_2
def test_a_new_trial_of_dqn_learns_as_the_stored_trials_did(stored):
    sweep = json.loads((stored / "sweep/sweep.json").read_text())
    algorithm = {**SWEEP["algorithm"], "name": "dqn"}
    sweep["config"]["algorithm"] = {**algorithm, "n_steps": 8, "learning_starts": 1000}
    sweep["config"]["algorithm"]["normalize_observations"] = False
    (stored / "sweep/sweep.json").write_text(json.dumps(sweep))
    tfdist.sweep({**SWEEP, "algorithm": algorithm}, sweep={"trials": 3}, workers=0, directory="sweep")
    trial = read_latest(stored / "sweep/trial-002/checkpoints", print)
    assert trial.about["settings"]["algorithm"]["n_steps"] == 8
    assert [name for name in trial.snapshot.names if "action_norm" in name] == []


@pytest.mark.parametrize("release", RUNS)
def test_a_gated_service_goes_on_from_all_that_it_stored(release):
    expected = EXPECTED[release]
    count, address, steps = len(pd.read_parquet("record")), free_address(), status_of("gated")["steps"]
    with tfdist.Agent(address, **SPACES, record="record") as agent:
        assert agent.reward(expected["waiting"], 7)
        for _ in range(31):
            agent.reward(agent.act([0, 0]).id, 0)
        assert tfdist.train("gated", cluster={"chief": address}, steps=steps + 32, progress=False).steps == steps + 32
    status = status_of("gated")
    assert (status["promotions"], status["promoted_version"]) == (1, expected["promoted_version"])
    assert pd.read_parquet("record")["reward"].tolist()[count:] == [7] + [0] * 31
    with tfdist.Agent(free_address(), **SPACES, cache="gated/served.zip") as agent:
        assert agent.act([0, 0]).policy_version == expected["promoted_version"]


@of_0_2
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


@of_0_3
def test_the_samples_are_of_the_second_formats(stored):
    def format_of(run, entry):
        return json.loads(zipfile.ZipFile(stored / run / "checkpoints/step-000000000064.zip").read(entry))["format"]

    assert format_of("large-replay", "checkpoint.json") == 2
    assert format_of("table", "program/program.json") == 2
    assert json.loads((stored / "gated/checkpoints/gate.json").read_text())["format"] == 2
    assert pyarrow.parquet.read_table("record").schema.metadata[b"tfdist.format"] == b"2"


@of_0_3
def test_a_policy_from_a_table_reads_raw_values_as_it_did(release):
    assert store_0_3.offers(tfdist.load_policy("table")) == EXPECTED[release]["offers"]


@of_0_3
def test_a_policy_chooses_the_items_that_it_did(release):
    assert store_0_3.choices(tfdist.load_policy("sets")) == EXPECTED[release]["choices"]
