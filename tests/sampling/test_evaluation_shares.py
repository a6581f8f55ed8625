"""An evaluation can be split among workers."""

from chunks import episode_request, play
from in_process import pool_of, sampler_of

from tfdist.sampling.evaluation import join_shares
from tfdist.sampling.sampler import Share


def test_an_evaluation_in_shares_plays_the_same_episodes():
    whole = play(pool_of("CartPole-v1", 3), 7, seed=5)
    shares = [list(sampler_of(pool_of("CartPole-v1")).play(episode_request(7, seed=5), Share(i, 3))) for i in range(3)]
    lengths = [episode.length for episode in whole.episodes]
    assert [episode.length for episode in join_shares(shares).episodes] == lengths
    assert len(set(lengths)) > 1
