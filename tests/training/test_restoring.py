"""Weights and state go back into the objects that they came from."""

import importlib
import shutil

import numpy as np
import pytest
import toys
from processes import ROOT

from tfdist.store import tracked
from tfdist.training.starting_point import read_warm_start

OBSERVATIONS = np.float32([[-1], [1]])


def normalising_model(keras, mean):
    normalization = keras.layers.Normalization()
    normalization.adapt(np.float32([[mean - 2], [mean + 2]]))
    inner = keras.Sequential([keras.Input((1,)), normalization])
    return keras.Sequential([keras.Input((1,)), inner, keras.layers.Dense(2)])


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_restored_normalization_layer_uses_the_restored_statistics(tf, library):
    from tfdist.core.spaces import Spaces
    from tfdist.policy.blueprint import Blueprint
    from tfdist.policy.network import Network

    keras, spaces = importlib.import_module(library), Spaces(toys.Match.observation_space, toys.Match.action_space)
    trained, in_network, in_track = (normalising_model(keras, mean) for mean in (5, 0, 0))
    weights = Network(Blueprint(spaces, trained)).snapshot("", 0).weights
    tracked.load_weights(Network(Blueprint(spaces, in_network)), weights)
    tracked.restore({"critic": in_track}, tracked.capture({"critic": trained}), [])
    np.testing.assert_allclose(in_network(OBSERVATIONS), trained(OBSERVATIONS))
    np.testing.assert_allclose(in_track(OBSERVATIONS), trained(OBSERVATIONS))


def test_a_layer_that_keeps_its_state_outside_its_weights_is_left_alone(tf):
    import keras

    layer = keras.layers.Discretization(num_bins=2)
    layer.adapt(np.float32([-4, -2, 2, 4]))
    loaded = keras.layers.Discretization.from_config(layer.get_config())
    tracked.refresh_layers(keras.Sequential([loaded]))
    assert loaded.bin_boundaries == layer.bin_boundaries


def test_a_warm_start_from_the_best_policy_gets_the_state_of_its_own_run_only(tmp_path):
    stored = ROOT / "tests/released/format-1"
    for location in ("sac", "sac/checkpoints/best.zip", "sac/checkpoints/step-000000000064.zip"):
        found = read_warm_start(stored / location, print)
        assert (found.state["critics/0"].ndim, found.of_policy().network_revision) == (2, 1)
    shutil.copy(stored / "sac/checkpoints/best.zip", tmp_path)
    assert not read_warm_start(tmp_path / "best.zip", print).state
    shutil.copy(stored / "dqn/checkpoints/step-000000000064.zip", tmp_path)
    assert not read_warm_start(tmp_path / "best.zip", print).state
