"""Where decisions stand alone, `iql` does as well as least squares, and better where the truth is not linear."""

from types import SimpleNamespace

import numpy as np
import pytest
from bandits import click_log, share_of_least_squares_gain
from gymnasium.spaces import Box, Discrete

import tfdist
from tfdist.core.spaces import Spaces


def test_iql_gets_nearly_all_of_least_squares_gain_on_a_click_log(tf, tmp_path):
    log = click_log(0)
    log.table.to_parquet(tmp_path / "clicks.parquet")
    result = tfdist.train(
        data=tmp_path / "clicks.parquet", algorithm="iql", steps=40_000, workers=0, directory=tmp_path / "run"
    )
    assert share_of_least_squares_gain(log, result.policy) >= 0.95


def fitted(observations, actions, rewards, terminated=True):
    from tfdist.algorithms.reward_model import ChoiceModel

    piece = SimpleNamespace(
        observations=observations, actions=actions, rewards=rewards, terminated=np.array(terminated)
    )
    return ChoiceModel.fit(Spaces(Box(-1, 1, (2,)), Discrete(3)), lambda: [piece], 0)


CUES = np.random.default_rng(0).uniform(-1, 1, (2000, 2)).astype(np.float32)


def test_the_model_finds_a_rule_that_is_not_linear(tf):
    best, actions = 1 * (CUES.prod(1) > 0), np.arange(len(CUES)) % 2
    assert np.mean(fitted(CUES, actions, 1.0 * (actions == best)).best_actions(CUES, None, actions) == best) > 0.9


def test_the_model_passes_over_actions_where_the_log_never_takes_them(tf):
    """A line through action 1's rewards would promise most where only action 0 was tried."""
    actions = 1 * (CUES[:, 0] > 0)
    model = fitted(CUES, actions, np.where(actions, 1 - CUES[:, 0], 0.5))
    far = CUES[:, 0] < -0.4
    assert not model.best_actions(CUES[far], None, actions[far]).any()


def test_the_model_takes_no_masked_action(tf):
    actions = np.arange(90) % 3
    masks = np.tile([True, True, False], (90, 1))
    assert set(fitted(CUES[:90], actions, 1.0 * actions).best_actions(CUES[:90], masks, 0 * actions)) == {1}


@pytest.mark.parametrize("terminated", [False, [True, False]])
def test_decisions_with_a_future_get_no_such_model(terminated, tf):
    assert fitted(CUES[:2], np.arange(2), np.ones(2), terminated) is None
