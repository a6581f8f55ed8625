"""A log's cells are read as the numbers, times, categories and actions that they spell, or refused with the fix."""

from datetime import datetime, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete
from logs import HEADER, observations, read, refused, saved, spaces_in, written

from tfdist.config.data import DataSettings
from tfdist.offline.datasets import read_rows


@pytest.mark.parametrize("separator", ";\t")
def test_points_that_may_mark_thousands_are_refused_until_the_mark_is_given(separator, tmp_path):
    path = saved(tmp_path, (HEADER + "640,0,25\n3.200,1,45.100\n").replace(",", separator))
    with refused(r"row 3, column observation: 3\.200 could be 3\.2 or 3200.*data\.decimal"):
        read(path)
    assert read(path, decimal="comma")["reward"].tolist() == [25, 45_100]
    assert read(path, decimal=".")["reward"].tolist() == [25, 45.1]


@pytest.mark.parametrize("separator", ";\t")
def test_a_run_of_release_0_2_goes_on_reading_such_points_as_decimal(separator, tmp_path):
    path = saved(tmp_path, (HEADER + "640,0,25\n3.200,1,45.100\n").replace(",", separator))
    (rows,) = read_rows(DataSettings(path=path).with_reader_version(1), spaces_in(path, decimal="."), True, print)
    assert rows["reward"].tolist() == pytest.approx([25, 45.1])


def test_a_column_that_is_not_read_settles_no_decimal_mark(tmp_path):
    with refused(r"45,100 could be 45\.1 or 45100"):
        read(saved(tmp_path, 'sizes,observation,action,reward\n"4,5",1,0,25\n6,2,1,"45,100"\n'))


@pytest.mark.parametrize("ids", [(17, 90, 415), (2**63 - 3, 2**63 - 2, 2**63 - 1), (5, 2**64 - 2, 2**64 - 1)])
@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
def test_each_id_is_one_action(ids, ending, tmp_path):
    table = pd.DataFrame({"observation": 1.0, "action": np.array(ids[::-1], np.uint64), "reward": 0})
    path = written(table, tmp_path / f"log.{ending}")
    assert spaces_in(path).action.space.names == ids
    assert read(path)["action0"].tolist() == [2, 1, 0]


@pytest.mark.parametrize("names", [("10 mg", "5 mg"), ("007", "012"), ("101", "205", "None"), ("NA", "none")])
def test_an_action_that_looks_like_a_number_or_a_gap_keeps_its_name(names, tmp_path):
    path = saved(tmp_path, HEADER + "".join(f"1,{name},0\n" for name in names))
    assert spaces_in(path).action.space.names == names
    assert read(path)["action0"].tolist() == list(range(len(names)))


def test_consecutive_numbers_stay_a_plain_choice(tmp_path):
    assert type(space := spaces_in(saved(tmp_path, HEADER + "1,4,0\n1,3,0\n")).action.space) is Discrete
    assert space.start == 3


def test_several_columns_of_names_are_one_choice_each(tmp_path):
    path = saved(tmp_path, "observation,colour,size,reward\n1,red,10,0\n2,blue,12,1\n")
    settings = {"columns": {"action": ["colour", "size"]}}
    assert [part.names for part in spaces_in(path, **settings).action.space.values()] == [("blue", "red"), (10, 12)]
    assert read(path, **settings)[["action0", "action1"]].tolist() == [(1, 0), (0, 1)]


@pytest.mark.parametrize(
    ("cell", "numbers"),
    [
        ("{3,4.5}", [3, 4.5]),
        ("[np.float32(0.5), np.float64(2.0)]", [0.5, 2]),
        ("array([1., 2.], dtype=float32)", [1, 2]),
        ("(1.0, 2.0)", [1, 2]),
        ("t", [1]),
        ("12.5%", [0.125]),
        (str([0.25] * 30_000), [0.25] * 30_000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_cell_is_read_as_the_numbers_that_it_spells(cell, numbers, tmp_path):
    assert observations(read(saved(tmp_path, f'{HEADER}"{cell}",0,1\n'))) == numbers


def test_a_probability_may_be_a_percentage(tmp_path):
    assert read(saved(tmp_path, "observation,action,reward,probability\n1,0,1,40%\n"))["probability"] == [0.4]


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["1.5", "2", "#DIV/0!"], "row 4, column observation: expected a plain number"),
        (["1.5 kg", "2 kg", "3 kg"], "row 2, column observation: expected a plain number"),
        (["$5", "€6", "$7"], r"row 3, column observation: expected an amount in \$"),
        (["1", "inf", "2"], "row 3, column observation: expected a finite number"),
        (["[1 2 ... 8 9]"] * 3, "shortened"),
        (["2024-01-05", "2024-01-06", "soon"], "row 4, column observation: expected a date"),
        (["01/02/2024", "03/02/2024"], "could be 2024-01-02 or 2024-02-01"),
    ],
)
def test_a_column_that_is_meant_as_numbers_or_times_never_becomes_categories(cells, said, tmp_path):
    with refused(said):
        read(saved(tmp_path, HEADER + "".join(f"{cell},0,1\n" for cell in cells)))


