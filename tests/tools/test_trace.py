"""A trace is a table from which `data` reads back the very steps that were played."""

import logging

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from in_process import pool_of
from set_envs import Backends, Offers
from stored_policies import NESTED_ACTIONS, NESTED_OBSERVATIONS, RandomEnv

import tfdist
from tfdist.core.experience import take_columns
from tfdist.offline.source import stored_pieces
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.sampler import SamplingOptions
from tfdist.tools.trace import keep_episode, write_trace


def short(observation_space, action_space, masked=False):
    return lambda: gymnasium.wrappers.TimeLimit(RandomEnv(observation_space, action_space, masked), 4)


ENVS = {
    "plain": ("CartPole-v1", {}),
    "nested": (short(NESTED_OBSERVATIONS, NESTED_ACTIONS, masked=True), {}),
    "picture": (short(Box(0, 255, (20, 20, 3), np.uint8), Box(-1, 1, (2, 2))), {}),
    "stacked set": (lambda: Backends(requests=5), {"choose": "backends"}),
    "masked set": (lambda: Offers(masked=True), {"choose": "offers"}),
}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("kind", ENVS)
def test_data_reads_back_the_steps(kind, suffix, tmp_path):
    env, settings = ENVS[kind]
    pool = pool_of(env, 2, **settings)
    spaces = pool.spaces
    options = SamplingOptions(reset_options=[None] * 2)
    episodes = make_random_sampler(pool, np.random.default_rng(0)).sample([0, 1], None, options).unrolls
    (folder := tmp_path / "parts").mkdir()
    for number, episode in enumerate(episodes):
        keep_episode(folder, number, episode, spaces, is_sampled=False)
    write_trace(folder, path := tmp_path / f"trace.{suffix}")

    def rows(batches):
        for batch in batches:
            for column in range(batch.rewards.shape[1]):
                steps = take_columns(batch, column)
                arrays = [*spaces.join(steps.observations, steps.action_masks), *spaces.action.flatten(steps.actions)]
                arrays += [steps.rewards, steps.terminated, *spaces.observation.flatten(steps.next_observations)]
                yield from np.hstack([np.float32(array).reshape(len(array), -1) for array in arrays]).tolist()

    config = tfdist.Config(data=path, algorithm="iql", **settings)
    read = rows(stored_pieces(config, spaces, logging.getLogger("test")))
    assert sorted(read) == sorted(rows(episode.experience(spaces) for episode in episodes))
