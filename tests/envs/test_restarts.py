"""`restart_on`: an env that raises one of the listed exceptions is replaced."""

import numpy as np
import pytest
from chunks import PLAIN, play
from gymnasium.vector import SyncVectorEnv
from in_process import sampler_of
from toys import Flaky, Steady

import tfdist
from tfdist.core.errors import EnvCrash
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import open_pool
from tfdist.envs.watchdog import Watchdog


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr("tfdist.envs.pool._FIRST_PAUSE_SECONDS", 0)


def flaky_pool(lives, *fails_at, restart_on="ConnectionError"):
    """Env 0 is flaky, and env 1 is sound."""
    sources = [lambda: Flaky(lives, fails_at), lambda: Flaky([], length=9)]
    factory = EnvFactory.for_training(tfdist.Config(env=sources, restart_on=restart_on)).resolved()
    return open_pool(factory, range(2), range(2), Watchdog(), print)


def test_a_broken_episode_is_truncated_in_its_own_env_without_being_counted():
    pool = flaky_pool(lives := [], 3)
    sample = sampler_of(pool).sample([0, 1], 6, PLAIN)
    batch = sample.unrolls[0].experience(pool.spaces)
    assert batch.observations[:, 0].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [1, 2], [1, 3]]
    assert batch.next_observations[:, 0].tolist() == [[0, 1], [0, 2], [1, 1], [1, 2], [1, 3], [1, 4]]
    assert (batch.truncated[:, 0].nonzero()[0].tolist(), batch.terminated[:, 0].nonzero()[0].tolist()) == ([1], [5])
    assert batch.observations[:, 1].tolist() == [[0, age] for age in range(6)]
    assert [(episode.total_reward, episode.length) for episode in sample.episodes] == [(4, 4)]
    assert lives == ["closed", "open"]
    assert "BrokenPipeError('the simulator has gone') at step 3" in sample.env_restarts[0]


def test_a_failure_at_the_start_of_an_unroll_leaves_nothing_of_the_old_episode_in_the_next():
    sampler = sampler_of(flaky_pool([], 3))
    assert [episode.length for _ in range(3) for episode in sampler.sample([0], 2, PLAIN).episodes] == [4]


def test_an_env_that_fails_while_it_is_made_or_reset_is_tried_again():
    assert flaky_pool([], -1, 0, -1).frame[0][0].tolist() == [3, 0]


def test_a_scored_episode_that_breaks_is_played_again_from_its_start():
    sample = play(flaky_pool([], 3, 2), 2)
    assert ([episode.total_reward for episode in sample.episodes], len(sample.env_restarts)) == ([4, 9], 2)


def test_only_five_failures_in_a_row_end_the_run():
    sampler_of(flaky_pool([], *[2] * 9)).sample([0], 12, PLAIN)
    with pytest.raises(tfdist.EnvError, match=r"(?s)5 times in a row.*the simulator has gone"):
        sampler_of(flaky_pool([], *[1] * 9)).sample([0], 12, PLAIN)
    with pytest.raises(tfdist.EnvError, match="5 times in a row"):
        play(flaky_pool([], *[2] * 9), 1)


def test_an_exception_that_is_not_listed_or_a_bad_value_still_ends_the_run():
    with pytest.raises(tfdist.EnvError, match="raised in reset"):
        flaky_pool([], 0, restart_on=[TimeoutError, "json:JSONDecodeError"])
    factory = EnvFactory(lambda: Steady(visible=np.nan), restart_on=(Exception,))
    with pytest.raises(tfdist.EnvError, match=r"^env 0 .* returned a bad value"):
        open_pool(factory, [0], [0], Watchdog(), print)


@pytest.mark.parametrize("name", ["ConectionError", "len", "nowhere:Error", 7])
def test_what_is_no_exception_is_refused(name):
    with pytest.raises(tfdist.ConfigError, match="restart_on"):
        flaky_pool([], restart_on=[name])


def test_a_vector_env_takes_its_process_with_it():
    factory = EnvFactory(lambda num_envs: SyncVectorEnv([lambda: Flaky([], [1])]), vector=True, restart_on=(OSError,))
    with pytest.raises(EnvCrash, match="BrokenPipeError"):
        play(open_pool(factory, [0], [0], Watchdog(), print), 1)


def test_the_names_reach_other_hosts():
    factory = EnvFactory.for_training(tfdist.Config(env="CartPole-v1", restart_on=[ConnectionError, "EOFError"]))
    assert EnvFactory.from_text(factory.to_text()).resolved().restart_on == (ConnectionError, EOFError)
