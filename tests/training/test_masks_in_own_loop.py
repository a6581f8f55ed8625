"""A `Chief` gives no log-probabilities that ignore the masks."""

import numpy as np
import pytest
import toys

import tfdist


def test_a_chief_refuses_a_distribution_without_the_envs_masks():
    with tfdist.Chief(env=toys.Recall, workers=0, model={"hidden": [4]}, inference="tensorflow") as chief:
        batch = next(chief.batches(batch_steps=8, unroll_steps=8))
        with pytest.raises(tfdist.ConfigError, match=r"masks=batch\.action_masks"):
            chief.distribution(batch.observations)
        np.testing.assert_allclose(chief.distribution(batch).log_prob(batch.actions), batch.log_probs, atol=1e-5)
