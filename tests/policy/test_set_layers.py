"""The network's side of sets: order, padding, shared statistics, and what a user's model gets."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Tuple
from hypothesis import given
from hypothesis import strategies as st

from tfdist.config.sections import ModelSettings
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint

JOB = Dict(at=Box(-5, 5, (2,)), kind=Discrete(3, start=1), customer=Discrete(2000, start=1))
SHOP = Dict(jobs=Sequence(JOB), crew=Sequence(Tuple([Box(0, 1, ()), Discrete(2)])), hour=Box(0, 24, ()))


def network_for(space, room, model=None, **options):
    from tfdist.policy.network import Network

    spaces = Spaces(space, Discrete(room), sets=SetRules("jobs", room))
    return Network(Blueprint(spaces, model or ModelSettings(), normalize_observations=True), **options)


def batch_of(network, observations):
    return network.spaces.observation.nest(
        [np.stack(arrays) for arrays in zip(*(network.spaces.frame(one, None) for one in observations), strict=True)]
    )


@pytest.fixture(scope="module", params=["policy", "dueling"])
def scorers(request, tf):
    """Gives, for room for 6 items and for 11, the network and its traced call. Both have the same random weights."""
    networks = [network_for(SHOP, room, head=request.param, value=request.param == "policy") for room in (6, 11)]
    generator = np.random.default_rng(0)
    for small, large in zip(*(network.variables for network in networks), strict=True):
        if small.trainable or "mean" in small.name:
            small.assign(generator.normal(0, 0.2, small.shape).astype(np.float32))
            large.assign(small)
    return [(network, tf.function(network.__call__, autograph=False)) for network in networks]


def scores_of(call, batch):
    """Returns the score of each action, and then the value if there is one."""
    outputs = call(batch)
    (scores,) = outputs.parameters[0].values()
    return scores.numpy()[0], 0 if outputs.value is None else outputs.value.numpy()[0]


@st.composite
def shops(draw):
    for space in SHOP.values():
        space.seed(draw(st.integers(0, 999)))
    jobs = SHOP["jobs"].sample((draw(st.integers(2, 6)), None))
    return {"jobs": jobs, "crew": SHOP["crew"].sample((draw(st.integers(0, 6)), None)), "hour": SHOP["hour"].sample()}


@given(shop=shops(), data=st.data())
def test_shuffling_the_items_shuffles_their_scores_alike(scorers, shop, data):
    network, call = scorers[0]
    order = data.draw(st.permutations(range(len(shop["jobs"]))))
    shuffled = {**shop, "jobs": [shop["jobs"][i] for i in order], "crew": data.draw(st.permutations(shop["crew"]))}
    scores, value = scores_of(call, batch_of(network, [shop]))
    shuffled_scores, shuffled_value = scores_of(call, batch_of(network, [shuffled]))
    assert np.ptp(scores[order]) > 1e-3, "the items must differ, or any order would pass"
    np.testing.assert_allclose(shuffled_scores[: len(order)], scores[order], atol=1e-4)
    np.testing.assert_allclose(shuffled_value, value, atol=1e-4)


@given(shop=shops())
def test_neither_the_length_nor_the_contents_of_padding_matter(scorers, shop):
    (small, small_call), (large, large_call) = scorers
    count = len(shop["jobs"])
    littered = batch_of(large, [shop])
    for one in large.spaces.observation.sets:
        for leaf in one.items:
            leaf.pick(littered)[~one.mask.pick(littered)] = -7 if leaf.choices else np.nan
    scores, value = scores_of(small_call, batch_of(small, [shop]))
    large_scores, large_value = scores_of(large_call, littered)
    np.testing.assert_allclose(large_scores[:count], scores[:count], atol=1e-4)
    np.testing.assert_allclose(large_value, value, atol=1e-4)
    assert large_scores[count:].max() < -1e8


SIZES = Dict(jobs=Sequence(Box(-np.inf, np.inf, (2,)), stack=True))


def recording_model(tf):
    class Recording(tf.Module):
        def __init__(self):
            self.weight = tf.Variable(1.0)

        def __call__(self, observations):
            seen.append(observations)
            return self.weight * observations["jobs"]["items"][..., 0]

    seen = []
    return Recording(), seen


@pytest.mark.parametrize("as_workers_do", [False, True])
def test_all_items_share_statistics_that_ignore_padding(tf, as_workers_do):
    network = network_for(SIZES, 8, recording_model(tf)[0])
    normalizer = network.normalizer
    generator = np.random.default_rng(0)
    batches = [[generator.normal([100, -3], [5, 0.1], (count, 2)) for count in row] for row in ([0, 0], [8, 1], [3, 4])]
    padded = [network.spaces.observation.padded({"jobs": sets}, is_batch=True) for sets in batches]
    if as_workers_do:  # each computes moments in a graph, and the chief takes their mean
        moments = list(map(tf.function(normalizer.moments, autograph=False), padded))
        normalizer.merge(6, [np.mean(parts, 0) for parts in zip(*moments, strict=True)])
    else:
        for batch in padded:
            normalizer.update(batch)
    items = np.concatenate([one for sets in batches for one in sets])
    _, mean, variance = (variable.numpy() for variable in normalizer.variables)
    assert normalizer.count == 16
    np.testing.assert_allclose([mean, np.sqrt(variance)], [items.mean(0), items.std(0)], rtol=1e-4)


def test_a_users_model_gets_padded_items_with_their_mask(tf):
    model, seen = recording_model(tf)
    network = network_for(SIZES, 4, model)
    batch = batch_of(network, [{"jobs": [[10, 1], [20, 3], [30, 2]]}])
    network.normalizer.update(batch)
    logits = network(batch).parameters[0]["logits"]
    assert seen[-1]["jobs"]["mask"].numpy().tolist() == [[True, True, True, False]]
    np.testing.assert_allclose(seen[-1]["jobs"]["items"][0, :, 0], [-(1.5**0.5), 0, 1.5**0.5, 0], atol=1e-5)
    assert logits[0, 3] < -1e8
