"""From a table of old decisions to a policy that the gate has promoted, and back to the fallback."""

import json
import shutil
import signal
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from in_process import code_in
from processes import Command, free_address, rows, status_of, tfdist_command, wait_until

import tfdist
from tfdist.cli import main

SPACES = {"observation_space": Box(-1, 1, (1,)), "action_space": Discrete(3)}
QUICK = {"workers": 0, "inference": "tensorflow", "model": {"hidden": [16]}, "xla": False, "progress": False}
CUES = np.float32([[-0.8], [0.8]])


class Cues(gymnasium.Env):
    """The right action is 1 for a cue under 0, and 2 for one over it."""

    observation_space, action_space = SPACES.values()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice(CUES)
        return self.cue, {}

    def step(self, action):
        return self.cue, float(action == 1 + (self.cue[0] > 0)), True, False, {}


def write_log(path, seed):
    """A heuristic that mostly takes action 0, which earns nothing."""
    generator, chances = np.random.default_rng(seed), np.array([0.6, 0.2, 0.2])
    cues, actions = generator.uniform(-1, 1, 3000), generator.choice(3, 3000, p=chances)
    table = {
        "Cue": cues,
        "Action": actions,
        "Reward": 500 * (actions == 1 + (cues > 0)),
        "Probability": chances[actions],
    }
    pd.DataFrame(table).to_csv(path, sep=";", decimal=",", encoding="utf-8-sig")
    return {"path": path, "columns": {"observation": "cue"}}


@pytest.fixture(scope="module")
def improved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    data, algorithm = write_log(folder / "old.csv", 0), {"name": "iql", "learning_rate": 0.01, "samples_per_insert": 16}
    result = tfdist.train(data=data, algorithm=algorithm, steps=8192, directory=folder / "run", **QUICK)
    return SimpleNamespace(result=result, data=data, run=folder / "run", held_out=write_log(folder / "new.csv", 1))


