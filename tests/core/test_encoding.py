"""A table's encoding travels with the spaces."""

import copy
import json

import cloudpickle
import numpy as np
import pytest
from gymnasium.spaces import Dict
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tfdist.core import cells
from tfdist.core.encoding import NamedChoices, NumberFeature, TableRow, TextFeature, TimeFeature
from tfdist.core.space_data import space_from_json, space_to_json

ROW = TableRow(
    [
        TextFeature("note", ("${env:HOME}", "no", "télé")),
        NumberFeature("price", (2.5,), has_gaps=True),
        TimeFeature("time", 0, 10 * 86_400, (86_400,), has_weekdays=True, has_gaps=False, day_first=True),
    ]
)
ACTIONS = Dict(item=NamedChoices([7, 2**64 - 1]), colour=NamedChoices(["red", "12.400"]))


def through_a_config(space):
    return tfdist.Config(observation_space=space_to_json(space), action_space=space_to_json(space)).observation_space


@pytest.mark.parametrize(
    "carry",
    [
        lambda space: space_from_json(json.loads(json.dumps(space_to_json(space)))),
        lambda space: cloudpickle.loads(cloudpickle.dumps(space)),
        copy.deepcopy,
        through_a_config,
    ],
    ids=["JSON", "cloudpickle", "copy", "config"],
)
def test_a_space_keeps_its_encoding(carry):
    assert carry(ROW).features == ROW.features
    assert [part.names for part in carry(ACTIONS).values()] == [(7, 2**64 - 1), ("red", "12.400")]


def test_a_raw_row_becomes_a_member_of_the_space():
    encoded = ROW.encode_one({"Note": "TÉLÉ", "price": None, "time": "06/01/1970 06:00"})
    assert encoded["categories"].tolist() == [4, 1, 5]
    np.testing.assert_allclose(encoded["numbers"], [2.5, 0.525, 1, 0], atol=1e-6)
    assert encoded in ROW


@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'."]), st.booleans())
def test_a_number_is_read_back_under_any_marks(hundredths, marks, is_grouped):
    text = f"{hundredths / 100:{',' * is_grouped}.2f}".translate(str.maketrans(",.", marks))
    assert (cells.read_number(text, None), cells.decimal_mark_of(text)) == (hundredths / 100, marks[1])


@given(st.text("0123456789.,:-+/ %eTZ[](){}", max_size=20))
def test_any_text_is_read_or_refused_with_a_value_error(text):
    for read in (cells.read_numbers, cells.read_time):
        try:
            assert np.ndim(read(text, None)) == (read is cells.read_numbers)
        except ValueError as error:
            assert " " in str(error)  # noqa: PT017
