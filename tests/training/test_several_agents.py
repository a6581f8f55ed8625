"""PettingZoo envs in whole runs."""

import json
import os
import shutil
import signal
from functools import partial

import games
import keras
import numpy as np
import pytest
from in_process import QUICK
from processes import rows, status_of, tfdist_command

import tfdist
from tfdist.cli import main
from tfdist.store.checkpoints import Checkpoint, newest_first

SMALL = {"batch_steps": 256, "unroll_steps": 32}
SELF_PLAY = ["env=games:Nim", "self_play={every_steps: 1024, keep: 3}", "envs=6", "xla=false", "model.hidden=[32]"]
SELF_PLAY += ["algorithm={batch_steps: 512, unroll_steps: 32, learning_rate: 0.005, epochs: 4}"]


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    """Recurrent cats with a central critic, and a dog that learns by DQN."""
    dqn = {"name": "dqn", "learning_starts": 256, "discount": 0.5, "samples_per_insert": 16}
    policies = {
        "cats": {
            "agents": "cat_*",
            "algorithm": {"central_critic": True},
            "model": {"memory": "gru", "memory_size": 8},
        },
        "dog": {"agents": "dog_0", "algorithm": dqn},
    }
    return tfdist.train(
        env="games:Guessing",
        policies=policies,
        algorithm=SMALL | {"learning_rate": 0.01, "epochs": 4, "normalize_observations": True},
        model={"hidden": [16]},
        steps=3072,
        directory=tmp_path_factory.mktemp("teams") / "run",
        **QUICK | {"workers": 1},
    )


def test_each_policy_is_reported_to_have_learned(teams):
    assert teams.evaluation.policy_returns == {"cats": 8, "dog": 8}
    assert teams.steps == 3072
    last = rows(teams.directory / "metrics.jsonl")[-1]
    assert (last["transitions/cats"], last["transitions/dog"], last["episode_length"]) == (512, 256, 8)
    assert {"returns/cats", "returns/dog", "value_loss/cats", "epsilon/dog", "final/clock"} <= last.keys()
    assert rows(teams.directory / "evaluations.jsonl")[-1]["returns/dog"] == 8


def test_each_policy_can_be_used_alone(teams, tmp_path, tf, capsys):
    signs = np.array([[-1], [1]], np.float32)
    assert teams.policies["dog"].act_batch(signs).tolist() == [0, 1]
    assert tfdist.load_policy(teams.directory, policy="cats", best=True).actor().act(np.ones(2)) == 1
    assert tfdist.load_model(teams.directory, policy="dog")(signs)["q_values"].numpy().argmax(-1).tolist() == [0, 1]
    assert "value" not in tfdist.load_model(teams.directory, policy="cats").output
    assert main(["export", str(teams.directory), str(tmp_path / "dog"), "--policy", "dog"]) == 0
    actions = tf.saved_model.load(str(tmp_path / "dog")).signatures["serving_default"](tf.constant(signs))["action"]
    assert actions.numpy().tolist() == [0, 1]
    assert main(["plot", str(teams.directory), "--output", str(tmp_path / "run.png")]) == 0
    assert main(["export", str(teams.directory), str(tmp_path / "which")]) == 2
    assert "name one, as in --policy cats" in capsys.readouterr().err
    for use in (lambda: teams.policy.act(signs[0]), lambda: tfdist.load_policy(teams.directory)):
        with pytest.raises(tfdist.ConfigError, match="has the policies cats, dog"):
            use()
    with pytest.raises(tfdist.ConfigError, match="did you mean 'cats'"):
        tfdist.load_policy(teams.directory, policy="cat")