def test_other_rows_show_that_iql_improves_on_a_log(improved, capsys):
    assert improved.result.policy.act_batch(CUES).tolist() == [1, 2]
    words = ["evaluate", str(improved.run), "--data", str(improved.held_out["path"])]
    assert main([*words, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["low"] < found["estimate"] == pytest.approx(490, abs=25)
    assert (found["logged_mean"], found["high"]) == (pytest.approx(100, abs=15), pytest.approx(510, abs=40))
    assert 100 < tfdist.evaluate(improved.run, data=improved.held_out, deterministic=False).estimate < found["high"]
    assert main([*words, "--episodes", "5"]) == 2
    assert "--episodes: with --data nothing is played" in capsys.readouterr().err
    assert main(["plot", str(improved.run)]) == 0
    assert tfdist.load_model(improved.run)(CUES)["logits"].numpy().argmax(1).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("observation,action,reward\n0,1,1", "no probabilities"),
        ("observation,action,reward,probability,stream\n0,1,1,1,a\n0,1,1,1,a", "do not stand alone"),
    ],
)
def test_a_log_that_cannot_score_a_policy_says_why(text, said, improved, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(tfdist.ConfigError, match=f"the log cannot say .*{said}"):
        tfdist.evaluate(improved.run, data=tmp_path / "log.csv")


@pytest.mark.slow
def test_bc_that_is_scored_in_an_env_imitates_the_log_across_a_resume(improved, tmp_path):
    algorithm, evaluation = {"name": "bc", "learning_rate": 0.01}, {"episodes": 2, "every_steps": 10**6}
    settings = {"data": improved.data, "env": Cues, "algorithm": algorithm, "evaluation": evaluation, **QUICK}
    assert tfdist.train(steps=2048, directory=tmp_path, **settings).evaluation.episodes == 2
    result = tfdist.train(tmp_path, env=Cues, steps=8192, evaluation=False, progress=False)
    np.testing.assert_allclose(result.policy.probabilities(CUES), [[0.6, 0.2, 0.2]] * 2, atol=0.07)
    assert (result.updates, result.policy.observation_space) == (4, Cues.observation_space)


def test_a_simulator_run_starts_from_the_offline_policy_with_the_log_in_its_replay(improved, tmp_path):
    algorithm = {"name": "dqn", "batch_steps": 16, "learning_rate": 0}
    settings = {"env": Cues, "algorithm": algorithm, "evaluation": False, **QUICK}
    result = tfdist.train(warm_start=improved.run, data=improved.data, steps=16, directory=tmp_path, **settings)
    assert result.policy.act_batch(CUES).tolist() == [1, 2]
    last = rows(tmp_path / "metrics.jsonl")[-1]
    assert (last["replay_size"], last["gradient_steps"]) == (2 * (3000 + 16), 4)


def serve(agent, count, worth=1):
    """The fallback's action earns 0.5, and the right one `worth`. Returns who decided."""
    versions = []
    for cue in np.resize(CUES, (count, 1)):
        decision = agent.act(cue)
        agent.reward(decision.id, worth * (decision.action == 1 + (cue[0] > 0)) if decision.action else 0.5)
        versions.append(decision.policy_version)
    return versions


def test_a_gated_trainer_takes_a_warm_start_through_its_whole_life(improved, tmp_path, capsys):
    address, port, run = free_address(), free_address().rpartition(":")[2], tmp_path / "run"
    words = ["observation_space={type: Box, low: -1, high: 1, shape: [1]}", "action_space={type: Discrete, n: 3}"]
    words += ["algorithm={name: ppo, batch_steps: 128, unroll_steps: 16, epochs: 1}", "deployment=gated", "xla=false"]
    words += [f"warm_start={improved.run}", f"cluster.chief={address}", f"metrics_port={port}", "directory=run"]
    options = {"fallback": lambda _: 0, "cache": tmp_path / "served.zip", "record": tmp_path / "record"}

    def promoted():
        return agent.stats()["promoted_version"]

    def pin(*flags):
        assert main(["pin", address, *flags]) == 0
        wait_until(lambda: agent.stats()["pinned"] != ("--release" in flags), "the pin")

    with tfdist.Agent(address, **SPACES, **options) as agent:
        with tfdist_command("train", *words, folder=tmp_path) as trainer:
            trainer.until(lambda: agent.stats()["candidate_version"] == 0, "the warm start was the candidate")
            trainer.until(lambda: agent.stats()["policy_version"] is not None, "the learner could take its share")
            assert (serve(agent, 100).count(None), promoted()) == (90, None)
            trainer.until(lambda: serve(agent, 100) and promoted() == 0, "its promotion")
            assert serve(agent, 400).count(0) >= 360
            trainer.until(lambda: serve(agent, 400) and status_of(run).get("updates"), "ppo learned from its share")
            assert main(["status", address]) == 0
            assert "decisions/s" in (said := capsys.readouterr().out)
            assert "gated: version 0 decides" in said
            assert b"tfdist_promotions 1.0" in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
            trainer.process.send_signal(signal.SIGKILL)
            trainer.leaves_nothing()
        wait_until(lambda: not agent.stats()["connected"], "its absence")
        assert set(serve(agent, 100)) == {0}, "with nobody to judge them, there are no trials"
        with tfdist.Agent(address, **SPACES, cache=options["cache"]) as restarted:
            assert (restarted.act([0.5]).probability, restarted.stats()["promoted_version"]) == (1, 0)
        with tfdist_command("train", *words, folder=tmp_path) as trainer:
            trainer.until(lambda: agent.stats()["connected"], "its return")
            assert promoted() == tfdist.load_policy(run).version == 0
            pin("--rollback")
            assert set(serve(agent, 100)) == {None}
            pin("--release"), pin()
            assert set(serve(agent, 100, worth=-1)) == {0}
            pin("--release")
            trainer.until(lambda: serve(agent, 100, worth=-1) and promoted() is None, "its withdrawal")
            assert serve(agent, 100, worth=-1).count(None) >= 88
    assert not options["cache"].exists()
    assert not (run / "checkpoints/promoted.zip").exists()
    assert 0 < pd.read_parquet(options["record"])["explored"].mean() <= 0.05


@pytest.mark.slow
def test_the_docs_take_a_service_from_a_log_to_a_lasting_promotion(improved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(improved.run, "runs/iql")
    Path("march.csv").write_text(improved.data["path"].read_text("utf-8-sig").replace("Cue", "Observation"))
    names = {"tfdist": tfdist, "o": SPACES["observation_space"], "a": SPACES["action_space"], "old_rule": lambda _: 0}
    exec(code_in("docs/stored-data.md", "Agent.local"), names)
    with names["agent"] as agent:
        wait_until(lambda: serve(agent, 100) and agent.stats()["promoted_version"] is not None, agent.stats)
    exec(code_in("docs/stored-data.md", "Agent.local"), names)
    with names["agent"] as agent:
        assert [agent.act(cue).action for cue in CUES] == [1, 2]
        wait_until(lambda: agent.stats()["connected"], "the trainer")
    assert "warm_start is not used" not in Path("runs/live/logs/chief.log").read_text()


SERVICE = """
import itertools, sys, time, tfdist
from gymnasium.spaces import Box, Discrete

with tfdist.Agent(sys.argv[1], observation_space=Box(0, 1e7, (1,)), action_space=Discrete(2), record="record") as agent:
    with open("decided", "a", buffering=1) as log:
        for number in itertools.count(int(sys.argv[2])):
            decision = agent.act([number])
            print(number, decision.id, time.time(), file=log)
            if number % 2:
                agent.reward(decision.id, 1)
            time.sleep(0.002)
"""


def test_all_but_the_last_second_of_a_killed_service_is_trained_on_once(tmp_path):
    address, spaces = free_address(), {"observation_space": Box(0, 1e7, (1,)), "action_space": Discrete(2)}
    settings = {"algorithm": {"name": "dqn", "batch_steps": 1, "unroll_steps": 1}, "deployment": "shadow"}
    trained, kept = [], set()

    def decided():
        return [line.split() for line in (tmp_path / "decided").read_text().split("\n")[:-1]]

    with tfdist.Chief(**spaces, cluster={"chief": address}, **settings) as chief:
        batches = (int(batch.observations[0, 0, 0]) for batch in chief.batches())
        for first in (0, 10**6):
            with Command([sys.executable, "-c", SERVICE, address, str(first)], tmp_path) as service:
                while not trained or trained[-1] < first + 900:
                    trained.append(next(batches))
                service.process.kill()
                service.wait()
            kept |= {
                int(number)
                for number, _, when in decided()
                if int(number) >= first and float(when) < float(decided()[-1][2]) - 1
            }
        with tfdist.Agent(address, **spaces, record=tmp_path / "record") as agent:
            for _, decision, _ in decided():  # a queue may deliver a reward again
                agent.reward(int(decision), 1)
            agent.reward(agent.act([9e6]).id, 1)
            while trained[-1] != 9e6:
                trained.append(next(batches))
            assert agent.act([0]).policy_version is None
    recorded = [int(observation[0]) for observation in pd.read_parquet(tmp_path / "record")["observation"]]
    for numbers in (trained, recorded):
        assert len(numbers) == len(set(numbers))
        assert set(numbers) >= kept > set(range(100))
