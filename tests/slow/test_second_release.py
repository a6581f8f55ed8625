"""The second release, taken from its commit: its cluster, live service, configs and examples meet this checkout."""

import contextlib
import json
import re
import runpy
import subprocess
import sys

import gymnasium
import numpy as np
import pandas as pd
import pytest
from processes import ROOT, Command, free_address, rows, status_of, tfdist_command

import tfdist
from tfdist.config.loading import load_config
from tfdist.config.walking import dotted, leaves
from tfdist.config.writing import plain

SECOND_RELEASE = "f5ae762"
TASKS = [("worker", 1), ("ps", 0), ("chief", 0), ("worker", 0)]
TRAINER = {
    "observation_space": {"type": "Box", "low": -1, "high": 1, "shape": [1]},
    "action_space": {"type": "Discrete", "n": 3},
    "algorithm": "dqn",
    "deployment": "gated",
    "directory": "run",
}
# It serves until the file `stop` appears, and leaves its last decision for the next start to reward. The right action
# is 0 for the cue -1, and 1 for the cue 1, so the fallback earns a half.
SERVICE = """
import json, random, sys, time
from pathlib import Path
import tfdist
from gymnasium.spaces import Box, Discrete

options = {"observation_space": Box(-1, 1, (1,)), "action_space": Discrete(3), "fallback": lambda _: 0}
if sys.argv[1] == "local":
    agent = tfdist.Agent.local(**options, record="record", algorithm="dqn", deployment="gated", directory="run")
else:
    agent = tfdist.Agent(sys.argv[1], **options, record="record", cache="served.zip")
with agent, open(f"decisions-{tfdist.__version__[:3]}.jsonl", "a", buffering=1) as log:
    if Path("waiting").exists():
        assert agent.reward(*json.loads(Path("waiting").read_text()))
    while True:
        cue, stats = random.choice([-1, 1]), agent.stats()
        decision = agent.act([cue], mask=[1, 1, 0])
        reward = float(decision.action == (cue > 0))
        print(json.dumps({"id": decision.id, "reward": reward, "by": decision.policy_version, **stats}), file=log)
        if Path("stop").exists():
            break
        assert agent.reward(decision.id, reward)
        time.sleep(0.005 if stats["connected"] else 0.05)
    Path("waiting").write_text(json.dumps([decision.id, reward]))
Path("stop").unlink()
"""
READ_CONFIGS = """
import json, pathlib, tfdist
from tfdist.config.loading import load_config
from tfdist.config.writing import plain
assert tfdist.__version__ == "0.2.0"
print(json.dumps({str(path): plain(load_config(path)) for path in pathlib.Path("configs").glob("*.yaml")}))
"""
LAST_WORDS = {
    "card_game": r"Against a 2 it plays [0367]\n",
    "curriculum": r"It opens the lock in \d+% of episodes",
    "custom_env": r"At 17 degrees it heats with [\d.]+ kW",
    "existing_model": r"After: [\d.]+",
    "inventory": r"On an empty Saturday, order \[\d \d\]",
    "pretrained_encoder": r"Encoder unchanged: True",
    "reinforce": r"Round 2: return \d+",
    "validation": r"The best policy is version [1-9]",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    archive = subprocess.run(["git", "archive", SECOND_RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    return folder


@pytest.fixture
def old(source):
    """The environment of a command that imports the second release."""
    return {"PYTHONPATH": str(source)}


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A user of the second release has no token yet."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("TFDIST_TOKEN")


@contextlib.contextmanager
def cluster(folder, env=None):
    """Starts each task of run.yaml, and gives them by job and index."""
    with contextlib.ExitStack() as stack:
        yield {
            (job, index): stack.enter_context(
                tfdist_command("task", "run.yaml", "--job", job, "--index", index, folder=folder, env=env)
            )
            for job, index in TASKS
        }


def balanced_steps(policy, seed):
    env = gymnasium.make("CartPole-v1")
    (observation, _), steps, ended = env.reset(seed=seed), 0, False
    while not ended:
        observation, _, terminated, truncated, _ = env.step(policy.act(observation))
        steps, ended = steps + 1, terminated or truncated
    return steps


def test_its_cluster_resumes_where_it_was_stopped(old, tmp_path):
    jobs = {"chief": free_address(), "ps": [free_address()], "worker": [free_address(), free_address()]}
    config = {"env": "CartPole-v1", "steps": 40_960, "directory": "run", "cluster": jobs, "worker_processes": 2}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    run = tmp_path / "run"
    with cluster(tmp_path, old) as tasks:
        chief = tasks["chief", 0]
        chief.until(lambda: status_of(run)["steps"] >= 14_000, "a third of the run")
        chief.process.terminate()
        assert chief.wait() == 143, chief.output
    assert "clip_rewards" not in (run / "config.yaml").read_text(), "the second release wrote it"
    stopped_at, before = status_of(run)["steps"], rows(run / "metrics.jsonl")
    assert stopped_at < 40_960

    with cluster(tmp_path) as tasks:
        output = "".join(task.succeeds() for task in tasks.values())
    assert "4 workers with 16 envs" in output
    assert "Warning" not in output
    assert rows(run / "changes.jsonl") == []
    assert rows(run / "metrics.jsonl")[: len(before)] == before
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["steps"], summary["updates"]) == (40_960, 20)
    assert [row["steps"] for row in rows(run / "evaluations.jsonl")] == list(range(4096, 40_961, 4096))
    policy = tfdist.load_policy(run)
    assert np.mean([balanced_steps(policy, seed) for seed in range(10)]) > 200, "random actions last 22 steps"


def stop(service, folder):
    (folder / "stop").touch()
    service.succeeds()


def last_decision(folder, release):
    path = folder / f"decisions-{release}.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1]) if lines else {}


def serve_on(address, folder):
    """Starts the service on this checkout, and checks that it goes on from all that the second release has left."""
    release, steps = tfdist.__version__[:3], status_of(folder / "run")["steps"]
    with Command([sys.executable, "-c", SERVICE, address], folder) as service:
        service.until(lambda: last_decision(folder, release).get("decisions", 0) > 1000, "1,000 decisions")
        service.until(lambda: status_of(folder / "run")["steps"] > steps + 500, "it had learned on")
        stop(service, folder)
    before, after = rows(folder / "decisions-0.2.jsonl"), rows(folder / f"decisions-{release}.jsonl")
    promoted = before[-1]["promoted_version"]
    assert after[0]["by"] == promoted, "it is served from the cache, before any trainer has answered"
    assert after[-1]["promoted_version"] == promoted
    assert np.mean([row["reward"] for row in after]) > 0.9
    assert (after[-1]["dropped"], after[-1]["expired"], after[-1]["error"]) == (0, 0, None)
    record = pd.read_parquet(folder / "record")
    rewarded = [(row["id"], row["reward"]) for row in before + after[:-1]]
    assert sorted(zip(record["id"], record["reward"], strict=True)) == sorted(rewarded)
    assert rows(folder / "run/changes.jsonl") == []


def test_its_service_goes_on_with_a_local_trainer(old, tmp_path):
    with Command([sys.executable, "-c", SERVICE, "local"], tmp_path, old) as service:
        service.until(lambda: last_decision(tmp_path, "0.2").get("promoted_version"), "a promotion")
        stop(service, tmp_path)
    serve_on("local", tmp_path)


def test_its_service_goes_on_when_the_trainer_is_upgraded_first(old, tmp_path):
    address = free_address()
    (tmp_path / "live.yaml").write_text(json.dumps({**TRAINER, "cluster": {"chief": address}}))
    with Command([sys.executable, "-c", SERVICE, address], tmp_path, old) as service:
        with tfdist_command("train", "live.yaml", folder=tmp_path, env=old) as trainer:
            service.until(lambda: last_decision(tmp_path, "0.2").get("promoted_version"), "a promotion")
            trainer.process.terminate()
            assert trainer.wait() == 143, trainer.output
        with tfdist_command("train", "live.yaml", folder=tmp_path) as trainer:
            trainer.until(lambda: status_of(tmp_path / "run")["state"] == "running", "it had resumed")
            count = last_decision(tmp_path, "0.2")["decisions"]
            service.until(lambda: last_decision(tmp_path, "0.2")["decisions"] > count + 40, "it had served on")
            stop(service, tmp_path)
            apart = rows(tmp_path / "decisions-0.2.jsonl")[-40:]
            assert {(row["connected"], row["reward"]) for row in apart} == {(False, 1)}
            serve_on(address, tmp_path)


def test_its_configs_differ_only_in_the_defaults_that_the_changelog_names(source):
    configs = json.loads(subprocess.check_output([sys.executable, "-c", READ_CONFIGS], cwd=source))
    assert len(configs) == 23
    changed = set()
    for path, before in configs.items():
        after = dict(leaves(json.loads(json.dumps(plain(load_config(source / path))))))
        changed |= {(dotted(key), value) for key, value in leaves(before) if after[key] != value}
    assert changed == {
        ("algorithm.normalize_observations", False),
        ("algorithm.noise_correlation", 0),
        ("evaluation.deterministic", True),
    }


@pytest.fixture
def run_example(source, tmp_path, monkeypatch):
    """Runs an example for fewer steps, and otherwise as it is."""

    def run(name):
        text = (source / f"docs/examples/{name}.py").read_text()
        shorter = re.sub(r"\bsteps=\d+_000", "steps=2048", text).replace("range(200)", "range(3)")
        (tmp_path / "example.py").write_text(shorter)
        runpy.run_path("example.py", run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("name", LAST_WORDS)
def test_its_example_runs(name, run_example, capsys):
    run_example(name)
    assert re.search(LAST_WORDS[name], capsys.readouterr().out)


@pytest.mark.parametrize(("tracker", "written"), [("mlflow", "mlruns/**/config.yaml"), ("wandb", "wandb/*/*.wandb")])
def test_its_example_logs_to_a_tracker(tracker, written, run_example, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip(tracker)
    run_example(f"log_to_{tracker}")
    assert list(tmp_path.glob(written))


def test_its_model_for_connect_four_trains(source, tmp_path):
    model = runpy.run_path(source / "docs/examples/connect_four.py")["model"]
    result = tfdist.train(source / "configs/connect-four.yaml", model=model, steps=2048, directory=tmp_path)
    assert (result.steps, result.evaluation.episodes) == (2048, 200)


def test_its_load_balancer_runs(source, tmp_path):
    with Command([sys.executable, source / "docs/examples/load_balancer.py", "--seconds", 20], tmp_path) as example:
        assert "first backend" in example.succeeds()
