"""How a Sequence is declared, checked and padded, with no network."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tfdist.core.key_order import fits_in_any_order
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces

POINT = Box(-1, 1, (2,))
ITEMS = [
    POINT,
    Box(0, 9, (), np.int32),
    Discrete(3, start=5),
    MultiDiscrete([2, 3]),
    MultiBinary(2),
    Dict(at=POINT, kind=Discrete(2, start=1)),
    Dict(items=POINT, mask=Discrete(2)),
    Tuple([POINT, Dict(kind=Discrete(4))]),
]
JOBS = Dict(jobs=Sequence(Dict(at=POINT, kind=Discrete(2))), load=POINT)
JOB = {"at": [0.5, 0.5], "kind": 1}
CHOOSING = Spaces(JOBS, Discrete(3), sets=SetRules("jobs"))


def frame_of(jobs, mask=None, final=False):
    return CHOOSING.frame({"jobs": jobs, "load": [0, 0]}, mask, final)


@given(st.sampled_from(ITEMS), st.booleans(), st.integers(0, 5), st.integers(0, 99))
def test_a_padded_set_gives_back_its_items(item, stack, count, seed):
    count = max(count, int(stack))  # Gymnasium cannot sample an empty stack
    sequence = Sequence(item, stack=stack)
    sequence.seed(seed)
    space = Dict(inner=Tuple([POINT, sequence]), other=sequence)
    observation = {"inner": (np.float32([1, 0]), sequence.sample((count, None))), "other": sequence.sample((5, None))}
    spaces = Spaces.from_json(json.loads(json.dumps(Spaces(space, POINT, sets=SetRules(max_items=5)).to_json())))
    padded = spaces.observation.nest(spaces.frame(observation, None))
    assert spaces.observation.space.contains(padded)
    assert padded["inner"][1]["mask"].tolist() == [True] * count + [False] * (5 - count)
    assert data_equivalence(spaces.observation.unpadded(padded), observation, exact=True)


@pytest.mark.parametrize(
    ("jobs", "said"),
    [
        ([JOB] * 4, r"observation\['jobs'\] has 4 items, but at most 3 fit; train with the n of the action's Discrete"),
        ([], r"observation\['jobs'\] is empty, but the action must choose one of its items"),
        ([JOB, {"at": [0, 0]}], r"observation\['jobs'\]\[i\]\['kind'\] is missing"),
        ([JOB, {**JOB, "at": [0]}], r"\[i\]\['at'\] should be numbers of shape \(2,\)"),
        ([{**JOB, "at": [0, 0, 0]}], r"\[i\]\['at'\] should have shape \(2,\), but has shape \(3,\)"),
        ([{**JOB, "at": [0, np.nan]}], "is not finite"),
        ([{**JOB, "kind": 2}], "holds 2, which is outside"),
        ([{**JOB, "kind": 0.5}], "should be whole numbers"),
        ({"at": np.zeros((2, 2)), "kind": [0]}, "has 2 items in one field, but 1 in another"),
        (JOB, "should list its items"),
        (None, "is missing: found NoneType"),
    ],
)
def test_a_bad_set_is_named(jobs, said):
    with pytest.raises(ValueError, match=said):
        frame_of(jobs)


def test_a_set_that_is_not_chosen_from_has_room_for_64():
    spaces = Spaces(Sequence(Discrete(2)), Discrete(3))
    assert not spaces.masked
    assert [spaces.frame([1] * count, None)[1].sum() for count in (0, 64)] == [0, 64]
    with pytest.raises(ValueError, match="observation has 65 items, but at most 64 fit; train with max_items raised"):
        spaces.frame([1] * 65, None)


@pytest.mark.parametrize("jobs", [(), {"at": np.zeros((0, 2)), "kind": []}])
def test_the_last_set_of_an_episode_may_be_empty(jobs):
    assert not frame_of(jobs, final=True)[-1].any()


@pytest.mark.parametrize(("mask", "allowed"), [(None, [1, 1, 0]), ([0, 1], [0, 1, 0]), ([0, 1, 1], [0, 1, 0])])
def test_an_action_mask_has_a_flag_for_each_item_or_for_each_action(mask, allowed):
    assert frame_of([JOB] * 2, mask)[-1].tolist() == allowed


@pytest.mark.parametrize(("mask", "said"), [([0, 0, 1], "allows no item"), ([1], "a flag for each of the 2 items")])
def test_a_bad_action_mask_is_named(mask, said):
    with pytest.raises(ValueError, match=said):
        frame_of([JOB] * 2, mask)


@pytest.mark.parametrize(
    ("observations", "actions", "settings", "said"),
    [
        (JOBS, Discrete(3), {"choose": "job"}, "no Sequence named 'job'; set it to 'jobs'"),
        (Sequence(POINT), Discrete(3), {"choose": "jobs"}, "set it to 'observation'"),
        (JOBS, POINT, {"choose": "jobs"}, r"choose: the action must be Discrete\(n\)"),
        (JOBS, Discrete(10**9), {"choose": "jobs"}, "at most 10,000"),
        (JOBS, Discrete(3), {"max_items": 10**9}, "max_items"),
        (POINT, Discrete(3), {"choose": "jobs"}, "choose: .* the observation has no Sequence"),
        (JOBS, Discrete(3), {"choose": "jobs", "max_items": 9}, "max_items: it has no effect"),
        (Sequence(Sequence(POINT)), Discrete(3), {}, "not inside another Sequence"),
        (Sequence(Text(3)), Discrete(3), {}, "Text .* not supported"),
        (POINT, Sequence(POINT), {}, "the space of action is Sequence"),
    ],
)
def test_settings_that_do_not_suit_the_spaces_are_refused(observations, actions, settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        tfdist.Agent("127.0.0.1:1", observation_space=observations, action_space=actions, **settings)


def test_a_config_can_spell_a_sequence():
    written = {"type": "Sequence", "space": {"type": "Box", "low": -1, "high": 1, "shape": [2]}, "stack": True}
    space = tfdist.Config(observation_space=written, action_space=Discrete(2)).observation_space
    assert (space.feature_space, space.stack) == (POINT, True)


def test_an_agent_fits_its_trainer_only_with_the_same_choose():
    reordered = Dict(load=POINT, jobs=Sequence(Dict(kind=Discrete(2), at=POINT)))
    trainer = Spaces.live(JOBS, Discrete(3), SetRules("jobs"))
    assert fits_in_any_order(trainer, Spaces.live(reordered, Discrete(3), SetRules("jobs")))
    assert not fits_in_any_order(trainer, Spaces.live(JOBS, Discrete(3), SetRules(max_items=3)))
