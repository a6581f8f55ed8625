"""Observations reach the network at a usable scale and shape."""

import time

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from in_process import Training

from tfdist.core.quiet import import_tensorflow
from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint

tf = import_tensorflow()
import keras  # noqa: E402

from tfdist.policy.network import Network  # noqa: E402

QUICK = {"batch_steps": 128, "unroll_steps": 16, "discount": 0, "learning_rate": 0.02}
NORMALIZED = {**QUICK, "normalize_observations": True}
TINY = {"hidden": [8]}


def network_for(space, **blueprint):
    return Network(Blueprint(Spaces(space, Discrete(2)), **blueprint))


def cued(space, observations):
    return toys.Cued(space, observations, Discrete(2), [0, 1])


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "kernel"),
    [
        (pixels(4, 40, 48, 3), (8, 8, 12, 32)),
        (pixels(4, 3, 40, 48), (8, 8, 12, 32)),
        (pixels(40, 40, 3, 2), (8, 8, 6, 32)),
        (pixels(4, 40, 40, 1), (8, 8, 4, 32)),
        (pixels(16, 7, 7, 3), (3, 3, 48, 16)),
        (Box(0, 1, (4, 40, 40, 3)), (8, 8, 12, 32)),
        (Box(0, 255, (40, 40)), (8, 8, 1, 32)),
        (Box(0, 1, (10, 10, 4), bool), (3, 3, 4, 16)),
        (Box(-np.inf, np.inf, (4, 5, 5)), (100, 64)),
        (Box(-np.inf, np.inf, (40, 40)), (1600, 64)),
    ],
    ids=str,
)
def test_only_an_image_gets_a_cnn_with_time_among_its_channels(space, kernel):
    assert network_for(space).variables[0].shape == kernel


def test_stacked_frames_reach_the_cnn_as_the_same_picture_in_any_layout():
    frames = np.random.default_rng(0).integers(256, size=(2, 4, 16, 18, 3), dtype=np.uint8)
    layouts = [frames.transpose(0, 2, 3, 1, 4).reshape(2, 16, 18, 12), frames, frames.transpose(0, 1, 4, 2, 3)]
    expected, *others = (
        network_for(Box(0, 255, x.shape[1:], x.dtype))(x).parameters[0]["logits"]
        for x in [*layouts, np.float32(frames)]
    )
    np.testing.assert_allclose(others, [expected] * 3, atol=1e-6)


def test_everything_but_flags_or_large_images_is_normalised():
    generator = np.random.default_rng(0)
    space = Dict(
        count=Box(0, 10**6, (2,), np.int64),
        grid=pixels(7, 7, 3),
        tiny=Box(-1, 1, ()),
        flags=Box(0, 1, (2,), np.int8),
        photo=pixels(36, 36),
    )
    seen = {
        "count": generator.integers(10**6, size=(200, 2)),
        "grid": generator.integers(11, size=(200, 7, 7, 3), dtype=np.uint8),
        "tiny": np.float32(generator.normal(size=200) * 1e-9),
        "flags": generator.integers(2, size=(200, 2), dtype=np.int8),
        "photo": generator.integers(256, size=(200, 36, 36), dtype=np.uint8),
    }
    warnings = []
    network = network_for(space, normalize_observations=True, warn=warnings.append)
    network.normalizer.update(seen)
    scaled = network.normalizer({key: tf.constant(value) for key, value in seen.items()})
    for key in ("count", "grid", "tiny"):
        np.testing.assert_allclose(np.mean(scaled[key], 0), 0, atol=1e-4)
        np.testing.assert_allclose(np.std(scaled[key], 0), 1, atol=1e-4)
    for key in ("flags", "photo"):
        np.testing.assert_array_equal(scaled[key], seen[key])
    assert warnings == []
    np.testing.assert_array_equal(network.model.encoder(scaled)[:, :2], scaled["count"])