@pytest.mark.parametrize(
    ("cells", "settings"), [(["f", "m", "f"], {}), (["1", "2", "3+"], {"categories": "observation"})]
)
def test_text_that_partly_looks_like_numbers_is_categories(cells, settings, tmp_path):
    path = saved(tmp_path, HEADER + "".join(f"{cell},0,1\n" for cell in cells))
    assert spaces_in(path, **settings).observation.space.features[0].categories == tuple(sorted(set(cells)))


@pytest.mark.parametrize(
    "form",
    [
        *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M:%S", "%d %b %Y, %H:%M", "%Y-%m-%dT%H:%M:%S.%f%z"),
        *("%d.%m.%y %H:%M", "%d/%b/%Y:%H:%M:%S %z"),
    ],
)
def test_each_way_of_writing_times_gives_the_same_times(form, tmp_path):
    times = [datetime(2024, 2, day, hour, 30, tzinfo=timezone.utc) for day, hour in ((1, 0), (3, 12), (25, 19))]
    for number, time in enumerate(times):  # only the last file proves the order of day and month
        saved(tmp_path, f'{HEADER}"{time.strftime(form)}",0,1\n', f"{number}.csv")
    seconds = np.array([time.timestamp() for time in times])
    assert spaces_in(tmp_path).observation.space.features[0].first == seconds[0]
    np.testing.assert_allclose(read(tmp_path)["frame1"][:, 0], (seconds - seconds[0]) / np.ptp(seconds), atol=1e-6)


def test_the_spellings_of_one_name_are_one_category(tmp_path):
    cells = ["New York", "New York", "NEW YORK", "New\xa0York ", "m", "M"]
    rows = read(path := saved(tmp_path, HEADER + "".join(f"{cell},{cell},1\n" for cell in cells)))
    assert spaces_in(path).action.space.names == ("M", "New York", "m")
    assert rows["action0"].tolist() == (rows["frame0"][:, 0] - 2).tolist() == [1, 1, 1, 1, 2, 0]


def test_yes_is_a_category_unless_the_table_is_otherwise_all_numbers(tmp_path):
    text = "observation_0,observation_1,action,reward\nYes,1,0,1\nNo,2,1,0\n"
    assert observations(read(saved(tmp_path, text))) == [1, 1, 0, 2]
    assert spaces_in(saved(tmp_path, text.replace(",2,", ",,"))).observation.space.features[0].categories == (
        "No",
        "Yes",
    )


@pytest.mark.parametrize("last", ["3", ""], ids=["plain numbers", "with a gap"])
def test_categories_are_refused_where_the_spaces_take_numbers(last, tmp_path):
    path = saved(tmp_path, HEADER + f"1,0,1\n{last},1,1\n")
    with refused("data.categories: .* observation"):
        read(path, spaces_in(path), categories="observation")


def test_a_column_whose_texts_hardly_recur_gets_a_warning(tmp_path):
    said = []
    read(
        saved(tmp_path, HEADER + "".join(f"Mon Mar 4 08:{i:02}:00 PST 2024,0,1\n" for i in range(60))), warn=said.append
    )
    assert "learns little from observation" in "".join(said)


def test_a_policy_reads_a_raw_number_with_its_tables_decimal_mark(tmp_path):
    path = saved(tmp_path, "observation;action;reward\n1.250;0;0,5\n1,250;1;1\n;1;1\n2.000;1;1\n")
    raw = {"observation": ["1.250", "1,250", None, "2.000"]}
    encode = spaces_in(path).observation.space.encode_batch
    assert encode(raw)["numbers"].tolist() == read(path)["frame1"].tolist()
    assert encode({"observation": [Decimal("1.250")]})["numbers"] == 1.25


def test_a_policy_reads_a_duration_as_its_table_was_read():
    table = pd.DataFrame({"observation": pd.to_timedelta([5, None, 90], "s"), "action": 0, "reward": 1})
    encode = spaces_in(table).observation.space.encode_batch
    for batch in (table, {"observation": table["observation"].to_numpy("timedelta64[ns]")}):
        assert encode(batch)["numbers"].ravel().tolist() == [5, 47.5, 90]
