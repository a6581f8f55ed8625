"""The settings for several agents, who plays whom, and self-play's ratings."""

import contextlib

import games
import gymnasium
import numpy as np
import pytest
import toys
from in_process import Training

import tfdist
from tfdist.config.loading import load_config
from tfdist.config.policies import SelfPlaySettings
from tfdist.config.writing import plain, to_yaml
from tfdist.core.events import Episode, Match
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.watchdog import Watchdog
from tfdist.policy.mapping import PolicyMapping
from tfdist.store.migrations import migrate_settings, with_defaults_of_0_2
from tfdist.sweeps.directory import SweepDirectory, read_sweep
from tfdist.sweeps.results import SweepResult
from tfdist.training.self_play import League
from tfdist.training.setup import with_training_defaults

FILE = """
env: games:Guessing
algorithm: {name: ppo, epochs: 3, unroll_steps: 16}
model: {hidden: [8], activation: relu}
policies:
  Big-Cats: {agents: "cat_*", algorithm: {Learning_Rate: 1e-4}, model: {hidden: [32]}}
  dog: {agents: [dog_0], algorithm: dqn}
"""


def mapping_of(env=games.Guessing, **settings):
    config = tfdist.Config(env=env, **settings)
    count = len(env) if isinstance(env, list) else 1
    pool = open_pool(EnvFactory.for_training(config).resolved(), range(count), range(count), Watchdog(), print)
    return PolicyMapping.of(config, pool.env_spaces)


def test_a_policys_settings_stay_merged_over_the_top_level_once_stored(tmp_path):
    (tmp_path / "run.yaml").write_text(FILE)
    given = load_config(
        tmp_path / "run.yaml", ["policies.Big-Cats.algorithm.clip=0.1", "policies.dog.algorithm.n_steps=2"]
    )
    (tmp_path / "stored.yaml").write_text(to_yaml(plain(given)))
    for config in (given, load_config(tmp_path / "stored.yaml"), load_config(given)):
        cats, dog = config.of_policy("Big-Cats"), config.of_policy("dog")
        assert (cats.algorithm.epochs, cats.algorithm.learning_rate.start, cats.algorithm.clip.start) == (3, 1e-4, 0.1)
        assert (cats.model.hidden, cats.model.activation, dog.model.hidden) == ((32,), "relu", (8,))
        assert (dog.algorithm.name, dog.algorithm.n_steps, dog.algorithm.unroll_steps) == ("dqn", 2, 16)
    later = load_config(tmp_path / "stored.yaml", ["algorithm.epochs=7"])
    assert later.of_policy("Big-Cats").algorithm.epochs == 7


def dog_with(algorithm, **settings):
    """A config that has been read twice, as `tfdist.train(tfdist.Config(...))` does."""
    return load_config(tfdist.Config(env="X", policies={"dog": {"algorithm": algorithm}}), keywords=settings)


def trained_as(config):
    return with_training_defaults(config).of_policy("dog").algorithm


@pytest.mark.parametrize(
    ("algorithm", "settings", "key", "expected"),
    [
        ("crossq", {"steps": 8000}, "learning_starts", 800),
        ("crossq", {"steps": 8000, "warm_start": "earlier"}, "learning_starts", 200),
        ({"name": "crossq", "learning_starts": 200}, {"steps": 8000}, "learning_starts", 200),
        ("sac", {}, "learning_starts", 10_000),
        ("impala", {"self_play": True}, "entropy_weight", 0.15),
        ("dqn", {"choose": "jobs"}, "n_steps", 3),
    ],
)
def test_a_policys_own_algorithm_has_the_defaults_that_a_runs_would(algorithm, settings, key, expected):
    assert plain(trained_as(dog_with(algorithm, **settings)))[key] == expected


@pytest.mark.parametrize("algorithm", ["crossq", "ppo"])
def test_a_policy_resumes_with_the_algorithm_that_it_had(algorithm):
    first = with_training_defaults(dog_with(algorithm, steps=8000))
    longer = load_config(migrate_settings(plain(first)), ["steps=50_000"])
    assert plain(trained_as(longer)) == plain(first.of_policy("dog").algorithm)


def test_a_sweep_stores_the_defaults_of_a_policys_own_algorithm(tmp_path):
    with contextlib.closing(SweepDirectory(tmp_path, dog_with("crossq", sweep={"seeds": 2}), 0, print)) as directory:
        directory.write(
            SweepResult(directory=tmp_path, best_trial=None, trials=[], seeds=[], score=None, low=None, high=None)
        )
    assert read_sweep(tmp_path).config["policies"]["dog"]["algorithm"]["policy_delay"] == 3


