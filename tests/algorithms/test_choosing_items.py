"""Policies that choose an item of a set: what they learn, and how they are loaded and exported."""

import json

import numpy as np
import pytest
from exports import opened
from in_process import QUICK, SEED, SMALL_ENGINE, Training
from set_envs import Backends, Offers, least_connections, regret_on_offers, returns_of, worth_of_offers

import tfdist

BRIEF = {**QUICK, "seed": SEED, "evaluation": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tf):
    """A short run of PPO, on 2 to 4 offers of which the env masks one."""
    algorithm = {"batch_steps": 256, "unroll_steps": 32, "epochs": 4, "learning_rate": 0.005}
    settings = {"env_kwargs": {"masked": True}, "choose": "offers", "algorithm": algorithm, "steps": 3072}
    return tfdist.train(env=Offers, directory=tmp_path_factory.mktemp("offers"), **BRIEF, **settings).directory


@pytest.fixture(scope="module")
def cases():
    """Observations with 2 to 8 offers, and a mask for each."""
    env = Offers(2, 8, masked=True)
    observations, infos = zip(*(env.reset(seed=seed) for seed in range(100)), strict=True)
    return list(observations), [info["action_mask"] for info in infos]


def padded(observations):
    """Pads the offers by hand, as the caller of an export does."""
    offers = {"kind": np.zeros((100, 8), np.int64), "size": np.zeros((100, 8), np.float32)}
    for row, observation in enumerate(observations):
        for column, offer in enumerate(observation["offers"]):
            for key, array in offers.items():
                array[row, column] = offer[key]
    wanted = np.array([observation["wanted"] for observation in observations])
    return {"offers": {"items": offers, "mask": offers["size"] > 0}, "wanted": wanted}


def test_ppo_picks_the_best_legal_item_of_longer_sets_than_it_saw(run, cases):
    policy = tfdist.load_policy(run)
    observations, masks = cases
    actions = [policy.act(observation, mask=mask) for observation, mask in zip(*cases, strict=True)]
    worths = [np.where(mask, worth_of_offers(observation), -np.inf) for observation, mask in zip(*cases, strict=True)]
    assert np.mean([worth.max() - worth[action] for worth, action in zip(worths, actions, strict=True)]) < 0.1
    assert policy.act_batch(observations, masks=masks).tolist() == actions
    assert policy.observation_space["offers"].feature_space == Offers().observation_space["offers"].feature_space


def test_only_legal_items_have_a_probability(run, cases):
    observations, masks = cases
    chances = tfdist.load_policy(run).probabilities(observations, masks=masks)
    for row, mask in zip(chances, masks, strict=True):
        assert row[: len(mask)][mask].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("count", "said"), [(9, "has 9 items, but at most 8 fit"), (0, "is empty")])
def test_a_policy_refuses_a_set_that_it_cannot_choose_from(run, count, said):
    policy = tfdist.load_policy(run)
    observation = Offers(count, count).reset()[0]
    with pytest.raises(tfdist.ConfigError, match=said):
        policy.act(observation, mask=[1] * 8)
    with pytest.raises(tfdist.ConfigError, match=said):
        policy.act_batch([observation], masks=[[1] * 8])


@pytest.mark.parametrize("kind", ["savedmodel", "litert", "onnx"])
def test_an_export_takes_padded_items_with_their_mask(run, cases, kind, tmp_path, tf):
    observations, masks = cases
    batch = padded(observations)
    feed = {f"observation_offers_items_{key}": array for key, array in batch["offers"]["items"].items()}
    feed |= {"observation_offers_mask": batch["offers"]["mask"], "observation_wanted": batch["wanted"]}
    feed["action_mask"] = np.array([np.pad(mask, (0, 8 - len(mask)), constant_values=True) for mask in masks])
    outputs = opened(tfdist.export(run, tmp_path / "out", format=kind), kind, tf)[0](feed)
    policy = tfdist.load_policy(run)
    np.testing.assert_array_equal(outputs["action"], policy.act_batch(observations, masks=masks))
    np.testing.assert_allclose(outputs["probabilities"], policy.probabilities(observations, masks=masks), atol=1e-3)


def test_a_saved_keras_model_never_prefers_padding(run, cases, tmp_path):
    import keras

    tfdist.load_model(run).save(tmp_path / "policy.keras")
    logits = keras.saving.load_model(tmp_path / "policy.keras")(padded(cases[0]))["logits"]
    expected = tfdist.load_policy(run).act_batch(cases[0], masks=np.ones((100, 8)))
    np.testing.assert_array_equal(np.argmax(logits, -1), expected)


def test_a_warm_start_may_have_room_for_more_items(run, tmp_path):
    settings = {"env_kwargs": {"room": 30}, "choose": "offers", "algorithm": {"normalize_observations": True}}
    with tfdist.Chief(env=Offers, warm_start=run, **settings, workers=0, inference="tensorflow") as chief:
        assert regret_on_offers(chief.policy, fewest=30, most=30) < 0.1


def test_dqn_learns_to_choose(tmp_path, tf):
    algorithm = {"name": "dqn", "learning_starts": 256, "minibatch_steps": 64, "samples_per_insert": 8}
    settings = {"algorithm": algorithm, "model": {"hidden": [32]}, "steps": 2560, "directory": tmp_path}
    assert regret_on_offers(tfdist.train(env=Offers, choose="offers", **BRIEF, **settings).policy, most=8) < 0.1


def test_dqn_with_no_value_for_an_empty_set_is_refused():
    with pytest.raises(tfdist.ConfigError, match="dueling"):
        tfdist.Config(env=Offers, choose="offers", algorithm={"name": "dqn", "dueling": False})


def test_ties_between_equal_items_do_not_keep_dqn_from_litert(tf):
    run = Training(Backends, choose="backends", algorithm="dqn", inference=SMALL_ENGINE)
    assert run.batch().actions.max() < 6


def test_iql_improves_on_a_log_of_random_choices(tmp_path, tf):
    env = Offers()
    with (tmp_path / "log.jsonl").open("w") as log:
        for seed in range(1000):
            observation, _ = env.reset(seed=seed)
            action = seed % len(observation["offers"])
            print(json.dumps({"observation": observation, "action": action, "reward": env.step(action)[1]}), file=log)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space, "choose": "offers"}
    algorithm = {"name": "iql", "minibatch_steps": 64, "samples_per_insert": 4, "learning_rate": 0.005}
    settings = {"algorithm": algorithm, "model": {"hidden": [32]}, "steps": 4096, "directory": tmp_path / "run"}
    assert regret_on_offers(tfdist.train(data=tmp_path / "log.jsonl", **spaces, **BRIEF, **settings).policy) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 50_000), ("impala", 100_000), ("dqn", 20_000)])
def test_a_policy_from_a_few_backends_beats_least_connections_on_twenty(algorithm, steps, tmp_path, tf):
    settings = {"algorithm": algorithm, "steps": steps, "seed": SEED, "directory": tmp_path}
    policy = tfdist.train(env=Backends, choose="backends", workers=0, evaluation=False, **settings).policy
    env = Backends(20, 20, requests=500)
    learned, rule = (returns_of(decide, env, range(30)) / -500 for decide in (policy.act, least_connections))
    error = np.std(rule - learned, ddof=1) / 30**0.5
    print(f"{algorithm}: mean latency {learned.mean():.3f} against {rule.mean():.3f}, standard error {error:.3f}")
    assert np.mean(rule - learned) > 2 * error