def test_a_resume_takes_each_policy_only_as_it_was_stored(teams, tmp_path):
    run = shutil.copytree(teams.directory, tmp_path / "run")
    with pytest.raises(tfdist.ConfigError, match=r"the weights of dog would mean .* model\.activation"):
        tfdist.train(run, steps=4000, workers=0, policies={"dog": {"model": {"activation": "gelu"}}})
    before = dict(Checkpoint.read(newest_first(run / "checkpoints")[0]).state)
    result = tfdist.train(run, steps=3328, **QUICK, policies={"cats": {"algorithm": {"learning_rate": 0}}})
    after = Checkpoint.read(newest_first(run / "checkpoints")[0]).state
    assert result.evaluation.policy_returns == {"cats": 8, "dog": 8}
    assert rows(run / "metrics.jsonl")[-1]["replay_size/dog"] > 3328
    np.testing.assert_array_equal(after["cats.central_critic/0"], before["cats.central_critic/0"])


def test_a_loop_of_ones_own_gets_batches_by_name_beside_a_frozen_policy(teams, tmp_path):
    policies = {"left": {"agents": "cat_0"}, "right": {"agents": "cat_1"}}
    policies["dog"] = {"agents": "dog_0", "frozen": teams.directory}
    env, directory = partial(games.Guessing, has_state=True), tmp_path / "run"
    settings = {"algorithm": SMALL | {"central_critic": True}, "workers": 0, "env_threads": True, "max_policy_lag": 1}
    settings |= {"inference": "tensorflow"}
    with tfdist.Chief(env=env, policies=policies, directory=directory, **settings) as chief:
        chief.set_env(prize=2.0)
        for batches in chief.batches(steps=512):
            assert batches.keys() == chief.models.keys() == {"left", "right"}
            left = batches["left"]
            assert (left.global_states.shape, left.rewards.max()) == ((32, 8, 4), 2)
            np.testing.assert_allclose(
                chief.distribution(left, policy="left").log_prob(left.actions), left.log_probs, atol=1e-5
            )
            chief.publish()
        assert len(chief.trainable_variables) == 2 * len(chief.variables_of("left"))
        with pytest.raises(tfdist.ConfigError, match=r"episodes.. cannot go with an env that has several agents"):
            chief.episodes(1)
    signs = np.array([[-1], [1]], np.float32)
    frozen = tfdist.load_policy(directory, policy="dog").values(signs)
    np.testing.assert_array_equal(frozen, teams.policies["dog"].values(signs))


def test_three_algorithms_learn_side_by_side_with_lag(tmp_path):
    def model(observation_space, action_space):
        return keras.Sequential([keras.Input(observation_space.shape), keras.layers.Dense(1)])

    sac = {"name": "sac", "learning_starts": 256, "discount": 0.5, "learning_rate": 0.01, "samples_per_insert": 16}
    policies = {
        "impala": {"agents": "cat_0", "algorithm": {"central_critic": True}, "model": model},
        "a2c": {"agents": "cat_1", "algorithm": {"name": "a2c", "learning_rate": 0.01}},
        "sac": {"agents": "dog_0", "algorithm": sac},
    }
    result = tfdist.train(
        env=partial(games.Guessing, continuous=True, has_state=True),
        policies=policies,
        algorithm=SMALL | {"name": "impala", "learning_rate": 0.1, "discount": 0.5},
        model={"hidden": [16]},
        steps=8192,
        directory=tmp_path / "run",
        **QUICK | {"envs": 6},
    )
    assert result.evaluation.policy_returns == {"impala": 8, "a2c": 8, "sac": 8}


@pytest.mark.parametrize("name", ["parallel_v0:parallel_env", "env_action_mask_obs_v0:env"])
def test_pettingzoos_generated_agents_train(name, tmp_path):
    env = f"pettingzoo.test.example_envs.generated_agents_{name}"
    evaluation = {"episodes": 1, "every_steps": 10**6, "max_episode_steps": 100}
    settings = {**QUICK, "algorithm": SMALL | {"epochs": 1}, "model": {"hidden": [8]}, "evaluation": evaluation}
    result = tfdist.train(env=env, steps=512, directory=tmp_path / "run", **settings)
    assert (result.updates, result.evaluation.episodes) == (2, 1)
    assert rows(tmp_path / "run/metrics.jsonl")[-1]["gradient_norm"] > 0


