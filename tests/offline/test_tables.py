"""Stored decisions, as people save them."""

import re

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

import tfdist
from tfdist.config.data import DataSettings
from tfdist.config.loading import load_config
from tfdist.core.spaces import Spaces
from tfdist.offline.datasets import read_rows, spaces_of
from tfdist.offline.rows import as_experience, row_type
from tfdist.offline.spool import Spool
from tfdist.offline.streams import StreamLinker

CLEAN = """observation_0,observation_1,action,reward,stream,terminated
0.5,1.125,2,-1.5,a,false
1.5,2,0,0,b,true
2.5,-3,1,1e3,a,true
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "a byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "capitals and spaces": CLEAN.upper().replace(",", " , ").replace("_", " "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "a title": "Decisions, March\nAction log, all zones\n\n" + CLEAN,
    "an index and a note": "\n".join(f"{i or ''},{row},caf\udce9" for i, row in enumerate(CLEAN.splitlines())),
    "lists": "observation,action,reward,stream,terminated\n"
    '"[0.5, 1.125]",2,-1.5,a,\n[1.5 2.],0,0,b,1\n[ 2.5 -3],1,1000,a,yes',
}
SPACES = Spaces(Box(-np.inf, np.inf, (2,)), Discrete(3))


def saved(folder, text):
    (folder / "log.csv").write_bytes(text.encode(errors="surrogateescape"))
    return folder / "log.csv"


def read(path, spaces=None, warn=pytest.fail, **columns):
    settings = DataSettings(path=path, columns=columns)
    rows = np.concatenate(list(read_rows(settings, spaces or spaces_of(settings, None, None), True, warn)))
    return rows[np.argsort(rows["frame0"].reshape(len(rows), -1)[:, 0])]


def is_the_clean_table(rows):
    assert rows["frame0"].tolist() == [[0.5, 1.125], [1.5, 2], [2.5, -3]]
    assert rows["next0"][0].tolist() == [2.5, -3]
    assert (rows["action0"].tolist(), rows["reward"].tolist()) == ([2, 0, 1], [-1.5, 0, 1000])
    return rows["terminated"].tolist() == [False, True, True]


@pytest.mark.parametrize("text", [CLEAN, *FORMS.values()], ids=["clean", *FORMS])
def test_each_way_of_saving_a_table_reads_the_same(text, tmp_path):
    assert is_the_clean_table(read(saved(tmp_path, text)))


def test_parquet_reads_the_same_with_lists_or_columns_and_other_names(tmp_path):
    table = pd.read_csv(saved(tmp_path, CLEAN))
    table.to_parquet(tmp_path / "columns.parquet")
    assert is_the_clean_table(read(tmp_path / "columns.parquet"))
    table["Features"] = table[["observation_0", "observation_1"]].to_numpy().tolist()
    table.rename(columns={"reward": "Net Gain", "observation_0": "x", "observation_1": "y"}).to_parquet(
        tmp_path / "a.pq"
    )
    assert is_the_clean_table(read(tmp_path / "a.pq", observation="features", reward="net gain"))
    assert is_the_clean_table(read(tmp_path / "a.pq", observation=["x", "y"], reward="Net Gain"))
    with pytest.raises(tfdist.ConfigError, match="did you mean 'net_gain'"):
        read(tmp_path / "a.pq", observation="features", reward="netgain")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN.replace("1.5,2,", "1.5,,"), "row 3, column observation_1: expected a finite number, but it is empty"),
        ("Title\n\n" + CLEAN.replace("1e3", "$5"), r"row 6, column reward: expected a plain number, but got '\$5'"),
        (CLEAN.replace("1e3", '"1,000"'), "row 4, column reward: 1,000 could be a thousand times"),
        (SEMICOLONS.replace("1e3", "1.000"), "row 4, column reward: 1.000 could be a thousand times"),
        (CLEAN.replace("-1.5", "(1.5)"), "row 2, column reward: expected a plain number"),
        (CLEAN.replace("1e3", "inf"), "row 4, column reward: expected a finite number"),
        (CLEAN.replace(",0,0,", ",3,0,"), r"row 3, column action: expected a whole number in Discrete\(3\), but got 3"),
        (CLEAN.replace("b,true", "b,2"), "row 3, column terminated: expected true or false"),
        (CLEAN.replace("-1.5", "-1,5"), "row 2, column 7: 7 cells are more than the header's 6"),
        (CLEAN + "Total,9\n", "row 5, column action: the row ends before it"),
        (CLEAN.replace("observation_1", "observation_2"), "has observation_2, but no observation_1"),
        (CLEAN.replace("reward", "cost"), "has no column reward, only .*cost"),
        (CLEAN.replace("stream", "Reward"), "2 columns named reward"),
        (CLEAN.replace("action", "choice"), "has no column action, only .*choice"),
        ("cpu,backend,reward\n1,2,3", "no header row with the columns observation and action"),
        (CLEAN.encode("utf-16").decode("latin-1"), "save it as CSV in UTF-8"),
        (CLEAN.splitlines()[0], "holds no decision"),
    ],
    ids=lambda value: value[:40] if "\n" not in value else "",
)
def test_a_table_that_cannot_be_read_is_refused_with_its_row_and_column(text, said, tmp_path):
    with pytest.raises(tfdist.ConfigError, match=said):
        read(saved(tmp_path, text), SPACES)


@pytest.mark.parametrize(("rewards", "expected"), [(("", -1, -4), [-4, -1, -4]), ((2, "", 1), [2, 0, 1])])
def test_a_missing_reward_is_the_worst_one_but_at_most_0(rewards, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("tfdist.offline.rows._CHUNK_ROWS", 1)
    said, text = [], "observation,action,reward\n" + "".join(f"0,1,{reward}\n" for reward in rewards)
    assert read(saved(tmp_path, text), warn=said.append)["reward"].tolist() == expected
    assert "1 of 3 decisions have no reward" in said[0]


def test_nested_parts_have_the_names_of_an_export_and_a_masked_action_is_refused(tmp_path):
    spaces = Spaces(Dict(load=Box(0, 1, (1,)), zone=Discrete(2, start=5)), Discrete(2, start=1), masked=True)
    text = "observation_load,observation_zone,action,reward,action_mask\n0.5,6,2,1,[0 1]\n"
    (row,) = read(saved(tmp_path, text), spaces)
    assert (row["frame1"], row["action0"], row["frame2"].tolist(), row["terminated"]) == (6, 1, [False, True], True)
    with pytest.raises(tfdist.ConfigError, match="row 2, column action: expected an action that the mask allows"):
        read(saved(tmp_path, text.replace("[0 1]", "[1 0]")), spaces)


def numbered(count):
    rows = np.zeros(count, row_type(SPACES))
    rows["frame0"] = rows["next0"] = np.arange(count)[:, None]
    rows["probability"] = np.nan
    return rows


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=30), st.integers(1, 8))
def test_each_row_is_followed_by_the_next_of_its_stream_however_the_table_is_cut(table, size):
    rows, linker = numbered(len(table)), StreamLinker(row_type(SPACES))
    rows["stream"], rows["terminated"] = zip(*table, strict=True)
    linked = np.concatenate([*(linker.add(rows[at : at + size]) for at in range(0, len(rows), size)), linker.end()])
    batch = as_experience(linked[:, None], SPACES)
    assert sorted(linked["frame0"][:, 0]) == list(range(len(table)))
    for position, row in enumerate(linked):
        stream, ends = table[number := int(row["frame0"][0])]
        later = [i for i in range(number + 1, len(table)) if table[i][0] == stream]
        assert (row["terminated"], row["truncated"]) == (ends, not (ends or later))
        if later and not ends:
            assert row["next0"][0] == later[0]
            assert batch.truncated[position, 0] != (later[:1] == linked["frame0"][position + 1 :][:1, 0].tolist())


@given(st.integers(1, 60), st.integers(1, 8), st.integers(0, 100))
def test_a_pass_over_the_spool_reads_every_row(count, length, first):
    spool = Spool(SPACES, None)
    spool.add(numbered(count))
    rows = spool.unrolls(range(first, first + -(-count // length)), length)
    spool.close()
    assert set(rows["frame0"][..., 0].ravel()) == set(range(count))


LIVE = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(2)}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"data": "log.csv"}, "ppo cannot learn from stored decisions"),
        ({"data": "log.csv", "algorithm": "dqn"}, "only fills the replay of dqn"),
        ({"env": "CartPole-v1", "algorithm": "iql"}, "give those as data=PATH"),
        ({"data": "log.csv", "algorithm": {"name": "iql", "hindsight": True}}, "hindsight: unknown key"),
        ({"data": "log.csv", "algorithm": "bc", "evaluation": True}, "no evaluation without evaluation.env"),
        ({"env": "CartPole-v1", "deployment": "gated"}, "deployment: it is for live agents"),
        ({**LIVE, "deployment": "shadow", "algorithm": "ppo"}, "ppo learns only from its own actions"),
        ({**LIVE, "deployment": {"shar": 0.2}}, "did you mean 'share'"),
    ],
)
def test_a_pair_of_settings_that_cannot_work_is_refused_by_name(settings, said):
    with pytest.raises(tfdist.ConfigError, match=said):
        tfdist.Config(**settings)


def test_one_word_and_a_later_key_make_one_section():
    config = load_config(
        LIVE, ["deployment=Gated", "deployment.share=0.2", "algorithm=dqn", "data=a.csv", "data.columns.reward=Gain"]
    )
    assert (config.deployment.mode, config.deployment.share) == ("gated", 0.2)
    assert (config.data.path, config.data.columns) == ("a.csv", {"reward": ("Gain",)})
