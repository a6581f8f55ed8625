"""What a run reports, returns and exports is true of the env as it is, with nothing set."""

import json
import shutil
import time

import gymnasium
import in_process
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from kuhn import Kuhn
from processes import rows

import tfdist

QUICK = {**in_process.QUICK, "model": {"hidden": [8]}}
SMALL = {"batch_steps": 256, "unroll_steps": 64, "epochs": 4, "learning_rate": 0.02}
LOOK = np.ones(1, np.float32)


class Blind(gymnasium.Env):
    """The base of envs with two actions, whose observation never changes."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return LOOK, {}


class Corridor(Blind):
    """Three cells look alike, and the middle one swaps the controls. So a greedy policy never gets through."""

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        self.luck = np.random.random()  # many envs draw from the global generator
        return super().reset(seed=seed)

    def step(self, action):
        self.cell = max(self.cell + (1 if (action == 1) != (self.cell == 1) else -1), 0)
        self.age += 1
        return LOOK, -10.0, self.cell == 3, self.age == 100, {"luck": self.luck}


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    wrappers = [{"name": "ClipReward", "kwargs": {"min_reward": -1, "max_reward": 1}}]
    directory = tmp_path_factory.mktemp("corridor")
    return tfdist.train(env=Corridor, env_wrappers=wrappers, algorithm=SMALL, steps=1024, directory=directory, **QUICK)


def test_the_first_evaluation_is_of_the_untrained_policy(corridor):
    assert [row["steps"] for row in rows(corridor.directory / "evaluations.jsonl")] == [0, 256, 512, 768, 1024]


def test_every_evaluation_but_the_final_one_plays_the_same_scenarios(corridor):
    *earlier, final = rows(corridor.directory / "evaluations.jsonl")
    assert len({row["info"]["luck"] for row in earlier}) == 1
    assert (final["final"], final["info"]["luck"] == earlier[0]["info"]["luck"]) == (True, False)


def test_the_score_is_taken_beneath_a_wrapper_that_clips_rewards(corridor):
    assert corridor.evaluation.mean_return == pytest.approx(-10 * corridor.evaluation.mean_length)


def test_a_policy_that_is_better_when_it_samples_is_scored_so(corridor):
    assert (corridor.evaluation.deterministic, corridor.evaluation.mean_length < 40) == (False, True)


def test_each_way_to_get_that_policy_samples(corridor):
    stored = [tfdist.load_policy(corridor.directory, best=best) for best in (False, True)]
    for policy in (corridor.policy, corridor.evaluation.policy, *stored):
        assert {int(policy.act(LOOK)) for _ in range(60)} == set(policy.act_batch([LOOK] * 60)) == {0, 1}
        assert len(set(policy.act_batch([LOOK] * 60, deterministic=True))) == 1


def test_evaluate_plays_in_the_runs_mode_beneath_the_wrapper(corridor):
    found = tfdist.evaluate(corridor.directory, env=Corridor)
    assert found.mean_return == pytest.approx(-10 * found.mean_length)
    assert found.mean_length < 40


def test_the_summary_holds_the_fresh_score_with_its_cost(corridor):
    summary = json.loads((corridor.directory / "summary.json").read_text())
    returns = corridor.evaluation.returns
    assert summary["final_return"] == pytest.approx(np.mean(returns))
    assert summary["final_standard_error"] == pytest.approx(np.std(returns, ddof=1) / len(returns) ** 0.5)
    assert summary["evaluation_steps"] > summary["evaluation_episodes"] > 50 + len(returns)


class Lever(Blind):
    """A file says what each action pays, as the env's code would."""

    def __init__(self, path):
        with open(path) as file:
            self.pay = json.load(file)

    def step(self, action):
        return LOOK, self.pay[action], True, False, {}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """A finished run, whose env then comes to pay less, and for the other action."""
    folder = tmp_path_factory.mktemp("lever")
    (folder / "pay.json").write_text("[0, 10]")
    settings = {"env": Lever, "env_kwargs": {"path": str(folder / "pay.json")}, "algorithm": SMALL, **QUICK}
    assert tfdist.train(steps=256, directory=folder / "run", **settings).evaluation.mean_return == 10
    (folder / "pay.json").write_text("[1, 0]")
    return folder / "run"


