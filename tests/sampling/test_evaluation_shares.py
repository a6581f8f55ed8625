"""An evaluation can be split among workers."""

from in_process import AlwaysFirst, pool_of

from tfdist.sampling.evaluation import join_shares, play


def test_an_evaluation_in_shares_plays_the_same_episodes():
    whole = play(pool_of("CartPole-v1", 3), AlwaysFirst(), 7, [5])
    shares = join_shares([play(pool_of("CartPole-v1"), AlwaysFirst(), 7, [5], share=(i, 3)) for i in range(3)])
    lengths = [episode.length for episode in whole.episodes]
    assert [episode.length for episode in shares.episodes] == lengths
    assert len(set(lengths)) > 1