def test_a_policys_crossq_starts_learning_as_it_did_in_a_sweep_of_0_2():
    assert trained_as(with_defaults_of_0_2(dog_with("crossq", steps=8000), is_trial=True)).learning_starts == 200


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("policies.dog.agent=x", "policies.dog.agent: unknown key; did you mean 'agents'"),
        ("policies.Big-Cats.algorithm.epoch=1", "Big-Cats.algorithm.epoch: unknown key; did you mean 'epochs'"),
        ("policies.dog.algorithm.epochs=1", "dqn cannot use it"),
        ("policies.dog.model.hiden=1", "did you mean 'hidden'"),
        ("policies.dog.algorithm.batch_steps=64", "set batch_steps in the top-level algorithm"),
        ("policies.dog.frozen=runs/old", "takes no algorithm or model"),
        ("policies={a/b: {}}", "may hold only letters"),
        ("policies=[a, b]", "expected policies by name"),
        ("self_play.kep=3", "did you mean 'keep'"),
        ("self_play.past_share=2", "self_play.past_share"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, word, message):
    (tmp_path / "run.yaml").write_text(FILE)
    with pytest.raises(tfdist.ConfigError, match=message):
        load_config(tmp_path / "run.yaml", [word])


def test_agents_with_the_same_spaces_share_a_policy():
    def policy_by_agent(*env):
        mapping = mapping_of(*env)
        return {agent: mapping.policy_of(agent, mapping.env.spaces_of(agent)) for agent in mapping.env.agents}

    assert policy_by_agent() == {"cat_0": "cat", "cat_1": "cat", "dog_0": "dog"}
    assert policy_by_agent(games.Nim) == {"first": "policy", "second": "policy"}
    assert policy_by_agent("classic/tictactoe-v3") == {"player_1": "policy", "player_2": "policy"}


CATS, DOG = {"agents": "cat_*"}, {"agents": "dog_*"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policies": {"cats": CATS}}, "none covers the agent dog_0"),
        ({"policies": {"cats": CATS, "dog": DOG, "one": {"agents": "*_1"}}}, "cats and one both cover the agent cat_1"),
        ({"policies": {"all": {}}}, "policies.all: its agents' spaces differ. cat_0 has .* but dog_0 has"),
        ({"policies": {"cats": CATS, "dog": {"agents": "dgo*"}}}, "no agent matches dgo.*The env has cat_0, cat_1"),
        ({"policies": {"cats": CATS, "dog": DOG | {"frozen": "x"}}, "self_play": True}, "only cats learns"),
        ({"algorithm": "a3c"}, "a3c cannot train several agents"),
        ({"algorithm": {"name": "dqn", "hindsight": True}}, "hindsight cannot go with"),
        ({"env_wrappers": ["FlattenObservation"]}, "FlattenObservation is for one agent"),
        ({"env": [games.Guessing, toys.Steady]}, "has one agent, but the first env has several"),
        ({"env": [toys.Steady, games.Guessing]}, "has several agents, but the first env has one"),
        ({"env": [games.Guessing, games.Nim]}, "the envs differ"),
        ({"env": toys.Steady, "self_play": True}, "self_play is for a PettingZoo env"),
        ({"env": toys.Steady, "algorithm": {"central_critic": True}}, "central_critic is for a PettingZoo env"),
        ({"env": toys.Steady, "evaluation": {"opponents": "random"}}, "opponents is for a PettingZoo env"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(tfdist.ConfigError, match=message):
        mapping_of(**settings)


def test_live_agents_take_no_policies():
    space = gymnasium.spaces.Discrete(2)
    with pytest.raises(tfdist.ConfigError, match="policies is for a PettingZoo env"):
        tfdist.Config(observation_space=space, action_space=space, policies={"a": {}})


def test_two_policies_cannot_share_a_model_instance(tf):
    model = tf.keras.Sequential([tf.keras.layers.Dense(2)])
    with pytest.raises(tfdist.ConfigError, match="cat and dog cannot share one instance"):
        Training(games.Guessing, model=model)


def version(number):
    return Snapshot.pack("", number, ["w"], [np.full(2, number, np.float32)])


def played(opponent, outcomes):
    return [Episode(0, 1, 0, match=Match("first", str(opponent), int(outcome))) for outcome in outcomes]


@pytest.mark.parametrize("games_an_update", [4, 2000])
def test_the_rating_settles_where_elos_formula_puts_it(games_an_update):
    league, generator, ratings = League(SelfPlaySettings()), np.random.default_rng(0), []
    league.note_version(version(0), 0)
    for _ in range(2000 if games_an_update < 10 else 40):
        league.note_episodes(played(0, generator.choice([1, 0, -1], games_an_update, p=[0.6, 0.3, 0.1])))
        ratings.append(league.rating)
    assert np.mean(ratings[len(ratings) // 2 :]) == pytest.approx(1000 + 400 * np.log10(0.75 / 0.25), abs=15)


def test_the_pool_of_the_latest_versions_comes_back_from_its_state():
    league, restored = (League(SelfPlaySettings(every_steps=100, keep=3)) for _ in range(2))
    for number in range(10):
        league.note_version(version(number), 50 * number)
        league.note_episodes(played(league.snapshots()[-1].version, [1, 1, 0]))
    restored.load_state(league.state())
    for one in (league, restored):
        one.note_version(version(10), 499)
        one.note_episodes(played(4, [-1]) + played(0, [1]))
    assert [snapshot.weights[0][0] for snapshot in restored.snapshots()] == [4, 6, 8]
    assert restored.rating == league.rating > 1000