@pytest.mark.parametrize("steps", [256, 3072], ids=["finished", "trained on"])
def test_no_score_from_an_earlier_env_stands(edited, steps, tmp_path):
    run = shutil.copytree(edited, tmp_path / "run")
    result = tfdist.train(run, env=Lever, steps=steps, progress=False)
    summary = json.loads((run / "summary.json").read_text())
    assert max(result.evaluation.mean_return, summary["final_return"], summary["best_return"]) <= 1
    assert steps == 256 or tfdist.load_policy(run, best=True).act(LOOK) == 0


class Mortgage(Blind):
    """It pays until step 10,000, and then sends the bill."""

    def step(self, action):
        self.age += 1
        return LOOK, 0.01 if self.age <= 10_000 else -180.0, self.age > 10_000, False, {}


def test_the_cap_follows_the_episodes_that_training_has_seen(tmp_path):
    algorithm = {"batch_steps": 10_240, "unroll_steps": 10_240, "epochs": 1, "minibatch_steps": 10_240}
    evaluation = {"episodes": 1, "deterministic": True}
    settings = {**QUICK, "inference": "auto", "algorithm": algorithm, "evaluation": evaluation, "baseline": False}
    result = tfdist.train(env=Mortgage, envs=1, steps=10_240, directory=tmp_path, **settings)
    assert [row["capped_episodes"] for row in rows(tmp_path / "evaluations.jsonl")] == [1, 0]
    assert result.evaluation.mean_return == json.loads((tmp_path / "summary.json").read_text())["best_return"]
    assert result.evaluation.mean_return == pytest.approx(-80)


class SlowSimulator(Blind):
    def step(self, action):
        time.sleep(0.004)
        self.age += 1
        return LOOK, 1.0, self.age == 20, False, {}


def test_a_slow_simulator_is_evaluated_less_often(tmp_path):
    algorithm = {"batch_steps": 128, "unroll_steps": 128, "epochs": 1}
    tfdist.train(env=SlowSimulator, envs=1, algorithm=algorithm, steps=768, baseline=False, directory=tmp_path, **QUICK)
    evaluated = [row["steps"] for row in rows(tmp_path / "evaluations.jsonl")]
    assert evaluated in ([0, 768], [0, 128, 768]), "it is known to be slow after a second of stepping"


def test_a_log_that_the_policy_has_learned_from_cannot_score_it_under_another_name(tmp_path):
    generator = np.random.default_rng(0)
    columns = {name: generator.integers(2, size=600) for name in ("observation", "action", "reward")}
    log = pd.DataFrame({**columns, "probability": 0.5})
    log[:300].to_csv(tmp_path / "march.csv", index=False)
    algorithm = {"name": "bc", "batch_steps": 64}
    run = tfdist.train(data=tmp_path / "march.csv", algorithm=algorithm, steps=64, directory=tmp_path / "run", **QUICK)
    log.to_parquet(tmp_path / "spring.parquet")
    with pytest.raises(tfdist.ConfigError, match="has learned from decisions in it"):
        tfdist.evaluate(run.directory, data=tmp_path / "spring.parquet")
    log[300:].to_csv(tmp_path / "march.csv", index=False)
    assert tfdist.evaluate(run.directory, data=tmp_path / "march.csv").decisions == 300


@pytest.fixture(scope="module")
def poker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("poker")
    settings = {**QUICK, "inference": "auto", "algorithm": {"batch_steps": 512, "unroll_steps": 64, "epochs": 1}}
    return tfdist.train(env=Kuhn, self_play=True, steps=512, directory=directory, **settings)


def test_self_play_samples(poker):
    assert set(poker.policy.act_batch(np.zeros((200, 7), np.float32))) == {0, 1}


def test_self_play_keeps_its_strategy_mixed_by_an_entropy_bonus(poker):
    assert "entropy_weight: 0.15" in (poker.directory / "config.yaml").read_text()


def test_self_play_is_scored_on_hundreds_of_short_games(poker):
    assert min(row["episodes"] for row in rows(poker.directory / "evaluations.jsonl")) > 300


class Coin(Blind):
    """An episode has one step. Whatever the action, its reward has a mean of 0 and a standard deviation of 1."""

    def step(self, action):
        return LOOK, self.np_random.normal(), True, False, {}


@pytest.mark.parametrize(("goal", "steps"), [(0.05, 4000), (-1, 100)])
def test_with_no_evaluation_only_a_goal_below_the_true_mean_stops_the_run(goal, steps):
    with tfdist.Chief(env=Coin, stop_at_return=goal, workers=0, inference="tensorflow") as chief:
        list(chief.batches(steps=4000, batch_steps=50, unroll_steps=10))
    assert chief.steps == steps
