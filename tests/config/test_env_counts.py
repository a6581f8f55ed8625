"""`envs` and `reproducible` as settings, and acting that does not depend on the batch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from in_process import QUICK, SMALL_ENGINE, Training

import tfdist
from tfdist.cluster.spec import place, spare_workers
from tfdist.config.loading import load_config
from tfdist.config.merging import merge
from tfdist.policy.engines import Runner
from tfdist.training.setup import with_training_defaults

LIVE = {"observation_space": {"type": "Discrete", "n": 2}, "action_space": {"type": "Discrete", "n": 2}}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"env": "X", "envs": 4, "envs_per_worker": 2}, "set envs or envs_per_worker, not both"),
        ({"env": ["X", "Y"], "envs": 4}, "env lists 2 envs"),
        ({"env": "X", "reproducible": True, "algorithm": "a3c"}, "reproducible: a3c .* use a2c"),
        ({"env": "X", "reproducible": True, "max_policy_lag": 1000}, "its limit is 64"),
        ({**LIVE, "reproducible": True}, "reproducible: live agents"),
        ({"env": "X", "workers": 0, "cluster": {"chief": "localhost:2222"}}, "workers=0 .* `workers` or `cluster`"),
        ({"env": "X", "workers": 0, "cluster": {"worker": []}}, "workers=0 .* `workers` or `cluster`"),
        ({**LIVE, "workers": 0}, "workers=0 .* live agents could not reach"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_by_name(settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        tfdist.Config(**settings)


def test_an_override_of_either_count_replaces_the_other_unless_that_is_an_override_too():
    config = load_config({"env": "X", "envs_per_worker": 2}, ["envs=6"])
    assert (config.envs, config.envs_per_worker) == (6, None)
    assert merge({"envs": 6, "seed": 1}, {"envs_per_worker": 2}, inherited=True) == {"envs_per_worker": 2, "seed": 1}
    with pytest.raises(tfdist.ConfigError, match="not both"):
        load_config({"env": "X"}, ["envs=6", "envs_per_worker=2"])


@given(st.integers(1, 40), st.integers(1, 20))
def test_the_number_of_workers_only_changes_how_the_envs_are_spread(envs, workers):
    config = tfdist.Config(env="X", envs=envs, workers=workers, evaluation=True, max_policy_lag=1)
    placement = place(config)
    counts = [placement.envs[task] for task in placement.tasks("worker")]
    assert (sum(counts), max(counts) - min(counts) <= 1) == (envs, True)
    assert [placement.envs[task] for task in placement.tasks("evaluator")] == [min(envs, 8)]
    assert ("stand idle" in spare_workers(config, workers)) == (workers > envs)


@pytest.mark.parametrize(
    ("settings", "unroll_steps", "unrolls"),
    [
        ({"envs": 8}, 128, 16),
        ({"envs": 64}, 32, 64),
        ({"envs": 100}, 21, 100),
        ({"envs": 512}, 16, 512),
        ({"envs": 64, "model": {"memory": "gru"}}, 128, 64),
        ({"envs": 64, "model": "some:factory"}, 128, 64),
        ({"envs": 64, "policies": {"a": {"agents": "a"}, "b": {"model": {"memory": "gru"}}}}, 128, 64),
        ({"envs": 64, "algorithm": {"unroll_steps": 100}}, 100, 64),
        ({"envs": 64, "algorithm": {"batch_steps": 4096}}, 64, 64),
        ({"envs": 64, "algorithm": {"batch_steps": 512}}, 16, 32),
        ({"envs": 64, "algorithm": {"batch_steps": 512, "unroll_steps": 64}}, 64, 8),
        ({"envs": 64, "algorithm": "sac"}, 16, 64),
        ({"envs_per_worker": 64}, 128, 16),
    ],
)
def test_envs_alone_gives_a_batch_an_unroll_from_each_env(settings, unroll_steps, unrolls):
    config = with_training_defaults(with_training_defaults(tfdist.Config(env="X", **settings)))
    for algorithm in (config.algorithm, config.of_policy("b").algorithm):
        assert (algorithm.unroll_steps, algorithm.unrolls) == (unroll_steps, unrolls)


def test_a_model_instance_keeps_the_long_unroll_only_if_it_has_a_state(tf):
    import keras

    observation, state = keras.Input((4,)), keras.Input((2,), name="state")
    plain = keras.Model(observation, {"logits": keras.layers.Dense(2)(observation)})
    recurrent = keras.Model([observation, state], {"logits": plain.output["logits"], "state": state * 2})
    configs = [with_training_defaults(tfdist.Config(env="X", envs=64, model=model)) for model in (plain, recurrent)]
    assert [config.algorithm.unroll_steps for config in configs] == [32, 128]


def test_a_resumed_run_keeps_its_batches_whatever_its_envs(tmp_path):
    shapes = []
    for envs in (32, 64):
        with tfdist.Chief(QUICK, env="toys:Match", envs=envs, directory=tmp_path) as chief:
            batch = next(chief.batches())
            shapes.append((batch.rewards.shape, len(set(batch.env_indices))))
            chief.publish()
    assert shapes == [((64, 32), 32)] * 2


def test_idle_workers_are_told_the_one_setting_that_would_use_them():
    assert spare_workers(with_training_defaults(tfdist.Config(env="X")), 40).endswith("To use them, set envs=40.")
    assert spare_workers(with_training_defaults(tfdist.Config(env="X", envs=40)), 40) == ""


@pytest.mark.parametrize("engine", sorted({SMALL_ENGINE, "tensorflow"}))
def test_with_fixed_rows_an_envs_outputs_are_the_same_in_any_company(engine):
    run, generator = Training("Pendulum-v1", inference=engine), np.random.default_rng(0)
    observations = generator.normal(size=(30, 3)).astype(np.float32)
    noise = Runner(run.program, 30).noise(generator, 1)[0]

    def outputs(envs):
        runner = Runner(run.program, len(envs), fixed_rows=envs)
        runner.load(run.snapshot())
        decisions = runner.act([observations[envs]], None, noise[envs])
        return np.column_stack([decisions.actions[0], decisions.log_probs])

    together = outputs(list(range(30)))
    for envs in [*([env] for env in range(30)), [0, 8, 16], [5, 6, 7, 8, 29], list(range(8, 16))]:
        np.testing.assert_array_equal(outputs(envs), together[envs])
