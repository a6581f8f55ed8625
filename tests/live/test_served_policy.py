"""What a gated or pinned run serves, to its agents and to whatever opens it, also when its files are damaged."""

import json
import logging
import re
import shutil

import numpy as np
import pytest
from processes import ROOT

import tfdist
from tfdist.cli import main
from tfdist.config.data import DeploymentSettings
from tfdist.core.gate_state import FALLBACK
from tfdist.core.snapshot import Snapshot
from tfdist.live.gate.messages import Comparison
from tfdist.live.trainer.deployment import Deployment
from tfdist.store.checkpoints import read_latest
from tfdist.store.served import GateFiles, Pins

STORED = ROOT / "tests/released/release-0.2"
PROMOTED = json.loads((STORED / "expected.json").read_text())["promoted_version"]
LATEST = read_latest(STORED / "gated/checkpoints", pytest.fail).snapshot.version


@pytest.fixture
def run(tmp_path):
    """A gated run that has promoted an earlier version than its latest."""
    assert PROMOTED < LATEST
    return shutil.copytree(STORED / "gated", tmp_path / "run")


def start(run, mode="gated"):
    """What a trainer does with the gate's files when it starts."""
    folder, log = run / "checkpoints", logging.getLogger("test")
    latest = read_latest(folder, pytest.fail)
    about = {"settings": latest.about["settings"]}
    pins = Pins(latest.of_policy().program, latest.snapshot, folder, about, log.warning)
    files = GateFiles(folder, latest.of_policy().program, about, latest.snapshot.version)
    return Deployment(DeploymentSettings(mode=mode), pins, False, files, log)


def incumbent(deployment):
    return deployment.exchange("agent", True, [], 0).plan.incumbent


def test_whatever_opens_a_gated_run_gets_the_promoted_policy(run, tmp_path, capsys):
    assert tfdist.load_policy(run).version == PROMOTED
    assert main(["export", str(run), str(tmp_path / "model")]) == 0
    assert f"Wrote policy version {PROMOTED} " in capsys.readouterr().out
    observations = np.float32([[0.5, -0.5]])
    served = tfdist.load_policy(run / "checkpoints/promoted.zip").values(observations)
    np.testing.assert_allclose(tfdist.load_model(run)(observations)["q_values"], served, atol=1e-5)


def test_latest_gives_the_newest_network(run, tmp_path, capsys):
    assert tfdist.load_policy(run, latest=True).version == LATEST
    assert main(["export", str(run), str(tmp_path / "model"), "--latest"]) == 0
    assert f"Wrote policy version {LATEST} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda run: start(run).roll_back(), "pinned"),
        (lambda run: start(run, "shadow"), "shadow"),
        (lambda run: (run / "checkpoints/promoted.zip").unlink(), "no promoted policy"),
        (lambda run: (run / "checkpoints/gate.json").write_text("{"), "damaged"),
    ],
)
def test_a_run_whose_fallback_decides_gives_no_policy(run, change, reason):
    change(run)
    for opening in (tfdist.load_policy, tfdist.load_model, tfdist.evaluate, lambda run: tfdist.export(run, run / "x")):
        with pytest.raises(tfdist.ConfigError, match=f"serves its agents' fallback, because .*{reason}.*latest=True"):
            opening(run)


def test_a_passed_over_checkpoint_is_warned_of_in_the_packages_log(run, caplog, recwarn):
    (run / "checkpoints/step-999999999999.zip").write_text("torn")
    assert tfdist.load_policy(run, latest=True).version == LATEST
    assert [record.name for record in caplog.records if "step-999999999999" in record.message] == ["tfdist"]
    assert not [warning for warning in recwarn if "step-999999999999" in str(warning.message)]


def test_a_pinned_run_gives_the_pinned_policy(run):
    start(run).pin(LATEST)
    assert tfdist.load_policy(run).version == LATEST


def test_a_run_that_has_become_direct_gives_its_latest_policy(run):
    start(run, "direct")
    assert tfdist.load_policy(run).version == LATEST


def flip_a_digit(path):
    path.write_text(path.read_text().replace('"candidates": 1', '"candidates": 0'))


@pytest.mark.parametrize("damage", [lambda path: path.write_text(""), lambda path: path.unlink(), flip_a_digit])
def test_a_damaged_gate_json_costs_no_policy_rollback_or_error_budget(run, damage):
    (before := start(run)).roll_back()
    damage(run / "checkpoints/gate.json")
    for _ in range(2):
        deployment = start(run)
        assert incumbent(deployment) == FALLBACK
        assert deployment.status()["candidates"] >= before.status()["candidates"] > 0
    deployment.release()
    assert deployment.status()["promoted_version"] == tfdist.load_policy(run).version == PROMOTED


def test_the_number_of_candidates_comes_back_exactly_from_the_last_candidates_file(run):
    before, old = start(run), read_latest(run / "checkpoints", pytest.fail).snapshot
    before.pins.published(Snapshot.pack("new", 0, old.names, old.weights))
    before.is_trained, before._gate.state.candidate, before._gate.state.last_candidate = True, None, None
    before._gate.state.candidates = 40
    incumbent(before)
    (run / "checkpoints/gate.json").write_text("")
    assert start(run).status()["candidates"] == 41


def test_a_damaged_candidate_does_not_cost_the_promoted_policy(run):
    (run / "checkpoints/candidate.zip").write_text("torn")
    assert start(run).status()["promoted_version"] == PROMOTED


@pytest.mark.parametrize("mode", ["gated", "direct"])
def test_a_damaged_pin_leaves_the_fallback_deciding_until_it_is_released(run, mode):
    (run / "checkpoints/pinned.zip").write_text("torn")
    assert incumbent(start(run, mode)) == incumbent(start(run, mode)) == FALLBACK
    start(run, mode).release()
    assert incumbent(start(run, mode)) != FALLBACK


def test_the_log_says_why_a_candidate_was_dropped(run, caplog):
    caplog.set_level(logging.DEBUG)
    deployment = start(run)
    deployment.is_trained = True
    plan = deployment.exchange("agent", True, [], 0).plan
    worse = Comparison(
        incumbent=plan.incumbent,
        challenger=plan.challengers[0],
        totals=np.array([0.0, 1, 1]),
        counts=np.ones(3),
        missing=np.array([1, 0, 0]),
        lowest=1,
        highest=1,
        began=0,
        ended=0,
        block_seconds=plan.block_seconds,
    )
    deployment.exchange("agent", True, [worse] * 50, 0)
    assert re.search(r"dropped version \d+: .* below the incumbent's.* of its rewards never came", caplog.text)


def test_the_log_says_when_a_check_takes_half_of_the_traffic(run, caplog):
    caplog.set_level(logging.INFO)
    deployment = start(run)
    plan = deployment.exchange("agent", True, [], 0).plan
    for second in range(300):
        assert "checking" not in caplog.text
        totals = np.array([0.0] + [1] * (plan.group_size - 1))
        numbers = {"totals": totals, "counts": np.ones_like(totals), "missing": np.zeros_like(totals)}
        numbers |= {"lowest": 0, "highest": 1, "began": second, "ended": second, "block_seconds": 0}
        better = Comparison(incumbent=plan.incumbent, challenger=plan.challengers[-1], **numbers)
        usual_size = plan.group_size
        plan = deployment.exchange("agent", True, [better], 0).plan
        if plan.group_size != usual_size:
            break
    assert "the fallback gets half of the traffic" in caplog.text
