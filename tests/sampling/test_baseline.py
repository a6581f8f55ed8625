"""The baseline's players, in real pools and with no network."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from in_process import AlwaysFirst, pool_of
from set_envs import Backends, Offers, least_connections, returns_of

from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.sampling.array_sampler import ArraySampler
from tfdist.sampling.players import RandomPlayer
from tfdist.sampling.sampler import EpisodeRequest, Share

REQUEST = EpisodeRequest(
    snapshot=Snapshot.pack("", 0, [], []), deterministic=True, episodes=6, seed=(0,), is_baseline=True
)


def returns_by(rule, env, count=3, **settings):
    pool = pool_of(env, count, **settings)
    pool.rule = rule
    chunks = ArraySampler(pool, AlwaysFirst(), (), lambda steps: None).play(REQUEST, Share())
    return [episode.total_reward for chunk in chunks for episode in chunk.episodes]


def lean(observation):
    return int(observation[2] > 0)


@pytest.mark.parametrize(
    ("rule", "env", "settings"),
    [(lean, lambda: gymnasium.make("CartPole-v1"), {}), (least_connections, Backends, {"choose": "backends"})],
)
def test_a_rule_scores_what_it_does_in_a_plain_loop(rule, env, settings):
    expected = returns_of(rule, env(), REQUEST.episode_seeds)
    assert returns_by(rule, env, **settings) == pytest.approx(expected, rel=1e-4)


def test_a_rule_never_sees_an_ended_episode_of_a_vector_env():
    def upright_only(observation):
        assert abs(observation[2]) < 0.21
        return 0

    assert len(set(returns_by(upright_only, "CartPole-v1", vector_env=True))) > 1


@pytest.mark.parametrize("rule", [lambda seen, mask=None: mask.argmax(), lambda seen, legal: legal.argmax()])
def test_a_rule_gets_a_flag_for_each_item(rule):
    assert len(returns_by(rule, lambda: Offers(masked=True), choose="offers")) == 6


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (lambda _: 7, "'offers'] has only [234] items"),
        (lambda _, mask: mask.argmin(), "not legal there"),
        (lambda _: 8, "does not fit"),
        (lambda _: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_rule_is_blamed(rule, said):
    with pytest.raises(ConfigError, match=f"(?s)^baseline: .*{said}"):
        returns_by(rule, lambda: Offers(masked=True), choose="offers")


def test_random_episodes_do_not_depend_on_the_number_of_envs():
    assert returns_by(None, "CartPole-v1", 1) == returns_by(None, "CartPole-v1", 4)


def test_random_actions_are_uniform_over_the_legal_ones():
    parts = {"a": Discrete(3, start=5), "b": MultiDiscrete([2, 3]), "c": MultiBinary(1), "d": Box(1, 3, (), int)}
    player = RandomPlayer(Spaces(Discrete(1), Dict(parts | {"e": Box(2, 4, (1,))}), masked=True))
    masks = np.tile(np.array([1, 0, 1, 0, 1, 1, 1, 1], bool), (6000, 1))
    a, b, c, d, e = player.act([masks], None, player.noise(np.random.default_rng(0), 6000, 0)).env_actions
    for values, legal in (
        (a, [5, 7]),
        (b[:, 0], [1]),
        (b[:, 1], [0, 1, 2]),
        (c, [0, 1]),
        (d, [1, 2, 3]),
        (e // 1, [2, 3]),
    ):
        found, counts = np.unique(values, return_counts=True)
        assert (found.tolist(), counts / 6000) == (legal, pytest.approx(1 / len(legal), abs=0.03))
