"""With nothing set, a run uses all of its data, and a user's own model acts as the policy does."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import toys
from gymnasium.spaces import Box, Discrete
from in_process import QUICK, unroll
from processes import ROOT, rows

import tfdist
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.formats import NETWORK_REVISION
from tfdist.core.spaces import Spaces
from tfdist.policy.mapping import PolicyMapping
from tfdist.store.settings import StoredSettings, load_run_config
from tfdist.training.learner import AlgorithmLearner
from tfdist.training.setup import with_training_defaults

DECISIONS = 220_000


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Its masks allow every action, as those of a live agent's record do."""
    cues = np.random.default_rng(0).uniform(0, 1, DECISIONS)
    columns = {"observation": cues, "action": (cues > 0.5) * 1, "reward": 1.0}
    path = tmp_path_factory.mktemp("data") / "log.parquet"
    pd.DataFrame(columns).to_parquet(path)
    pd.DataFrame({**columns, "action_mask_0": 1, "action_mask_1": 1}).to_parquet(path.with_name("masked.parquet"))
    return path


def algorithm_for(config, observation_space, revision=NETWORK_REVISION):
    mapping = PolicyMapping.of(config, EnvSpaces.of_one(Spaces(observation_space, Discrete(2))))
    (algorithm,) = AlgorithmLearner(config, mapping, {}, revision, print).algorithms.values()
    return algorithm


def own_model():
    import keras

    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])


@pytest.fixture(scope="module")
def cloned(tf, table):
    model = own_model()
    algorithm = {"name": "bc", "samples_per_insert": 0.25, "batch_steps": 16_384, "learning_rate": 0.05}
    data = table.with_name("masked.parquet")
    result = tfdist.train(data=data, model=model, algorithm=algorithm, directory=table.with_name("run"), **QUICK)
    return SimpleNamespace(model=model, result=result)


def test_bc_reads_every_row_of_a_large_table(cloned):
    assert cloned.result.steps >= DECISIONS


def test_the_instance_that_bc_trained_acts_as_the_policy_does(cloned):
    cues = np.linspace(0, 1, 50, dtype=np.float32)[:, None]
    actions = cloned.result.policy.act_batch(cues, masks=np.ones((50, 2)))
    np.testing.assert_array_equal(np.argmax(cloned.model(cues), -1), actions)
    assert np.mean(actions == (cues[:, 0] > 0.5)) > 0.9


def test_a_policy_needs_no_mask_if_its_data_forbade_no_action(cloned):
    assert cloned.result.policy.act([0.9]) == 1


def test_a_policy_needs_a_mask_if_its_data_forbade_an_action(tmp_path):
    (tmp_path / "log.csv").write_text("observation,action,action_mask_0,action_mask_1\n0.5,0,1,0\n0.7,1,1,1\n")
    algorithm = {"name": "bc", "batch_steps": 16}
    result = tfdist.train(data=tmp_path / "log.csv", algorithm=algorithm, steps=16, directory=tmp_path / "run", **QUICK)
    with pytest.raises(tfdist.ConfigError, match="trained with action masks"):
        result.policy.act([0.5])


def test_dqn_starts_with_all_of_a_large_table_in_its_replay(table, tmp_path):
    settings = {"steps": 16, "evaluation": False, "model": {"hidden": [4]}, **QUICK}
    algorithm = {"name": "dqn", "batch_steps": 16}
    tfdist.train(env=toys.Match, data=table, algorithm=algorithm, directory=tmp_path, **settings)
    assert rows(tmp_path / "metrics.jsonl")[-1]["replay_size"] > 2 * DECISIONS


def test_data_that_the_replay_cannot_hold_in_memory_is_refused(tf, table):
    config = with_training_defaults(tfdist.Config(env=toys.Match, data=table, algorithm="dqn", model={"hidden": [1]}))
    with pytest.raises(tfdist.ConfigError, match=r"a replay of 540,000 steps.*all of `data`"):
        algorithm_for(config, Box(0, 1, (2**22,)))


def test_a_stored_run_that_normalised_its_own_model_goes_on_doing_so(table, tmp_path):
    algorithm = {"name": "bc", "normalize_observations": True}  # as 0.2 stored it
    StoredSettings.of(tfdist.Config(data=table, algorithm=algorithm, model="my:model", steps=9), []).write(tmp_path)
    (tmp_path / "run.json").write_text("{}")
    assert with_training_defaults(load_run_config(tmp_path)).algorithm.normalize_observations


def iql_on(offset, revision=NETWORK_REVISION):
    """Returns an algorithm whose model removes this offset, and a batch of observations that have it."""
    import keras

    algorithm = {
        "name": "iql",
        "batch_steps": 32,
        "learning_starts": 0,
        "minibatch_steps": 64,
        "normalize_observations": False,
    }

    def model():  # a factory, so that the run's seed gives its weights
        return keras.Sequential([keras.Input((1,)), keras.layers.Rescaling(1, -offset), keras.layers.Dense(2)])

    config = tfdist.Config(data="unread.csv", algorithm=algorithm, model=model, steps=32, xla=False)
    iql = algorithm_for(config, toys.Match.observation_space, revision)
    batch = unroll(toys.Match, 32)  # the same steps, whatever the model
    batch = replace(batch, observations=batch.observations + offset, next_observations=batch.next_observations + offset)
    return iql, batch


def test_iqls_critics_ignore_the_offset_that_an_own_model_removes_inside_itself(tf):
    losses = [iql.update(batch, 0)["critic_loss"] for iql, batch in map(iql_on, (0, 1000))]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_stored_critics_that_learned_from_raw_observations_go_on_doing_so(tf):
    iql, batch = iql_on(1000, revision=2)
    assert iql.update(batch, 0)["critic_loss"] > 10


def test_a_run_of_release_0_2_goes_on_learning_from_its_table_as_it_did(tmp_path, monkeypatch):
    """That release passed over a `done` column, and trained critics even where decisions stand alone."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/released/release-0.2/iql", "iql")
    pd.read_csv(ROOT / "tests/released/release-0.2/decisions.csv").assign(done=False).to_csv("decisions.csv")
    for steps in (96, 128):
        tfdist.train("iql", steps=steps, **QUICK)
    assert (tmp_path / "iql/logs/chief.log").read_text().count("decisions that stand alone") == 2
    assert "critic_loss" in rows(tmp_path / "iql/metrics.jsonl")[-1]


def test_a_run_of_release_0_2_may_go_on_observing_its_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/released/release-0.2/bc", "bc")
    table = pd.read_csv(ROOT / "tests/released/release-0.2/decisions.csv")
    table.to_csv("decisions.csv")
    data = {"path": "decisions.csv", "columns": {"reward": table.filter(like="obs").columns[0]}}
    assert tfdist.train("bc", steps=96, data=data, **QUICK).steps == 96
