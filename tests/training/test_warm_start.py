"""A warm start keeps what was learned."""

import numpy as np
import pytest
import toys
from in_process import Training

from tfdist.store import tracked

SIZES = {"batch_steps": 64, "unroll_steps": 8, "discount": 0.5, "learning_rate": 0.01}
REPLAY = {**SIZES, "learning_starts": 0, "minibatch_steps": 32, "samples_per_insert": 16, "replay_steps": 5000}
SAC = {**REPLAY, "name": "sac", "tau": 0.1, "normalize_observations": False}


def started_from(first, env, settings, state=None):
    run = Training(env, algorithm=settings, model={"hidden": [16]}, seed=7)
    tracked.assign("model", run.network.variables, first.snapshot().weights)
    run.algorithm.warm_start(tracked.capture(first.algorithm.tracked()) if state is None else state)
    return run


@pytest.fixture(scope="module")
def trained_sac():
    return Training(toys.Push, algorithm=SAC, model={"hidden": [16]}).train(40)


def test_sac_keeps_all_that_it_has_learned(trained_sac):
    run = started_from(trained_sac, toys.Push, SAC)
    before, after = (tracked.capture(one.algorithm.tracked()) for one in (trained_sac, run))
    kept = [key for key in before if key.startswith(("critics/", "temperature/"))]
    np.testing.assert_equal([after[key] for key in kept], [before[key] for key in kept])
    assert run.train(3).mean_return() > trained_sac.mean_return() - 0.5 > 3.5
    assert run.warnings == []


@pytest.mark.parametrize("name", ["sac", pytest.param("crossq", marks=pytest.mark.slow)])
def test_kept_networks_learn_slowly_while_the_new_replay_is_small(name):
    settings = {**REPLAY, "name": name}
    run = started_from(Training(toys.Push, algorithm=settings, model={"hidden": [16]}), toys.Push, settings)

    def first_kernels():
        critics = run.algorithm.tracked()["critics"].variables
        return [next(v.numpy() for v in part if len(v.shape) == 2) for part in (critics, run.network.variables)]

    def moves():
        before = first_kernels()
        run.train(1)
        return np.array([np.abs(new - old).max() for new, old in zip(first_kernels(), before, strict=True)])

    run.train(1)
    early = moves()
    run.train(62)
    assert (early > 0).all()
    assert (early < moves() / 100).all()


def test_sac_without_stored_critics_trains_new_ones_before_the_policy(trained_sac):
    run = started_from(trained_sac, toys.Push, SAC, state={})
    assert run.train(30).snapshot().sha256() == trained_sac.snapshot().sha256()
    assert "no critics" in run.warnings[0]
    returns = [run.train(1).mean_return() for _ in range(30)]
    assert run.snapshot().sha256() != trained_sac.snapshot().sha256()
    assert min(returns) > 2.5  # about 1, if the policy learns at its full rate at once


def test_dqn_takes_only_the_weights_into_both_of_its_networks():
    first = Training(toys.Match, algorithm={**REPLAY, "name": "dqn"}, model={"hidden": [16]})
    run = started_from(first, toys.Match, {**REPLAY, "name": "dqn", "epsilon": 0.25}, state={})
    cues = np.float32([[-1], [1]])
    np.testing.assert_array_equal(run.algorithm.target_q_values(cues), first.network.q_values(cues))
    assert run.network.epsilon.numpy() == 0.25


def test_ppo_keeps_the_reward_scale_that_its_values_were_learned_in():
    first = Training(toys.Match, algorithm=SIZES, model={"hidden": [16]})
    for _ in range(10):
        first.algorithm.scaled_rewards(first.batch())
    run, batch = started_from(first, toys.Match, SIZES), first.batch()
    batch.rewards[1:] = 0  # alone, this batch would give another scale
    found, expected = (one.algorithm.scaled_rewards(batch) for one in (run, first))
    assert expected.any()
    np.testing.assert_allclose(found, expected, rtol=0.02)
