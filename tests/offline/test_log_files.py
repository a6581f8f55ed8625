"""Log files are read in any format, compression, encoding and order, and ragged text loses no row."""

import bz2
import gzip
import io
import lzma
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from logs import HEADER, SHOP_COLUMNS, observations, read, refused, saved, shop_log, spaces_in, written

from tfdist.config.data import DataSettings
from tfdist.offline.datasets import read_rows

PLAIN = HEADER + "7,0,2\n8,1,3\n"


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


def test_json_lines_are_read_under_any_name(tmp_path):
    assert observations(read(saved(tmp_path, '{"observation": 4, "action": 0, "reward": 1}', "app.log"))) == [4]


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
