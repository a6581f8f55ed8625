"""A promoted policy is kept off the choices that its trial never covered."""

import json
import random

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from in_process import SMALL_ENGINE
from processes import free_address

import tfdist
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.config.data import DeploymentSettings
from tfdist.core.gate_state import Coverage, GateState
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.live.gate.coverage import ChoiceLimits, offered_in
from tfdist.live.gate.gate import BlockMerger, Gate
from tfdist.live.gate.messages import Comparison, decode_comparison, decode_plan, encode_comparison, encode_plan
from tfdist.live.gate.routing import Router
from tfdist.store.checkpoints import read_latest

BACKENDS = Spaces.live(
    Dict(backends=Sequence(Dict(load=Box(0, 9, ()), zone=Discrete(9)))), Discrete(4), SetRules("backends")
)
SLOTS = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(4)}


def frame_of(*backends):
    observation = {"backends": [{"load": load, "zone": zone} for load, zone in backends]}
    return [array[None] for array in BACKENDS.frame(observation, None)]


def promote(gate, name, offers):
    """Tries a better candidate until it is promoted. `offers(n)` gives the legal choices of its decision n."""
    router = Router(gate.plan(False, 0), random.Random(0))
    gate.nominate(name)
    count = 0
    while gate.state.incumbent != name:
        router.follow(decode_plan(pb.Plan.FromString(encode_plan(gate.plan(False, 0)).SerializeToString())))
        decider, streak = router.assign(None, 0)
        if decider == name:
            streak.note_offer(Coverage(offers(count)))
            count += 1
        streak.settle({name: 2.0, "": 0.0}.get(decider, 1.0))
        for comparison in router.take(0, 9)[0]:
            gate.judge(decode_comparison(encode_comparison(comparison)))


def covered_choices(gate):
    limits = ChoiceLimits(Spaces.live(*SLOTS.values()), gate.plan(False, 0).coverage)
    mask = limits.narrowed_mask([np.zeros((1, 1)), np.ones((1, 4), bool)])
    return [0, 1, 2, 3] if mask is None else np.flatnonzero(mask).tolist()


def test_a_choice_is_covered_once_a_winning_trial_has_offered_it_a_few_times():
    gate = Gate(DeploymentSettings(), GateState())
    promote(gate, "first", lambda n: (1, n % 2, int(n == 5), 0))
    assert covered_choices(gate) == [0, 1]
    promote(gate, "second", lambda n: (1, 1, 1, 1))
    assert covered_choices(gate) == [0, 1, 2, 3]


def test_a_block_covers_what_any_agent_offered_in_it():
    merger, block = BlockMerger(), dict.fromkeys(("totals", "counts", "missing"), np.ones(2))
    block |= {
        "incumbent": "",
        "challenger": "new",
        "lowest": 0,
        "highest": 1,
        "began": 4,
        "ended": 5,
        "block_seconds": 1,
    }
    merger.add("other", [], 0, 0)
    merger.add("one", [Comparison(**block, coverage=Coverage((3, 0)))], 9, 0)
    (merged,) = merger.add("other", [Comparison(**block, coverage=Coverage((0, 3)))], 9, 0)
    assert merged.coverage.offers == (3, 3)


def test_the_coverage_outlasts_a_restart():
    gate = Gate(DeploymentSettings(), GateState())
    promote(gate, "first", lambda n: (1, 0, 1, 0))
    state = GateState.from_json(json.loads(json.dumps(gate.state.to_json())))
    assert covered_choices(Gate(DeploymentSettings(), state)) == [0, 2]


def test_a_new_item_is_covered_if_it_is_like_those_of_the_trial():
    seen = offered_in(BACKENDS, frame_of((1, 0), (2, 8))) | offered_in(BACKENDS, frame_of((5, 0)))
    assert ChoiceLimits(BACKENDS, seen).narrowed_mask(frame_of((0.5, 0), (5.5, 8), (3, 0), (3, 8))) is None
    seen = offered_in(BACKENDS, frame_of((1, 0), (5, 4)))
    mask = ChoiceLimits(BACKENDS, seen).narrowed_mask(frame_of((7, 0), (3, 4), (3, 5)))
    assert mask.tolist() == [[False, True, False, False]]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """The cache of a promoted policy that likes the last choice best, and whose trial offered only the first two."""
    import keras

    folder = tmp_path_factory.mktemp("promoted")
    layer = keras.layers.Dense(
        4, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant([0, 1, 2, 3])
    )
    model = keras.Sequential([keras.Input((1,)), layer])
    tfdist.Chief(**SLOTS, model=model, inference=SMALL_ENGINE, directory=folder).close()
    checkpoint = read_latest(folder / "checkpoints", pytest.fail)
    checkpoint.about.update(gated=True, promoted_version=0, coverage={"offers": [3, 3, 0, 0]})
    checkpoint.write(folder / "cache.zip")
    return folder / "cache.zip"


@pytest.mark.parametrize(
    ("rule", "mask", "decided"),
    [(0, [1, 1, 0, 0], (1, 0)), (0, None, (1, 0)), (2, None, (2, None)), (0, [0, 0, 1, 1], (0, None))],
    ids=["all covered", "the rule stays", "the rule picks a new one", "none covered"],
)
def test_an_untried_choice_gets_only_the_traffic_that_the_rule_gives_it(cache, rule, mask, decided, monkeypatch):
    monkeypatch.setattr("tfdist.live.agent.exchange._CONNECT_SECONDS", 0)
    with tfdist.Agent(free_address(), **SLOTS, fallback=lambda _: rule, cache=cache) as agent:
        decision = agent.act([0], mask=mask)
    assert (decision.action, decision.policy_version) == decided
