"""One huge reward does not spoil the scale of the others."""

from dataclasses import replace

import numpy as np
import pytest
import toys
from in_process import Training, unroll
from stored_policies import steps_of
from updates import learn

from tfdist.core.quiet import import_tensorflow

import_tensorflow()

from tfdist.algorithms.scaling import RewardNormalizer, RewardSizes  # noqa: E402

QUICK = {"batch_steps": 128, "unroll_steps": 16, "discount": 0, "learning_rate": 0.02}


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("share", [1, 0.01], ids=["dense", "sparse"])
def test_one_huge_reward_leaves_the_scale_of_later_ones_alone_also_after_a_resume(at, share):
    def last_scaled(outlier):
        blank, generator, sizes = unroll(toys.Match, 64, 4), np.random.default_rng(0), RewardSizes()
        normalizer = RewardNormalizer(0.9, sizes)
        for index in range(20):
            rewards = np.float32(generator.random((64, 4)) < 0.5 * share)
            rewards[5, 0] = outlier if index == at else 1
            scaled = normalizer(replace(blank, rewards=rewards))
            states, sizes = (normalizer.state(), sizes.state()), RewardSizes()
            normalizer = RewardNormalizer(0.9, sizes)
            normalizer.load_state(states[0])
            sizes.load_state(states[1])
        return scaled[5, 0]

    assert 0.4 < last_scaled(1e9) / last_scaled(1) <= 1


@pytest.mark.parametrize("name", ["ppo", "impala", "a2c"])
def test_after_one_huge_reward_a_policy_still_learns(name):
    run = Training(toys.Match, algorithm={**QUICK, "name": name, "entropy_weight": 0.01}, model={"hidden": [8]})
    batch = steps_of(run, toys.Match, 16)
    batch.rewards[3, 0] = 1e9
    learn(run, batch)
    metrics = [run.update(run.batch()) for _ in range(30)]
    assert run.mean_return() == 5
    assert metrics[-1]["entropy"] < 0.3, "with rewards scaled to nothing, the entropy bonus would keep it random"


def test_sac_still_learns_after_one_huge_reward():
    settings = {"name": "sac", "batch_steps": 64, "learning_starts": 0, "minibatch_steps": 32, "samples_per_insert": 8}
    settings |= {"discount": 0, "learning_rate": 0.01, "initial_temperature": 0.05, "replay_steps": 5000}
    run = Training(toys.Push, algorithm=settings, model={"hidden": [16]})
    batch = run.batch()
    batch.rewards[3, 0] = 1e9
    run.update(batch)
    assert run.train(40).mean_return() > 4


def test_a_rare_prize_still_recurs_after_a_warm_start():
    old, new = RewardSizes(), RewardSizes()
    old.add(np.array([-1.0] * 1_000_000 + [1000.0] * 50))
    new.start_from({f"reward_sizes/{name}": array for name, array in old.state().items()})
    assert new.recurring == old.recurring == 1024


def test_hindsights_copies_do_not_make_one_huge_reward_recur():
    run = Training(toys.Push, algorithm={"name": "sac", "batch_steps": 64, "replay_steps": 5000}, model={"hidden": [4]})
    algorithm = run.algorithm
    batch = steps_of(run, toys.Push, 16, envs=1)
    algorithm.prefill(batch)
    usual = algorithm.reward_scale
    batch.rewards[3, 0] = 1e9
    algorithm.prefill(batch)
    for _ in range(4):
        algorithm.remember(batch)
    assert algorithm.reward_scale < 2 * usual