@pytest.mark.parametrize(("dtype", "values"), [(np.int64, [50_000, 50_002]), (np.float32, [1e-8, 2e-8])])
def test_a2c_learns_from_features_of_extreme_sizes_once_they_are_normalised(dtype, values):
    env = cued(Box(0, 10**6, (1,), dtype), np.array(values, dtype)[:, None])
    assert Training(env, algorithm={**NORMALIZED, "name": "a2c"}, model=TINY).train(15).mean_return() == 0


def test_integers_that_a_model_reads_as_indices_are_not_normalised():
    inputs = {name: keras.Input((1,), name=name) for name in ("word", "count")}
    parts = [keras.layers.Flatten()(keras.layers.Embedding(10, 2)(inputs["word"])), inputs["count"]]
    model = keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Concatenate()(parts)))
    space = Dict({key: Box(0, 9, (1,), np.int64) for key in inputs})
    normalizer = network_for(space, model=model, normalize_observations=True).normalizer
    seen = dict.fromkeys(inputs, np.arange(10)[:, None])
    normalizer.update(seen)
    scaled = normalizer(seen)
    np.testing.assert_array_equal(scaled["word"], seen["word"])
    assert np.std(scaled["count"]) == pytest.approx(1, abs=1e-4)


def test_normalising_what_an_own_model_cannot_have_normalised_gets_a_warning():
    model = keras.Sequential([keras.layers.Embedding(3, 2)])
    warnings = []
    network_for(Discrete(3), model=model, normalize_observations=True, warn=warnings.append)
    (warning,) = warnings
    assert "normalize_observations has no effect" in warning


def test_a_choice_needs_no_normaliser_in_the_default_network():
    assert Training(cued(Discrete(3), [0, 1]), algorithm=NORMALIZED, model=TINY).warnings == []


def warnings_after(space, observations, **blueprint):
    warnings = []
    network = network_for(space, **blueprint, warn=warnings.append)
    for batch in np.split(observations, 4):
        network.normalizer.update(batch)
    return warnings


@pytest.mark.parametrize(
    ("offset", "size", "normalize", "fix"),
    [
        (0, 1e4, False, "normalize_observations=true"),
        (0, 1e-5, False, "normalize_observations=true"),
        (5, 1e-4, False, "normalize_observations=true"),
        (1.7e9, 1, False, "Subtract the offset"),
        (1.7e9, 1, True, "Subtract the offset"),
        (0, 1e-15, True, "Rescale it"),
    ],
)
def test_a_feature_of_an_unusable_size_gets_one_warning_with_its_fix(offset, size, normalize, fix):
    values = np.random.default_rng(0).uniform(-1, 1, (1024, 4)) * [1, size, 0, 0] + [0, offset, 0, 0.3]
    space = Box(-np.inf, np.inf, (4,), np.float64)
    (warning,) = warnings_after(space, np.float32(values), normalize_observations=normalize)
    assert "observation[1] " in warning
    assert "more" not in warning
    assert fix in warning


def test_only_small_codes_get_a_warning_for_being_divided_by_255():
    images = np.random.default_rng(0).integers(256, size=(64, 7, 7, 3), dtype=np.uint8)
    assert warnings_after(pixels(7, 7, 3), images) == []
    (warning,) = warnings_after(pixels(7, 7, 3), images % 11)
    assert "divided by its upper bound of 255. Set algorithm.normalize_observations" in warning


def test_a_model_that_rescales_its_input_gets_no_warning_of_its_size():
    model = keras.Sequential([keras.layers.Rescaling(1e-4), keras.layers.Dense(2)])
    assert warnings_after(Box(0, 1e4, (1,)), np.linspace(0, 1e4, 512, dtype=np.float32)[:, None], model=model) == []


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_the_size_of_features_is_checked_under_each_kind_of_algorithm(name):
    env = cued(Dict(price=Box(0, 1e6, (1,))), [{"price": [1e3]}, {"price": [3e3]}])
    settings = {**QUICK, "name": name, "normalize_observations": False}
    (warning,) = Training(env, algorithm=settings, model={"hidden": []}).train(3).warnings
    assert "observation['price'][0] has a size of about" in warning


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_the_classic_envs_get_no_warning_even_from_short_unrolls(name):
    envs = gymnasium.make_vec(name, 16)
    envs.action_space.seed(0)
    seen = [envs.reset(seed=0)[0], *(envs.step(envs.action_space.sample())[0] for _ in range(63))]
    assert warnings_after(envs.single_observation_space, np.array(seen)) == []


