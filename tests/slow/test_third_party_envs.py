"""Other people's envs train from the command line, and score what a plain loop over `load_policy` scores."""

import json
import sys

import pytest
from processes import TF_AGENTS, Command, install_beside, tfdist_command

PLAIN_LOOP = """
import json, sys, gymnasium, numpy as np, tfdist
policy, returns = tfdist.load_policy("run"), []
{make}
for seed in json.loads(sys.argv[1]):
    (observation, _), total, ended = env.reset(seed=seed), 0.0, False
    while not ended:
        observation, reward, terminated, truncated, _ = env.step({act})
        total, ended = total + float(np.sum(reward)), bool(np.any(terminated | truncated))
    returns.append(total)
print("RETURNS", json.dumps(returns))
"""
THROUGH_TF_AGENTS = """
from tf_agents.environments import suite_gym
class Env:
    inner = suite_gym.load("CartPole-v1")
    def reset(self, seed):
        self.inner.seed(seed)
        return self.inner.reset().observation, {}
    def step(self, action):
        step = self.inner.step(np.array(action))
        return step.observation, step.reward, step.is_last(), False, {}
env = Env()
"""
SHORT = [
    "workers=2",
    "directory=run",
    "evaluation.episodes=2",
    "evaluation.deterministic=true",
    "evaluation.every_steps=1e6",
]
CASES = {
    "highway-env": (
        ["highway-env", "scipy"],
        ["env=highway_env:highway-fast-v0", "steps=1024", "algorithm.batch_steps=512"],
        'env = gymnasium.make("highway_env:highway-fast-v0")',
    ),
    "minigrid": (
        ["minigrid"],
        [
            *("env=minigrid:MiniGrid-Empty-Random-5x5-v0", "env_wrappers=[minigrid.wrappers:ImgObsWrapper]"),
            *("algorithm.normalize_observations=true", "steps=30000"),
        ],
        "from minigrid.wrappers import ImgObsWrapper\n"
        'env = ImgObsWrapper(gymnasium.make("MiniGrid-Empty-Random-5x5-v0"))',
    ),
    "ale": (
        ["ale-py"],
        [
            *("env=ale_py:ALE/MsPacman-v5", "vector_env=true"),
            *("steps=1024", "algorithm.batch_steps=512", "algorithm.epochs=1"),
        ],
        'env = gymnasium.make_vec("ale_py:ALE/MsPacman-v5", 1, reward_clipping=False)',
    ),
    "tf-agents": (
        TF_AGENTS,
        ["env=tf_agents.environments.suite_gym:load", "env_kwargs.environment_name=CartPole-v1", "steps=8192"],
        THROUGH_TF_AGENTS,
    ),
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", CASES)
def test_it_trains_and_its_evaluation_is_that_of_a_plain_loop(name, tmp_path):
    packages, words, make = CASES[name]
    env = install_beside(tmp_path, *packages)
    env |= {"TF_USE_LEGACY_KERAS": "1"} if name == "tf-agents" else {}
    with tfdist_command("train", *words, *SHORT, folder=tmp_path, env=env) as train:
        assert "changes the returns" not in train.succeeds(900)
    with tfdist_command("evaluate", "run", "--episodes", "3", "--json", folder=tmp_path, env=env) as evaluate:
        scores = json.loads(evaluate.succeeds().splitlines()[-1])

    act = "np.array([policy.act(observation[0])])" if name == "ale" else "policy.act(observation)"
    script = PLAIN_LOOP.format(make=make, act=act)
    with Command([sys.executable, "-c", script, json.dumps(scores["seeds"])], tmp_path, env) as loop:
        returns = json.loads(loop.succeeds().partition("RETURNS")[2].splitlines()[0])
    print(name, returns)
    assert scores["returns"] == pytest.approx(returns)
    assert any(returns)
