"""A `Chief` normalises observations if it is asked to, and keeps the normaliser of a run that it starts from."""

import numpy as np
import pytest
from known_best import OddUnits

import tfdist

PRESSURES = np.float32([[99_500], [103_000]])


def log_ratios(chief, batch):
    return chief.distribution(batch).log_prob(batch.actions) - batch.log_probs


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    """A run's directory, the log-ratios of each batch, and what `gradients` raised."""
    directory, ratios = tmp_path_factory.mktemp("asked") / "run", []
    algorithm = {"normalize_observations": True, "batch_steps": 256}
    with tfdist.Chief(
        env=OddUnits, algorithm=algorithm, workers=0, inference="tensorflow", directory=directory
    ) as chief:
        for variable in chief.trainable_variables:  # away from the near-uniform start
            variable.assign(np.random.default_rng(0).normal(0, 0.3, variable.shape))
        chief.publish()
        for batch in chief.batches(steps=768):
            ratios.append(log_ratios(chief, batch))
            chief.publish()
        with pytest.raises(tfdist.ConfigError) as raised:
            chief.gradients(lambda batch: 0.0, episodes=1)
    return directory, ratios, raised.value


def test_the_working_copy_agrees_with_the_workers_while_the_statistics_move(asked):
    np.testing.assert_allclose(asked[1], 0, atol=1e-3)


def test_the_policy_tells_apart_observations_that_would_saturate_it_raw(asked):
    low, high = tfdist.load_policy(asked[0]).probabilities(PRESSURES)[:, 0]
    assert abs(low - high) > 0.05


def test_gradients_are_refused_by_name(asked):
    assert "gradients() cannot go with algorithm.normalize_observations" in str(asked[2])


def test_after_a_warm_start_the_model_takes_raw_observations(asked, tf):
    with tfdist.Chief(env=OddUnits, warm_start=asked[0], workers=0, inference="tensorflow") as chief:
        next(chief.batches(steps=256))
        chief.publish()
        found = tf.nn.softmax(chief.model(PRESSURES)["logits"])
        assert {id(variable) for variable in chief.model.trainable_variables} == set(map(id, chief.trainable_variables))
    np.testing.assert_allclose(found, tfdist.load_policy(asked[0]).probabilities(PRESSURES), atol=1e-4)
