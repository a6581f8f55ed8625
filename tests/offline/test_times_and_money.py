"""Times and amounts of money are read as meant, however a tool has written them."""

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box
from logs import read, saved, spaces_in

import tfdist
from tfdist.config.data import DataSettings
from tfdist.offline.datasets import read_rows

MODERN = pd.date_range("2023-11-05 01:00", periods=40, freq="307h")
BIRTHDAYS = pd.to_datetime(["1951-03-04", "1969-12-20", "1970-01-01", "1970-01-20", "1972-06-01", "1999-12-31"])
AS_NUMBERS = {
    **{unit: lambda times, unit=unit: times.as_unit(unit).astype("int64") for unit in ("s", "ms", "us", "ns")},
    "Excel": lambda times: times.to_julian_date() - pd.Timestamp("1899-12-30").to_julian_date(),
}


def log_of(values, name="date"):
    return pd.DataFrame({f"obs_{name}": values, "obs_city": "Oslo", "action": 0, "reward": 1})


def read_log(data, spaces=None, **settings):
    return read(data, spaces, columns={"observation": "obs"}, **settings)


def spaces_of_log(data, **settings):
    return spaces_in(data, columns={"observation": "obs"}, **settings)


def first_feature(data, **settings):
    return spaces_of_log(data, **settings).observation.space.features[0]


def csv_of(folder, cells, name="log.csv"):
    return saved(folder, log_of(cells).to_csv(index=False), name)


@pytest.mark.parametrize("times", [MODERN, BIRTHDAYS], ids=["modern", "round 1970"])
@pytest.mark.parametrize("unit", AS_NUMBERS)
def test_a_policy_that_takes_times_reads_them_from_numbers(unit, times, tmp_path):
    spaces = spaces_of_log(log_of(times))
    table = log_of(AS_NUMBERS[unit](times))
    expected = read_log(log_of(times))
    for data in (table, saved(tmp_path, table.to_json(orient="records", lines=True), "log.jsonl")):
        assert read_log(data, spaces).tobytes() == expected.tobytes()
    for batch in (table, table.astype(str)):
        np.testing.assert_array_equal(spaces.observation.space.encode_batch(batch)["numbers"], expected["frame1"])


@pytest.mark.parametrize("number", [7, 2024, 20240301, 20240301120000, 1e25, np.inf])
def test_a_number_that_is_no_likely_time_is_refused(number):
    with pytest.raises(tfdist.ConfigError, match=r"row 1, column obs_date: .*since 1970"):
        read_log(log_of([number]), spaces_of_log(log_of(MODERN)))


@pytest.mark.parametrize("unit", AS_NUMBERS)
def test_numbers_that_are_named_as_dates_train_as_those_dates(unit):
    times = MODERN.insert(3, pd.NaT)
    assert first_feature(log_of(AS_NUMBERS[unit](times).where(times.notna()))) == first_feature(log_of(times))


def test_midnights_train_as_dates_under_any_name():
    assert first_feature(log_of(AS_NUMBERS["ms"](BIRTHDAYS), "født")) == first_feature(log_of(BIRTHDAYS, "født"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("date", [1, 2, 31]),
        ("response_time", [40_000, 45_000]),
        ("sales_to_date", [40_000, 45_000]),
        ("bytes", [1_700_000_000, 1_800_000_000]),
        ("lease_time", [86_400, 30 * 86_400]),
    ],
)
def test_neither_a_name_nor_a_size_alone_makes_numbers_times(name, values):
    assert first_feature(log_of(values, name)).kind == "number"


def test_a_table_of_numbers_alone_stays_plain_with_a_note_of_its_likely_times():
    table = log_of(AS_NUMBERS["ms"](MODERN)).assign(obs_city=3)
    spaces = spaces_of_log(table)
    said = []
    list(read_rows(DataSettings(path=table, columns={"observation": "obs"}), spaces, True, print, say=said.append))
    assert isinstance(spaces.observation.space, Box)
    assert "could be times: obs_date." in "".join(said)


@pytest.mark.parametrize(("order", "first"), [("month_first", "2008-12-01"), ("Day first", "2008-01-12")])
def test_the_order_of_day_and_month_can_be_given(order, first, tmp_path):
    path = csv_of(tmp_path, ["12/1/2008", "4/1/2013"])
    with pytest.raises(tfdist.ConfigError, match=r"data\.date_order=month_first"):
        read_log(path)
    feature = first_feature(path, date_order=order)
    assert feature.first == feature.read(["12/1/2008"])[0] == pd.Timestamp(first).timestamp()
    assert read_log(path, date_order=order)["frame1"][:, 0].tolist() == [0, 1]


@pytest.mark.parametrize("cell", ["25/1/2013", "04.01.2013"])
def test_a_date_that_contradicts_the_given_order_is_refused(cell, tmp_path):
    with pytest.raises(tfdist.ConfigError, match=r"row 3, column obs_date: .*data\.date_order"):
        read_log(csv_of(tmp_path, ["12/1/2008", cell]), date_order="month_first")


@pytest.mark.parametrize(
    "cells",
    [
        ["$114,900", "-$12.50", "$0"],
        [" $114,900.00 ", " $(12.50)", " $-   "],
        ["£114,900", "(£12.50)", "0"],
        ["114.900 €", "-12,50\xa0€", "0,00 €"],
        ["R$ 114.900", "R$ -12,50", "R$ 0"],
    ],
)
def test_a_column_in_one_currency_is_read_as_its_amounts(cells, tmp_path):
    path = saved(tmp_path, log_of(cells).assign(reward=cells).to_csv(index=False))
    rows = read_log(path)
    assert rows["frame1"][:, 0].tolist() == rows["reward"].tolist() == [114_900, -12.5, 0]
    assert first_feature(path).read([*cells, 7])[:, 0].tolist() == [114_900, -12.5, 0, 7]


def test_an_amount_that_can_be_read_in_two_ways_is_refused_until_the_mark_is_given(tmp_path):
    path = csv_of(tmp_path, ["$114,900", "$95"])
    with pytest.raises(tfdist.ConfigError, match=r"could be 114\.9 or 114900.*data\.decimal=comma$"):
        read_log(path)
    assert read_log(path, decimal="point")["frame1"][:, 0].tolist() == [114_900, 95]


def test_another_currency_is_refused_wherever_it_turns_up(tmp_path):
    spaces = spaces_of_log(csv_of(tmp_path, ["$5", "$6"], "1.csv"))
    euros = csv_of(tmp_path, ["€5"], "2.csv")
    for attempt in (
        lambda: read_log(tmp_path),
        lambda: read_log(euros, spaces),
        lambda: spaces.observation.space.encode_batch(pd.read_csv(euros)),
    ):
        with pytest.raises(ValueError, match=r"expected an amount in \$, but got '€5'"):
            attempt()


def test_prices_that_are_actions_keep_their_names(tmp_path):
    path = saved(tmp_path, "observation,action,reward\n1,$4.99,0\n2,$9.99,1\n")
    assert spaces_in(path).action.space.names == ("$4.99", "$9.99")


def test_many_amounts_with_a_unit_get_no_advice_to_become_categories(tmp_path):
    with pytest.raises(tfdist.ConfigError, match=r"write the number alone, or leave the cell empty$"):
        read_log(csv_of(tmp_path, [f"{weight} kg" for weight in range(50)]))
