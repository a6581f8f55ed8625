"""What release 0.3 stored opens whole. If one of these fails, change the code, and not what is under tests/released."""

import json
import shutil
import zipfile

import pandas as pd
import pyarrow.parquet
import pytest
from processes import ROOT, free_address, rows, status_of
from store import SPACES
from store_0_2 import flat_actions
from store_0_3 import RUNS, choices, offers

import tfdist

STORED = ROOT / "tests/released/release-0.3"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, tmp_path / "stored"))
    return folder


def test_the_samples_are_of_the_second_formats(stored):
    def format_of(run, entry):
        return json.loads(zipfile.ZipFile(stored / run / "checkpoints/step-000000000064.zip").read(entry))["format"]

    assert format_of("large-replay", "checkpoint.json") == 2
    assert format_of("table", "program/program.json") == 2
    assert json.loads((stored / "gated/checkpoints/gate.json").read_text())["format"] == 2
    assert pyarrow.parquet.read_table("record").schema.metadata[b"tfdist.format"] == b"2"


@pytest.mark.parametrize("then", EXPECTED["policies"], ids=lambda then: then["run"])
def test_a_policy_acts_as_it_did(then):
    assert flat_actions(tfdist.load_policy(then["run"]), then["observations"]) == then["actions"]


def test_a_policy_from_a_table_reads_raw_values_as_it_did():
    assert offers(tfdist.load_policy("table")) == EXPECTED["offers"]


def test_a_policy_chooses_the_items_that_it_did():
    assert choices(tfdist.load_policy("sets")) == EXPECTED["choices"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_trains_on_with_the_settings_that_it_had(name, stored):
    result = tfdist.train(name, steps=96, progress=False)
    assert (result.steps, result.updates) == (96, 3)
    assert {row["setting"] for row in rows(stored / name / "changes.jsonl")} == {"steps"}
    assert "Warning" not in (stored / name / "logs/chief.log").read_text()


def test_a_gated_service_goes_on_from_all_that_it_stored():
    count, address, steps = len(pd.read_parquet("record")), free_address(), status_of("gated")["steps"]
    with tfdist.Agent(address, **SPACES, record="record") as agent:
        assert agent.reward(EXPECTED["waiting"], 7)
        for _ in range(31):
            agent.reward(agent.act([0, 0]).id, 0)
        assert tfdist.train("gated", cluster={"chief": address}, steps=steps + 32, progress=False).steps == steps + 32
    assert status_of("gated")["promoted_version"] == EXPECTED["promoted_version"]
    assert pd.read_parquet("record")["reward"].tolist()[count:] == [7] + [0] * 31
