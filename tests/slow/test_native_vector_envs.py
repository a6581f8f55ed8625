"""The recipes for EnvPool and Atari, as the docs give them."""

import json
import re
import sys

import pytest
from processes import ROOT, Command, install_beside, tfdist_command

pytestmark = pytest.mark.timeout(1200)

FIRST_OBSERVATIONS = """
import json, envpool, tfdist
def first(**settings):
    with tfdist.Chief("recipe.yaml", workers=2, envs=4, algorithm={}, **settings) as chief:
        return next(chief.batches(batch_steps=4, unroll_steps=1)).observations[0, :, 0].tolist()
def own(num_envs, **options):
    return envpool.make_gymnasium(num_envs=num_envs, **options)
given = {"task_id": "CartPole-v1", "seed": 7}
print("FIRST", json.dumps([first(seed=0), first(seed=0), first(seed=1), first(env_kwargs=given), first(env=own)]))
"""


def recipe(folder, containing):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/envs.md").read_text(), re.S)
    (folder / "recipe.yaml").write_text(next(block for block in blocks if containing in block))
    return "recipe.yaml"


def final_return(folder, *words, env=None):
    with tfdist_command("train", *words, "workers=2", "directory=run", folder=folder, env=env) as train:
        assert "Warning" not in train.succeeds(900)
    return json.loads((folder / "run/evaluations.jsonl").read_text().splitlines()[-1])["mean_return"]


@pytest.fixture(scope="module")
def with_envpool(tmp_path_factory):
    packages = ["envpool", "envpool-assets", "optree", "dm-env", "dm-tree", "attrs", "glfw"]
    return install_beside(tmp_path_factory.mktemp("envpool"), *packages)


def test_envpool_learns_cartpole(tmp_path, with_envpool):
    assert final_return(tmp_path, recipe(tmp_path, "envpool"), "steps=200000", env=with_envpool) > 400


def test_envpools_seeds_differ_between_workers_and_follow_the_runs_seed(tmp_path, with_envpool):
    recipe(tmp_path, "envpool")
    with Command([sys.executable, "-c", FIRST_OBSERVATIONS], tmp_path, with_envpool) as script:
        output = script.succeeds(300)
    first, again, other, given, own = json.loads(output.partition("FIRST")[2].splitlines()[0])
    assert first == again
    assert len({*first, *other, *given}) == 12
    assert own == first
    assert "reset(seed=...) is ignored" not in output


@pytest.mark.parametrize("game", ["Pong", "SpaceInvaders"])
def test_the_atari_recipes_train_and_give_true_scores(tmp_path, game):
    config = ROOT / "configs/pong.yaml" if game == "Pong" else recipe(tmp_path, "{episodic_life: true")
    short = ["steps=1024", "algorithm.batch_steps=1024", "algorithm.epochs=1", "evaluation.episodes=2"]
    score = final_return(tmp_path, config, *short, env=install_beside(tmp_path, "ale-py"))
    assert -21 <= score < -15 if game == "Pong" else score * 2 % 5 == 0  # each invader is worth a multiple of 5


def test_pongs_settings_learn_another_game_from_its_pixels(tmp_path):
    settings = (ROOT / "configs/pong.yaml").read_text()
    (tmp_path / "catch.yaml").write_text(re.sub(r"(?m)^(env|env_kwargs|evaluation):.*$", "", settings))
    score = final_return(tmp_path, "catch.yaml", "env=catch:vector", "steps=61440", "evaluation.episodes=100")
    print(score)
    assert score > 0.9  # at random, it is -0.71
