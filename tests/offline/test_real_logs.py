"""Logs as services, databases and spreadsheets write them are read as meant, or refused with the cause and the fix."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from datetime import datetime, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from gymnasium.spaces import Discrete
from logs import SHOP_COLUMNS, read, saved, shop_log, spaces_in

import tfdist
from tfdist.config.data import DataSettings
from tfdist.offline.datasets import count_decisions, read_rows, with_columns_of

HEADER = "observation,action,reward\n"
PLAIN = HEADER + "7,0,2\n8,1,3\n"


def observations(rows):
    return rows["frame0"].ravel().tolist()


def refused(said):
    return pytest.raises(tfdist.ConfigError, match=said)


@pytest.mark.parametrize("name", ["done", "terminals", "Is Terminal", "dones"])
def test_another_tools_name_for_terminated_ends_episodes(name, tmp_path):
    rows = read(saved(tmp_path, f"observation,action,reward,{name}\n4,0,0,False\n5,1,3,True\n6,0,1,True\n"))
    assert (rows["terminated"].tolist(), rows["next0"][0]) == ([False, True, True], 5)


def test_a_done_column_counts_beside_next_observations(tmp_path):
    rows = read(saved(tmp_path, "obs,action,reward,next_obs,done\n4,0,0,5,0\n5,1,3,9,1\n"))
    assert (rows["terminated"].tolist(), rows["next0"].ravel().tolist()) == ([False, True], [5, 9])


def test_an_episode_column_keeps_interleaved_episodes_apart(tmp_path):
    rows = read(saved(tmp_path, "episode,observation,action,reward,done\n1,4,0,0,0\n2,7,0,0,0\n1,5,1,3,1\n2,8,1,3,1\n"))
    assert sorted(rows["next0"][~rows["terminated"]].ravel()) == [5, 8]


def test_a_column_that_only_sounds_like_a_flag_can_be_set_aside(tmp_path):
    path = saved(tmp_path, "observation,action,reward,terminal\n1,0,0,B\n2,1,1,C\n")
    with refused(r"data\.columns\.terminated=\[\]"):
        read(path)
    assert read(path, columns={"terminated": []})["terminated"].all()


def test_the_first_name_of_a_numpy_header_is_a_feature(tmp_path):
    names = "observation_0,observation_1,action,reward"
    np.savetxt(tmp_path / "log.csv", [[5, 6, 0, 1], [7, 8, 1, 0]], delimiter=",", header=names)
    assert observations(read(tmp_path / "log.csv")) == [5, 6, 7, 8]


@pytest.mark.parametrize("notes", [{1: '"red scarf'}, {1: '"', 3: '"'}, {2500: '"best" buy', 2600: '"oak'}])
def test_a_lone_quote_swallows_no_row(notes, tmp_path):
    lines = "".join(f"{i}\t{i % 2}\t1\t{notes.get(i, 'hat')}\n" for i in range(3000))
    assert len(read(saved(tmp_path, "observation\taction\treward\tquery\n" + lines, "log.tsv"))) == 3000


@pytest.mark.parametrize("ragged", ["9\t1\t1\n", "9\t1\t1\that\t\t\n", "  \n9\t1\t1\that\n"])
def test_lone_quotes_swallow_no_row_beside_a_ragged_one(ragged, tmp_path):
    text = f'observation\taction\treward\tquery\n1\t0\t1\t"oak\n2\t1\t1\that\n3\t0\t1\t12"\n{ragged}'
    assert observations(read(saved(tmp_path, text, "log.tsv"))) == [1, 2, 3, 9]


def test_a_quoted_separator_does_not_fill_out_a_short_row(tmp_path):
    rows = read(saved(tmp_path, 'observation,reward,action,note\n1,0,"a,b"\n2,1,c\n'))
    assert rows["action0"].tolist() == [0, 1]


def test_cells_of_several_lines_survive_the_cuts_between_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("tfdist.offline.tables._PIECE_CHARACTERS", 50)
    lines = "".join(f'"[{i}\n {i}]",0,1,"a ""b"",\n\nc"\n' for i in range(20))
    assert read(saved(tmp_path, "observation,action,reward,note\n" + lines))["frame0"][:, 1].tolist() == list(range(20))


def test_rotated_files_are_read_oldest_first(tmp_path):
    saved(tmp_path, gzip.compress(f"{HEADER}1,0,0\n".encode()), "app.csv.10.gz")
    for number, name in enumerate(["app.csv.2", "app.csv.1", "app.csv"], 2):
        saved(tmp_path, f"{HEADER}{number},1,0\n", name)
    saved(tmp_path, "", "later.csv")
    assert observations(read(tmp_path)) == [1, 2, 3, 4]


@pytest.mark.parametrize("pattern", ["part{}.csv", "day={}/log.csv"])
def test_numbered_files_are_read_in_natural_order(pattern, tmp_path):
    for day in (3, 11, 20, 100):
        saved(tmp_path, f"{HEADER}{day},0,0\n", pattern.format(day))
    assert observations(read(tmp_path)) == [3, 11, 20, 100]


def test_a_hive_partition_is_a_column(tmp_path):
    table = pd.DataFrame({"observation": [1, 2], "action": ["new york", "oslo"], "reward": [5, 6]})
    table.to_parquet(tmp_path / "log", partition_cols=["action"])
    assert spaces_in(tmp_path / "log").action.space.names == ("new york", "oslo")
    assert read(tmp_path / "log")["action0"].tolist() == [0, 1]


def test_a_delta_table_is_refused(tmp_path):
    pd.read_csv(io.StringIO(PLAIN)).to_parquet(tmp_path / "part-0.parquet")
    saved(tmp_path, "{}", "_delta_log/0.json")
    with refused("Delta table.*Export"):
        read(tmp_path)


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


DAYS = "day,observation,action,reward\nMon,1,0,4\nTue,2,1,8\n"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (DAYS + "Total,3,1,12\n", 2),
        (DAYS + "Total,,,12\n", 2),
        (DAYS + "Total,12\n", 2),
        (DAYS + "Week 1 Total,3,1,12\nWed,1,0,5\nThu,1,1,5\nWeek 2 Total,2,1,10\nGrand Total,5,2,22\n", 4),
        (HEADER + "1,1,3\n" * 12 + "12,12,36\n", 12),
        ("brand,observation,action,reward\nShell,1,0,1\nTotal,2,1,0\nEsso,1,0,1\nTotal,2,1,1\n", 4),
    ],
    ids=["label", "no action", "short", "subtotals", "no label", "a brand"],
)
def test_only_a_row_that_adds_up_others_is_left_out(text, count, tmp_path):
    path = saved(tmp_path, text)
    assert len(read(path)) == count_decisions(DataSettings(path=path)) == count
    assert spaces_in(path).action.space.n <= 2


@pytest.mark.parametrize("null", ["NULL", "\\N", "nan"])
def test_a_null_stream_is_no_stream(null, tmp_path):
    assert read(saved(tmp_path, f"stream,{HEADER}{null},1,0,0\n{null},2,1,5\n"))["terminated"].all()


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


def test_json_lines_are_read_under_any_name(tmp_path):
    assert observations(read(saved(tmp_path, '{"observation": 4, "action": 0, "reward": 1}', "app.log"))) == [4]


def test_consecutive_numbers_stay_a_plain_choice(tmp_path):
    assert type(space := spaces_in(saved(tmp_path, HEADER + "1,4,0\n1,3,0\n")).action.space) is Discrete
    assert space.start == 3


def test_several_columns_of_names_are_one_choice_each(tmp_path):
    path = saved(tmp_path, "observation,colour,size,reward\n1,red,10,0\n2,blue,12,1\n")
    settings = {"columns": {"action": ["colour", "size"]}}
    assert [part.names for part in spaces_in(path, **settings).action.space.values()] == [("blue", "red"), (10, 12)]
    assert read(path, **settings)[["action0", "action1"]].tolist() == [(1, 0), (0, 1)]


def written(table, path):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_dict("records")))
    elif path.suffix == ".json":
        table.to_json(path, orient="records", date_format="iso", indent=2)
    else:
        getattr(table, f"to_{path.suffix[1:]}")(path)
    return path


@pytest.mark.parametrize("form", ["parquet", "jsonl", "json", "pandas", "arrow", "indexed", "categorical", "zoned"])
def test_each_format_gives_the_same_rows(form, tmp_path):
    table = shop_log(0, 50)
    in_memory = {
        "pandas": table,
        "arrow": pyarrow.table(table),
        "indexed": table.set_index("time"),
        "categorical": table.astype({"Device": "category", "offer": "category"}),
        "zoned": table.assign(time=table["time"].dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")),
    }
    data = in_memory[form] if form in in_memory else written(table, tmp_path / f"log.{form}")
    expected = read(written(table, tmp_path / "log.csv"), columns=SHOP_COLUMNS)
    assert read(data, columns=SHOP_COLUMNS).tobytes() == expected.tobytes()
    assert expected["reward"].tolist() == (-table["loss"]).tolist()


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("log.csv", data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("ending", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", zipped)]
)
def test_a_compressed_file_is_read_unless_it_is_cut_short(ending, pack, tmp_path):
    assert observations(read(saved(tmp_path, pack(PLAIN.encode()), f"log.csv.{ending}"))) == [7, 8]
    with refused("cannot be unpacked"):
        read(saved(tmp_path, pack(PLAIN.encode())[:-9], f"log.csv.{ending}"))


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


def test_a_tensor_column_is_read(tmp_path):
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8, dtype=np.float32).reshape(2, 2, 2))
    table = pyarrow.table({"observation": tensors, "action": [0, 1], "reward": [1, 0]})
    pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    assert observations(read(tmp_path / "log.parquet")) == observations(read(table)) == list(range(8))


def test_the_fields_of_a_json_object_are_features_in_any_order(tmp_path):
    saved(tmp_path, '{"observation": {"cpu": 1, "queue": 2}, "action": 0, "reward": 1}\n\n', "1.jsonl")
    saved(tmp_path, '{"reward": 1, "action": 1, "observation": {"queue": 4, "cpu": 3}}', "2.jsonl")
    assert observations(read(tmp_path)) == [1, 2, 3, 4]


def test_json_that_was_cut_short_is_refused(tmp_path):
    with refused("not valid JSON"):
        read(saved(tmp_path, '{"observation": 1, "action": 0, "reward": 1}\n{"observation": 2, "act', "log.jsonl"))


def test_the_headers_of_joined_files_are_left_out(tmp_path):
    assert observations(read(saved(tmp_path, PLAIN + "\ufeff" + PLAIN))) == [7, 8, 7, 8]


def test_joined_files_with_another_order_of_columns_are_refused(tmp_path):
    with refused("row 4.*another order"):
        read(saved(tmp_path, PLAIN + "reward,action,observation\n1,0,9\n"))


def test_utf16_is_read(tmp_path):
    assert observations(read(saved(tmp_path, PLAIN.encode("utf-16")))) == [7, 8]


def test_text_in_another_encoding_is_refused_until_that_is_named(tmp_path):
    path = saved(tmp_path, (HEADER + "café,0,1\n").encode("cp1252"))
    with refused("row 2, column observation.*data.encoding"):
        read(path)
    assert spaces_in(path, encoding="cp1252").observation.space.features[0].categories == ("café",)


@pytest.mark.parametrize("name", ["log [1].csv", "it's *.parquet", "a=b?.jsonl"])
def test_a_file_name_is_no_pattern(name, tmp_path):
    saved(tmp_path, HEADER + "0,0,0\n", "log 1.csv")
    assert observations(read(written(pd.read_csv(io.StringIO(PLAIN)), tmp_path / name))) == [7, 8]


def test_the_reader_can_load_no_extension():
    from tfdist.offline.tables import _database

    query = "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    assert _database().sql(query).fetchall() == [(False, False)]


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


def test_every_one_of_many_open_streams_is_linked(tmp_path, monkeypatch):
    monkeypatch.setattr("tfdist.offline.streams._MOST_WAITING_BYTES", 2**16)
    numbers = np.arange(30_000)
    table = pd.DataFrame({"stream": numbers % 15_000, "observation": numbers, "action": 0, "reward": 0})
    rows = read(written(table, tmp_path / "log.parquet"))
    assert (rows["next0"] - rows["frame0"])[~rows["truncated"]].ravel().tolist() == [15_000] * 15_000


def test_columns_that_are_not_read_are_not_held_cell_by_cell(tmp_path):
    names = "".join(f",unread{i}" for i in range(2000))
    path = saved(tmp_path, HEADER.strip() + names + "\n" + ("1,0,1" + ",0.25" * 2000 + "\n") * 500)
    tracemalloc.start()
    count = len(read(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 500
    assert peak < 6 * path.stat().st_size


def test_the_summary_says_what_was_read(tmp_path):
    shop_log(0, 40).assign(offer=["a\x1b[2J", "b"] * 20).to_csv(tmp_path / "march.csv", index=False)
    saved(tmp_path, "", "notes.xlsx")
    said = []
    settings = DataSettings(path=tmp_path, columns=SHOP_COLUMNS)
    list(read_rows(settings, spaces_in(tmp_path, columns=SHOP_COLUMNS), True, pytest.fail, say=said.append))
    assert said == [
        "Data: 40 decisions that stand alone.",
        f"  Read: {tmp_path / 'march.csv'}",
        "  Files left out: notes.xlsx",
        "  Columns used: observation from device, basket_(€), time; action from offer; cost from loss; "
        "probability from p",
        "  Columns left out: note",
        "  Observations: device (3 categories), basket_(€) (number, with gaps), time (time)",
        "  Actions: a\\x1b[2J (20), b (20)",
        "  Rewards: -1 to 0",
    ]


SALES = "city,size,promo,p,profit\n1,20,0,0.5,3\n2,30,1,0.5,4\n"
SALES_COLUMNS = {"observation": ["city", "size"], "action": "promo", "reward": "profit", "probability": "p"}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"observation": ["city", "Profit"]}, "profit is both the observation and the reward"),
        ({"observation": ["city", "promo"]}, "promo is both the observation and the action"),
        ({"observation": ["city", "p"]}, "p is both the observation and the probability"),
        ({"reward": None, "cost": "size"}, "size is both the observation and the cost"),
        ({"terminated": "city"}, "city is both the observation and the terminated"),
        ({"reward": "p"}, "p is both the reward and the probability"),
    ],
)
def test_a_column_with_two_roles_is_refused(change, said, tmp_path):
    with refused(said):
        read(saved(tmp_path, SALES), columns=SALES_COLUMNS | change)


@pytest.mark.parametrize("more", [{"stream": "city"}, {"next_observation": ["city", "profit"]}])
def test_a_column_may_also_name_the_stream_or_be_observed_next(more, tmp_path):
    assert observations(read(saved(tmp_path, SALES), columns=SALES_COLUMNS | more)).count(20) == 1


def test_a_feature_that_is_only_named_like_a_role_can_be_kept(tmp_path):
    path = saved(tmp_path, "probability,action,reward\n0.5,0,1\n")
    with refused(r"data\.columns\.probability=\[\]"):
        read(path, columns={"observation": "probability"})
    assert observations(read(path, columns={"observation": "probability", "probability": []})) == [0.5]


@pytest.mark.parametrize("text", [SALES, "Sales, March\n\n" + SALES.replace(",", ";").replace(".", ","), None])
def test_a_table_with_names_of_its_own_is_asked_which_column_is_which(text, tmp_path):
    data = saved(tmp_path, text) if text else pd.read_csv(io.StringIO(SALES))
    with refused(
        r"only city, size, promo, p, profit\. Name .*columns\.observation=.*columns\.action=.*columns\.reward="
    ):
        read(data)


@pytest.mark.parametrize("names", ["City, Size", "city;size", "[city, size]"])
def test_several_names_in_one_text_get_the_advice_to_write_a_list(names, tmp_path):
    with refused(r"write a list, as in \[city, size\]"):
        read(saved(tmp_path, SALES), columns=SALES_COLUMNS | {"observation": names})
    with refused(r"write a list, as in \[city, size\]"):
        read(saved(tmp_path, SALES), columns=SALES_COLUMNS, categories=names)


@pytest.mark.parametrize(
    ("columns", "said"), [("size", "has no size"), ("promo", "has no promo"), ("profit", "has no profit")]
)
@pytest.mark.parametrize(
    "text", [SALES, SALES.replace("\n1,", "\nOslo,").replace("\n2,", "\nRome,")], ids=["1", "Oslo"]
)
def test_a_table_to_score_is_told_which_of_the_runs_columns_it_lacks(text, columns, said, tmp_path):
    earlier = DataSettings(path=saved(tmp_path, text), columns=SALES_COLUMNS)
    later = with_columns_of(DataSettings(path=pd.read_csv(earlier.path).drop(columns=columns)), earlier)
    with refused(said):
        list(read_rows(later, spaces_in(earlier.path, columns=SALES_COLUMNS), True, print, is_scoring=True))


def test_a_table_that_lacks_a_feature_under_its_usual_name_is_told_which(tmp_path):
    spaces = spaces_in(saved(tmp_path, "observation_city,observation_size,action,reward\nOslo,2,0,1\n"))
    with refused("has no observation_size"):
        read(saved(tmp_path, "observation_city,action,reward\nOslo,0,1\n"), spaces)


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "values"])
def test_json_in_another_of_pandas_layouts_gets_the_advice_to_save_records(orient, indent, tmp_path):
    pd.read_csv(io.StringIO(PLAIN)).set_axis([7, 3]).to_json(tmp_path / "log.json", orient=orient, indent=indent)
    with refused('orient="records"'):
        read(tmp_path / "log.json")


def test_a_file_of_one_nested_object_is_one_decision(tmp_path):
    path = saved(tmp_path, '{"obs": {"cpu": 4}, "outcome": {"action": 0, "reward": 1}}', "log.json")
    columns = {"observation": "obs_cpu", "action": "outcome_action", "reward": "outcome_reward"}
    assert observations(read(path, columns=columns)) == [4]


@pytest.mark.parametrize("name", ["average", "sum", "mean", "total", "Total care"])
def test_an_action_that_is_named_like_a_total_is_kept(name, tmp_path):
    path = saved(tmp_path, HEADER + f"1,basic,1\n2,{name},0\n3,basic,1\n4,{name},1\n")
    assert observations(read(path)) == [1, 2, 3, 4]


@pytest.mark.parametrize("label", ["email Total", "Subtotal", "Sub-total:"])
@pytest.mark.parametrize("rewards", [(0, 0, 0), (0, 5, 5), (2, 4, 3)], ids=["a sum of 0", "one paid row", "an average"])
def test_subtotals_by_action_are_left_out_whatever_they_hold(label, rewards, tmp_path):
    emails = "1,email,{}\n2,email,{}\n3,{label},{}\n".format(*rewards, label=label)
    path = saved(tmp_path, HEADER + emails + "3,sms,1\n4,sms,1\n7,sms Total,2\n10,Grand Total,9\n")
    assert observations(read(path)) == [1, 2, 3, 4]
    assert spaces_in(path).action.space.names == ("email", "sms")


@pytest.mark.parametrize("width", [1, 12])
def test_subtotals_by_action_are_left_out_of_a_table_without_rewards(width, tmp_path):
    header = "".join(f"observation_{i}," for i in range(width)) + "action\n"
    actions = ["email", "email Total", "sms", "sms Total", "Grand Total"]
    path = saved(tmp_path, header + "".join("1," * width + f"{action}\n" for action in actions))
    assert spaces_in(path).action.space.names == ("email", "sms")
    assert count_decisions(DataSettings(path=path)) == 2


@pytest.mark.parametrize(
    "text",
    [
        DAYS + "Average,1.5,0.5,6\nTotal,3,1,12\n",
        "action,observation,reward\nred,1,4\nblue,2,8\nAverage,1.5,6\nTotal,3,12\n",
    ],
    ids=["numbers", "names"],
)
def test_several_rows_that_sum_up_a_table_are_left_out(text, tmp_path):
    assert observations(read(saved(tmp_path, text))) == [1, 2]


@pytest.mark.parametrize("gap", ["9", ""], ids=["plain numbers", "with a gap"])
def test_next_observations_follow_their_features_into_a_file_with_another_order(gap, tmp_path):
    saved(tmp_path, f"observation_a,observation_b,next_observation_a,next_observation_b,action,reward\n{gap},2,3,4,0,1")
    header = "observation_b,observation_a,next_observation_b,next_observation_a,action,reward\n"
    saved(tmp_path, header + "6,5,8,7,1,1", "more.csv")
    rows = read(tmp_path)
    assert (rows[f"frame{int(not gap)}"][1].tolist(), rows[f"next{int(not gap)}"][1].tolist()) == ([5, 6], [7, 8])


@pytest.mark.parametrize("gap", ["9", ""], ids=["plain numbers", "with a gap"])
@pytest.mark.parametrize(
    ("header", "observation", "following"),
    [
        ("s_b,s_a,b2,a2", ["s_b", "s_a"], ["b2", "a2"]),
        ("s_b,s_a,s2_b,s2_a", "s", "s2"),
        ("s_b,s_a,then_y,then_x", "s", "then"),
        ("s_b,s_a,s2_b,s2_a", ["s_a", "s_b"], "s2"),
        ("s_b,s_a,b2,a2", "s", ["a2", "b2"]),
    ],
    ids=["lists", "prefixes", "other endings", "a list and a prefix", "a prefix and a list"],
)
def test_renamed_next_observations_take_the_order_of_the_runs_features(header, observation, following, gap, tmp_path):
    first = saved(tmp_path, f"s_a,s_b,action,reward\n{gap},2,0,1\n1,3,1,1\n")
    spaces = spaces_in(first, columns={"observation": "s"})
    path = saved(tmp_path, f"{header},action,reward\n6,5,8,7,1,1\n", "later.csv")
    later = DataSettings(path=path, columns={"observation": observation, "next_observation": following})
    ((row,),) = read_rows(later, spaces, True, pytest.fail, features=["s_a", "s_b"])
    assert (row[f"frame{int(not gap)}"].tolist(), row[f"next{int(not gap)}"].tolist()) == ([5, 6], [7, 8])


def test_files_that_name_other_features_are_refused(tmp_path):
    saved(tmp_path, "observation_cpu,observation_queue,action,reward\n1,2,0,1", "1.csv")
    saved(tmp_path, "observation_cpu,observation_price,action,reward\n1,2,1,1", "2.csv")
    with refused("takes observation_cpu, observation_queue, but .*2.csv gives observation_cpu, observation_price"):
        read(tmp_path)


def test_a_stream_goes_on_in_a_file_that_writes_its_id_with_a_point(tmp_path):
    saved(tmp_path, f"stream,{HEADER}7,1,0,0\n", "1.csv")
    saved(tmp_path, f"stream,{HEADER}7.0,2,1,0\n", "2.csv")
    assert read(tmp_path)["next0"].ravel().tolist() == [2, 2]


def test_a_cost_does_not_stand_in_for_the_reward_that_a_run_learned(tmp_path):
    earlier = DataSettings(path=saved(tmp_path, SALES), columns=SALES_COLUMNS)
    later = with_columns_of(DataSettings(path=saved(tmp_path, SALES.replace("profit", "cost"), "new.csv")), earlier)
    with refused("has no profit"):
        list(read_rows(later, spaces_in(earlier.path, columns=SALES_COLUMNS), True, print, is_scoring=True))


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
