"""The first release, installed from its commit: its examples, configs, runs, exports and agent meet this checkout."""

import json
import subprocess
import sys

import numpy as np
import pytest
from examples import CHECKS
from processes import ROOT, Command, free_address, install_beside, rows, tfdist_command

import tfdist
from tfdist.config.loading import load_config

FIRST_RELEASE = "fc0e10d"
TRAINER = {
    "observation_space": {"type": "Box", "low": -1, "high": 1, "shape": [1]},
    "action_space": {"type": "Discrete", "n": 3},
    "security": {"open": True},
    "directory": "run",
}
SERVICE = """
import sys, time, tfdist
from gymnasium.spaces import Box, Discrete
assert tfdist.__version__ == "0.1.0"
spaces = {"observation_space": Box(-1, 1, (1,)), "action_space": Discrete(3)}
with tfdist.Agent(sys.argv[1], **spaces, fallback=lambda _: 2) as agent:
    while not agent.stats()["error"]:
        agent.reward(agent.act([0]).id, 1.0)
        time.sleep(0.1)
    decision = agent.act([0])
    assert (decision.action, decision.policy_version) == (2, None)
"""
ALGORITHMS = ["ppo", "impala", "a2c", "a3c", "dqn", "sac"]
STORING = """
import sys, tfdist
from tfdist.cli import main
assert tfdist.__version__ == "0.1.0"
for name in sys.argv[1:]:
    algorithm = {"name": name, "normalize_observations": True, "batch_steps": 256}
    env = "Pendulum-v1" if name == "sac" else "CartPole-v1"
    tfdist.train(env=env, algorithm=algorithm, steps=1024, evaluation=False, xla=False, directory=name)
    assert main(["export", name, f"{name}-model"]) == 0
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "source"
    subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "-q", FIRST_RELEASE], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def old(source):
    """The environment of a command that imports the first release."""
    install_beside(source.parent, source)
    return {"PYTHONPATH": f"{source.parent / 'side'}:{ROOT / 'tests/support'}"}


@pytest.fixture(scope="module")
def stored(old, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with Command([sys.executable, "-c", STORING, *ALGORITHMS], folder, old) as storing:
        storing.succeeds(350)
    return folder


@pytest.mark.parametrize("name", ["card_game", "custom_env", "existing_model", "inventory", "reinforce", "validation"])
def test_its_example_runs_unchanged(name, source, tmp_path):
    with Command([sys.executable, source / f"docs/examples/{name}.py"], tmp_path) as example:
        CHECKS[name](example.succeeds(300))


def test_its_load_balancer_runs_unchanged(source, tmp_path):
    with Command([sys.executable, source / "docs/examples/load_balancer.py", "--seconds", 20], tmp_path) as example:
        assert "first backend" in example.succeeds(300)


def test_its_configs_load(source):
    assert len([load_config(path) for path in source.glob("configs/*.yaml")]) == 13


@pytest.mark.parametrize("name", ALGORITHMS)
def test_its_run_opens_as_it_was(name, stored, tf):
    policy, exported = tfdist.load_policy(stored / name), tf.saved_model.load(str(stored / f"{name}-model"))
    observations = np.random.default_rng(0).uniform(-1, 1, (50, *policy.observation_space.shape)).astype(np.float32)
    actions = exported.signatures["serving_default"](observation=observations)["action"]
    np.testing.assert_allclose(policy.act_batch(observations), actions, atol=1e-4)
    before = load_config(stored / name / "config.yaml").algorithm
    assert tfdist.train(stored / name, steps=2048, progress=False).steps == 2048
    assert [row["setting"] for row in rows(stored / name / "changes.jsonl")] == ["steps"]
    after = load_config(stored / name / "config.yaml").algorithm
    as_it_ran = {"clip_rewards": True} if name not in ("dqn", "sac") else {}
    as_it_ran |= {"normalize_rewards": False} if name not in ("ppo", "impala") else {}
    assert dict(after) == dict(before) | as_it_ran


def test_its_agent_keeps_its_fallback_when_it_is_refused(old, tmp_path):
    (tmp_path / "live.json").write_text(json.dumps(TRAINER))
    address = free_address()
    with (
        tfdist_command("train", "live.json", f"cluster.chief={address}", folder=tmp_path),
        Command([sys.executable, "-c", SERVICE, address], tmp_path, old) as service,
    ):
        assert "speaks version 1 of tfdist's protocol" in service.succeeds()
