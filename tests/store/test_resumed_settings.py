"""Which settings a resumed run gets, which changes it refuses, and which settings it says that it does not use."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import ClipReward
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT

import tfdist
from tfdist.cli import main
from tfdist.config.algorithms import PPOSettings
from tfdist.config.loading import load_config
from tfdist.config.resuming import find_changes
from tfdist.config.unused import unused_settings
from tfdist.config.writing import plain
from tfdist.store.directory import OWN_LOOP
from tfdist.store.settings import StoredSettings, load_run_config

RELEASED = ROOT / "tests/released/format-1"
SPACES = {"observation_space": Box(-1, 1, (2,)), "action_space": Discrete(3)}


def stored_run(folder, derived=(), **settings):
    StoredSettings.of(tfdist.Config(**settings), derived).write(folder)
    (folder / "checkpoints").mkdir(exist_ok=True)
    (folder / "checkpoints/step-000000000001.zip").touch()
    return folder


VALUES = {
    "algorithm.learning_rate": ["0.5", "{start: 1, end: 0, steps: 9}", "{start: 2, end: 0, fraction: 0.5}", "null"],
    "algorithm.value_clip": ["0.3", "null"],
    "env_kwargs.length": ["3", "[1, 2]"],
    "env_kwargs.name": ["'1e3'", "'a:b'"],
    "evaluation.episodes": ["3", "4"],
    "checkpoints.keep": ["9", "null"],
    "stop_at_return": ["5", "null"],
    "seed": ["1", "2"],
}
choices = st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in VALUES.items()})


@given(choices, choices, st.booleans())
def test_a_resume_takes_each_learning_setting_as_given_or_else_as_stored(tmp_path_factory, first, second, as_config):
    def words(settings):
        return [f"{key}={value}" for key, value in settings.items()]

    before = load_config({"env": "toys:Match"}, words(first))
    run = stored_run(tmp_path_factory.mktemp("run"), **dict(before))
    found = load_run_config(run if as_config else {"directory": run}, words(second))
    expected = load_config({"env": "toys:Match", "directory": run}, words(first | second))
    assert plain(found) == plain(expected)
    changed = {change.setting.partition(".")[0] for change in find_changes(plain(before), plain(found), plain(found))}
    assert changed == {key for key, value in before if key != "directory" and value != getattr(expected, key)}


def test_machine_settings_come_only_from_a_run_that_is_named_in_place_of_a_config(tmp_path):
    machine = {"workers": 7, "envs_per_worker": 3, "timeouts": {"env": 5}, "security": {"token_file": "token"}}
    cluster = {"chief": "far:1", "ps": "away:1"}
    run = stored_run(tmp_path, ["workers"], env="toys:Match", cluster=cluster, progress=False, seed=4, **machine)
    expected = {"env": "toys:Match", "directory": run, "seed": 4}
    assert plain(load_run_config({"directory": run})) == plain(tfdist.Config(**expected))
    assert plain(load_run_config(run)) == plain(tfdist.Config(**expected, **{**machine, "workers": None}))


def test_a_live_trainer_resumes_at_the_address_that_its_agents_know(tmp_path):
    run = stored_run(tmp_path, **SPACES, cluster={"chief": "trainer:2222"}, envs_per_worker=8)
    config = load_run_config(run)
    assert (config.cluster.chief, unused_settings(config, False)) == (("trainer:2222",), [])


def test_a_loop_of_your_own_in_shadow_is_not_refused_as_ppo(tmp_path):
    run = stored_run(tmp_path, **SPACES, deployment="shadow")
    (run / "run.json").write_text(json.dumps({"algorithm": OWN_LOOP}))
    assert load_run_config(run).deployment.mode == "shadow"
    assert load_run_config({**SPACES, "directory": run}, own_loop=True).deployment.mode == "shadow"
    with pytest.raises(tfdist.ConfigError, match="ppo learns only from its own actions"):
        tfdist.train(run)


def test_one_evaluation_interval_replaces_the_stored_one_of_the_other_kind(tmp_path):
    run = stored_run(tmp_path, env="toys:Match", evaluation={"every_steps": 9, "episodes": 2})
    evaluation = load_run_config(run, ["evaluation.every_episodes=5"]).evaluation
    assert (evaluation.every_steps, evaluation.every_episodes, evaluation.episodes) == (None, 5, 2)
    assert load_run_config(run, ["evaluation=true"]).evaluation.episodes == 2


def test_arguments_that_yaml_cannot_hold_come_back_as_they_were(tmp_path):
    kwargs = {"size": (2, 3), "map": np.eye(2), "file": Path("a"), "limits": {1.5: float("inf")}}
    run = stored_run(tmp_path, env=toys.Match, env_kwargs=kwargs, env_wrappers=[ClipReward])
    config = load_run_config(run)
    assert (repr(config.env_kwargs), config.env) == (repr(kwargs), "toys:Match")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"env": lambda: toys.Match()}, r"env \(.*<lambda>\)"),
        ({"env": toys.Match(3)}, r"env \(toys:Match\)"),
        ({"env": functools.partial(toys.Match, 3)}, r"env \(toys:Match\)"),
        ({"model": lambda: None}, r"model \(.*model=\.\.\."),
        ({"env_kwargs": {"reward": abs}}, r"env_kwargs\.reward \(builtins:abs\)"),
        ({"env_wrappers": [ClipReward, lambda env: env]}, r"env_wrappers\.1\.name"),
    ],
)
def test_an_object_that_is_stored_only_as_a_name_must_be_passed_again(tmp_path, settings, named):
    run = stored_run(tmp_path, **{"env": "toys:Match", **settings})
    with pytest.raises(tfdist.ConfigError, match=named):
        tfdist.train(run)
    assert load_run_config(run, keywords=settings).directory == run


def test_a_run_of_the_first_release_names_the_objects_that_it_lacks(tmp_path):
    run = shutil.copytree(RELEASED / "dqn", tmp_path / "run")
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text.replace("env: CartPole-v1", 'env: "__main__:<lambda>"'))
    with pytest.raises(tfdist.ConfigError, match=r"env \(__main__:<lambda>\)"):
        tfdist.train(run)


def test_a_run_stored_before_a_default_changed_resumes_as_it_was(tmp_path):
    run = shutil.copytree(RELEASED / "ppo", tmp_path / "run")
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text.replace(f"epochs: {PPOSettings().epochs}", "epochs: 77"))
    config = load_run_config({"env": "CartPole-v1", "directory": run})
    assert (config.algorithm.epochs, config.model.memory, config.steps) == (77, "gru", 64)


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("ppo", "model.activation=relu"),
        ("ppo", "model.memory=lstm"),
        ("ppo", "algorithm.normalize_observations=false"),
        ("ppo", "algorithm.normalize_rewards=false"),
        ("dqn", "algorithm.dueling=false"),
        ("dqn", "model.activation=tanh"),
    ],
)
def test_a_change_of_what_the_weights_mean_is_refused_by_name(tmp_path, capsys, name, word):
    run = shutil.copytree(RELEASED / name, tmp_path / "run")
    assert main(["train", str(run), "steps=128", "workers=0", word]) == 2
    assert f"would mean something else after changing {word.partition('=')[0]} from" in capsys.readouterr().err
    assert (run / "config.yaml").read_bytes() == (RELEASED / name / "config.yaml").read_bytes()


@pytest.mark.parametrize("location", ["dqn", "dqn/checkpoints/best.zip"])
def test_a_warm_start_under_another_activation_is_refused(tmp_path, location):
    settings = {"env": "CartPole-v1", "algorithm": "dqn", "model": {"hidden": [4], "activation": "elu"}, "steps": 1}
    with pytest.raises(tfdist.ConfigError, match=r"warm_start: .* model\.activation from relu to elu"):
        tfdist.train(settings, warm_start=RELEASED / location, workers=0, directory=tmp_path)


def test_a_folder_that_is_no_run_or_another_directory_beside_a_run_is_refused(tmp_path, capsys):
    assert main(["train", str(tmp_path)]) == main(["train", str(RELEASED / "ppo"), f"directory={tmp_path}"]) == 2
    error = capsys.readouterr().err
    assert ("holds no run's settings" in error, "resumes where it is" in error) == (True, True)


@pytest.mark.parametrize(
    ("own_loop", "settings", "named"),
    [
        (True, {"algorithm": {"normalize_rewards": True, "batch_steps": 8}}, "algorithm.normalize_rewards is"),
        (True, {"algorithm": {"discount": 0.99}, "xla": True}, "algorithm.discount, xla are"),
        (True, {"algorithm": "dqn"}, "algorithm=dqn is"),
        (True, {"checkpoints": {"keep": 9}}, "checkpoints.keep is"),
        (False, {"worker_processes": 4}, "worker_processes is"),
        (False, {"workers": 4, "cluster": {"worker": "a:1"}}, "workers is"),
        (False, {"model": {"memory_size": 8}}, "model.memory_size is"),
        (False, {**SPACES, "env": None, "workers": 2, "env_wrappers": "ClipReward"}, "workers, env_wrappers are"),
    ],
)
def test_each_setting_that_a_run_does_not_use_is_named(own_loop, settings, named):
    (warning,) = unused_settings(tfdist.Config(**{"env": "toys:Match", **settings}), own_loop)
    assert warning.startswith(f"{named} not used")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_config_has_no_unused_setting_even_once_it_is_stored(path, tmp_path):
    run = stored_run(tmp_path, **dict(load_config(path)) | {"sweep": None})
    assert unused_settings(load_run_config(run), False) == []
    assert json.loads((run / "settings.json").read_text())["python_values"] == []


def test_an_a2c_run_from_before_reward_scaling_resumes_without_it(tmp_path):
    stored = StoredSettings.of(tfdist.Config(env="toys:Match", algorithm="a2c"), [])
    assert stored.values["algorithm"].pop("normalize_rewards")
    stored.write(stored_run(tmp_path, env="toys:Match"))
    for source in (tmp_path, {"directory": tmp_path, "algorithm": "a2c"}):
        assert not load_run_config(source).algorithm.normalize_rewards


def test_a_dqn_run_keeps_the_n_steps_that_was_the_default_when_it_was_stored():
    stored = StoredSettings.read(RELEASED / "dqn").values["algorithm"]["n_steps"]
    assert load_run_config(RELEASED / "dqn").algorithm.n_steps == stored == 3