@pytest.mark.parametrize("as_tensor", [False, True], ids=["chief", "worker"])
@pytest.mark.parametrize("at", [0, 2])
def test_one_huge_observation_leaves_the_normaliser_alone(at, as_tensor):
    normalizer = network_for(Box(-np.inf, np.inf, (2,)), normalize_observations=True).normalizer
    batches = np.float32(np.random.default_rng(0).normal(3, 2, (4, 128, 2)))
    batches[at, 7] = [1e9, -1e30]
    for batch in batches:
        moments = tf.function(normalizer.moments, autograph=False)(batch) if as_tensor else normalizer.moments(batch)
        normalizer.merge(128, [np.asarray(moment) for moment in moments])
    np.testing.assert_allclose([normalizer.variables[1], normalizer.variables[2]], [[3, 3], [4, 4]], rtol=0.2)


def test_a_choice_among_100000_is_learned_without_a_row_of_that_width():
    space = Discrete(100_000, start=5)
    run = Training(cued(space, [5, 100_004]), algorithm={**QUICK, "name": "impala"}, model=TINY)
    assert run.network.model.encoder(tf.constant([5])).shape[1] < 100
    assert run.train(10).mean_return() == 0


def test_many_small_choices_are_one_hot_as_gymnasium_flattens_them():
    space = MultiDiscrete([[2, 3], [5, 1]] * 300, start=[[0, -1], [4, 0]] * 300, seed=0)
    sample = space.sample()
    encoded = network_for(space).model.encoder(tf.constant(sample[None]))
    np.testing.assert_array_equal(encoded[0], gymnasium.spaces.flatten(space, sample))


@pytest.mark.slow
def test_500_dict_keys_reach_their_first_update_within_a_minute_of_cpu():
    space = Dict({f"key{i}": Discrete(3) if i % 2 else Box(-1, 1, (1,)) for i in range(500)})
    start = time.process_time()
    Training(cued(space, [space.sample()] * 2), algorithm=NORMALIZED, xla=None, inference="auto").train(1)
    assert time.process_time() - start < 60


def test_a_run_of_the_first_release_keeps_the_outputs_of_its_network():
    """The shapes and logits are those that the first release gives."""
    space = Dict(
        a=pixels(2, 6, 6, 3),
        b=pixels(9, 6, 6),
        c=Box(-1, 1, (8, 8, 2)),
        d=Box(0, 99, (2,), np.int64),
        e=Discrete(2000),
        f=Box(-1, 1, ()),
        g=MultiDiscrete([2, 3]),
        h=pixels(2, 6, 7),
    )
    network = network_for(space, normalize_observations=True, revision=1)
    generator = np.random.default_rng(0)
    seen = {key: generator.integers(2, size=(50, *part.shape)).astype(part.dtype) for key, part in space.items()}
    seen |= {"f": seen["f"] * np.float32(1e-4), "b": seen["b"] * np.uint8(200), "h": seen["h"] * np.uint8(200)}
    for variable in network.trainable_variables:
        variable.assign(np.float32(generator.normal(0, 0.1, variable.shape)))
    network.normalizer.update(seen)
    shapes = " ".join(str(list(variable.shape)) for variable in network.variables if len(variable.shape) != 1)
    assert shapes == (
        "[3, 3, 6, 16] [3, 3, 16, 32] [96, 128] [3, 3, 2, 16] [3, 3, 16, 32] [64, 128] [2608, 2] "
        "[] [8, 8, 2] [8, 8, 2] [] [] []"
    )
    np.testing.assert_allclose(
        network(seen).parameters[0]["logits"][:2], [[1.280012, 0.87279], [2.238091, -0.636243]], atol=1e-5
    )
