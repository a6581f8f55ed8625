"""An agent that is installed from the first release's commit, against a trainer of this checkout."""

import json
import subprocess
import sys

import pytest
from processes import ROOT, Command, free_address, install_beside, tfdist_command

FIRST_RELEASE = "fc0e10d"
TRAINER = {
    "observation_space": {"type": "Box", "low": -1, "high": 1, "shape": [1]},
    "action_space": {"type": "Discrete", "n": 3},
    "model": {"hidden": [16]},
    "directory": "run",
}
LEARNING = {
    "batch_steps": 128,
    "unroll_steps": 16,
    "discount": 0.3,
    "learning_rate": 0.01,
    "normalize_observations": True,
}
SERVICE = """
import sys, time, tfdist
from traffic import SPACES, Traffic
assert tfdist.__version__ == "0.1.0"
with tfdist.Agent(sys.argv[1], **SPACES, fallback=lambda _: 0) as agent, Traffic(agent) as traffic:
    while traffic.score < 0.9:
        time.sleep(0.1)
    assert (traffic.failures, agent.stats()["error"]) == ([], None)
"""


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_an_agent_of_the_first_release_learns_with_this_trainer(algorithm, tmp_path):
    subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, tmp_path / "old"], check=True)
    subprocess.run(["git", "checkout", "-q", FIRST_RELEASE], cwd=tmp_path / "old", check=True)
    install_beside(tmp_path, tmp_path / "old")
    (tmp_path / "live.json").write_text(json.dumps({**TRAINER, "algorithm": {"name": algorithm, **LEARNING}}))
    address, old = free_address(), {"PYTHONPATH": f"{tmp_path / 'side'}:{ROOT / 'tests/support'}"}
    with (
        tfdist_command("train", "live.json", f"cluster.chief={address}", folder=tmp_path),
        Command([sys.executable, "-c", SERVICE, address], tmp_path, old) as service,
    ):
        service.succeeds()
