"""Envs whose observation holds a Sequence, as single envs, as a vector env and as agents of a game."""

import gymnasium
import numpy as np
import pytest
from in_process import pool_of, unroll
from set_envs import Backends, Offers

import tfdist


def vector(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([lambda: Backends(requests=3)] * num_envs, autoreset_mode=mode)


def test_the_mask_allows_exactly_the_items():
    batch = unroll(Backends, 4, count=3, choose="backends")
    backends = batch.observations["backends"]
    assert np.array_equal(batch.action_masks, backends["mask"])
    assert np.array_equal(backends["mask"], backends["items"]["speed"] > 0)


def test_an_envs_own_mask_rules_out_items_too():
    pool = pool_of(Offers, 5, choose="offers", env_kwargs={"masked": True})
    observations, masks = pool.spaces.split(pool.frame)
    assert (masks <= observations["offers"]["mask"]).all()
    assert np.array_equal(masks.sum(1), observations["offers"]["mask"].sum(1) - 1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_env_gives_the_same_sets(mode):
    single = unroll(Backends, 7, count=2, choose="backends", env_kwargs={"requests": 3})
    together = unroll(vector, 7, count=2, choose="backends", vector_env=True, env_kwargs={"mode": mode})
    for name in ("observations", "next_observations", "action_masks", "next_action_masks"):
        np.testing.assert_equal(getattr(together, name), getattr(single, name))


@pytest.mark.parametrize(
    ("counts", "said"), [((9, 9), "has 9 items, but at most 8 fit"), ((0, 0), "is empty, but the action must choose")]
)
def test_a_set_that_cannot_be_chosen_from_names_the_env(counts, said):
    with pytest.raises(tfdist.EnvError, match=rf"env 0 .* in reset: observation\['offers'\] {said}"):
        pool_of(lambda: Offers(*counts), choose="offers")