@pytest.mark.slow
def test_self_play_gives_the_same_weights_on_any_number_of_workers(tmp_path):
    words = [*SELF_PLAY, "steps=4096", "evaluation=false", "max_policy_lag=1", "reproducible=true"]
    with (
        tfdist_command("train", *words, "workers=1", "directory=one", folder=tmp_path) as one,
        tfdist_command("train", *words, "workers=3", "directory=three", folder=tmp_path) as three,
    ):
        one.succeeds(), three.succeeds()
    summaries = [json.loads((tmp_path / name / "summary.json").read_text()) for name in ("one", "three")]
    assert summaries[0]["weights_sha256"] == summaries[1]["weights_sha256"]
    assert status_of(tmp_path / "one")["rating"] == status_of(tmp_path / "three")["rating"] != 1000


def league_of(checkpoint):
    about = json.loads(checkpoint.state["self_play/about"].tobytes())
    return about, [checkpoint.state[f"self_play/{i}"].tobytes() for i in range(len(about["ratings"]))]


@pytest.mark.slow
def test_self_play_survives_killed_processes(tmp_path, capsys):
    run, words = tmp_path / "run", [*SELF_PLAY, "workers=2", "directory=run", "checkpoints.every_steps=512"]
    with tfdist_command("train", *words, "steps=10000000", "evaluation.every_steps=4096", folder=tmp_path) as command:
        command.until(lambda: status_of(run).get("steps", 0) > 4096, "some steps")
        os.kill(next(task["pid"] for task in status_of(run)["tasks"] if task["job"] == "worker"), signal.SIGKILL)
        command.until(lambda: status_of(run)["worker_restarts"], "the worker's restart")
        steps = max(status_of(run)["steps"] + 2048, 20_000)
        command.until(lambda: status_of(run)["steps"] > steps, "more steps")
        command.process.kill()
        command.wait()
    killed = Checkpoint.read(newest_first(run / "checkpoints")[0])
    (before, pool), steps = league_of(killed), killed.about["counters"]["steps"]
    result = tfdist.train(run, steps=steps + 1024, progress=False)
    after, later_pool = league_of(Checkpoint.read(newest_first(run / "checkpoints")[0]))
    assert (later_pool[:2], after["ratings"][:2]) == (pool[1:], before["ratings"][1:])
    assert before["rating"] > 1050
    assert after["rating"] == pytest.approx(before["rating"], abs=100)
    heaps = [{"observation": heap, "action_mask": [1, 1]} for heap in (2, 4, 5)]
    assert result.policy.act_batch(heaps, deterministic=True).tolist() == [1, 0, 1]

    assert Checkpoint.read(run / "checkpoints/best.zip").about["win_rate"] > 0.7
    assert main(["status", str(run)]) == main(["evaluate", str(run), "--episodes", "200", "--json"]) == 0
    status, *_, evaluation = capsys.readouterr().out.splitlines()
    assert "| rating 1," in status
    assert "| win rate " in status
    found = json.loads(evaluation)
    assert found["win_rate"] > 0.7
    assert found["win_rate"] + found["loss_rate"] == pytest.approx(1)
    assert {"win_rate/as/first", "win_rate/as/second"} <= found["info"].keys()
    mirror = tfdist.evaluate(run, opponent=run, episodes=60, video=tmp_path / "game.gif")
    assert 0.25 < mirror.win_rate < 0.75
    assert (tmp_path / "game.gif").stat().st_size > 100


def test_check_names_each_policy(capsys):
    env = "mpe2.simple_speaker_listener_v4:parallel_env"
    tfdist.check(env=env, algorithm={"central_critic": True}, model={"hidden": [4]}, **QUICK)
    said = capsys.readouterr().out
    assert "speaker plays speaker_0, with a critic that sees the env's state()" in said
    assert "Model for ppo (listener)" in said


def test_check_names_an_agent_that_never_has_a_turn(capsys):
    def over_at_once():
        game = games.Nim()
        game.largest = 1
        return game

    tfdist.check(env=over_at_once, envs=1, evaluation=False, model={"hidden": [4]}, **QUICK)
    assert "Warning: second never had a turn" in capsys.readouterr().out
