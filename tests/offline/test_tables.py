"""Stored decisions, as people save them."""

import re

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from logs import read, saved

import tfdist
from tfdist.config.loading import load_config
from tfdist.core.spaces import Spaces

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
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "trailing separators": CLEAN.replace("e\n", "e,,,\n"),
    "spaces, as NumPy saves it": "# " + CLEAN.replace(",", " "),
    "thousands separators": CLEAN.replace("1e3", '"1,000"'),
    "thousands points": SEMICOLONS.replace("1e3", "1.000"),
    "thousands spaces": SEMICOLONS.replace("1e3", "1\u202f000,0"),
    "lists": "observation,action,reward,stream,terminated\n"
    '"[0.5, 1.125]",2,-1.5,a,\n[1.5 2.],0,0,b,1\n[ 2.5 -3],1,1000,a,yes',
}
SPACES = Spaces(Box(-np.inf, np.inf, (2,)), Discrete(3))


def is_the_clean_table(rows):
    rows = rows[np.argsort(rows["frame0"][:, 0])]
    assert rows["frame0"].tolist() == [[0.5, 1.125], [1.5, 2], [2.5, -3]]
    assert rows["next0"][0].tolist() == [2.5, -3]
    assert (rows["action0"].tolist(), rows["reward"].tolist()) == ([2, 0, 1], [-1.5, 0, 1000])
    return rows["terminated"].tolist() == [False, True, True]


@pytest.mark.parametrize("text", [CLEAN, *FORMS.values()], ids=["clean", *FORMS])
def test_each_way_of_saving_a_table_reads_the_same(text, tmp_path):
    assert is_the_clean_table(read(saved(tmp_path, text)))


def test_parquet_reads_the_same_in_any_layout(tmp_path):
    table = pd.read_csv(saved(tmp_path, CLEAN))
    table.to_parquet(tmp_path / "columns.parquet")
    assert is_the_clean_table(read(tmp_path / "columns.parquet"))
    table["Features"] = table[["observation_0", "observation_1"]].to_numpy().tolist()
    table.rename(columns={"reward": "Net Gain", "observation_0": "x", "observation_1": "y"}).to_parquet(
        tmp_path / "a.pq"
    )
    assert is_the_clean_table(read(tmp_path / "a.pq", columns={"observation": "features", "reward": "net gain"}))
    assert is_the_clean_table(read(tmp_path / "a.pq", columns={"observation": ["x", "y"], "reward": "Net Gain"}))
    with pytest.raises(tfdist.ConfigError, match="did you mean 'net_gain'"):
        read(tmp_path / "a.pq", columns={"observation": "features", "reward": "netgain"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN.replace("1.5,2,", "1.5,,"), "row 3, column observation_1: expected a finite number, but it is empty"),
        ("Title\n\n" + CLEAN.replace("1e3", "$5"), r"row 6, column reward: expected a plain number, but got '\$5'"),
        (CLEAN.replace("-1.5", "(1.5)"), "row 2, column reward: expected a plain number"),
        (CLEAN.replace("1e3", "inf"), "row 4, column reward: expected a finite number"),
        (CLEAN.replace(",0,0,", ",3,0,"), r"row 3, column action: expected a whole number in Discrete\(3\), but got 3"),
        (CLEAN.replace("b,true", "b,2"), "row 3, column terminated: expected true or false"),
        (CLEAN.replace("-1.5", "-1,5"), "row 2: it has more cells than the header's 6"),
        (CLEAN + "3.5,9\n", "row 5, column .*: the row ends before"),
        (CLEAN.replace(",b,", ',"b,c,'), "row 3: a quote opens a cell"),
        ("", "is empty"),
        (CLEAN.replace("observation_1", "observation_2"), "has observation_2, but no observation_1"),
        (CLEAN.replace("reward", "gain"), "has no column reward, only .*gain"),
        (CLEAN.replace("stream", "Reward"), "2 columns named reward"),
        (CLEAN.replace("action", "choice"), "has no column action, only .*choice"),
        ("cpu,backend,reward\n1,2,3", "has no column observation or action, only cpu, backend, reward"),
        ("0.5,web,3\n1.5,db,2", "has no header row; it begins '0.5,web,3'"),
        (CLEAN.encode("utf-16-le").decode("latin-1"), "data.encoding=utf-16-le"),
        (CLEAN.splitlines()[0], "holds no decision"),
    ],
    ids=lambda value: value[:40] if "\n" not in value else "",
)
def test_a_table_that_cannot_be_read_is_refused_at_its_cell(text, said, tmp_path):
    with pytest.raises(tfdist.ConfigError, match=said):
        read(saved(tmp_path, text), SPACES)


@pytest.mark.parametrize(("rewards", "expected"), [(("", -1, -4), [-4, -1, -4]), ((2, "", 1), [2, 0, 1])])
def test_a_missing_reward_is_the_worst_one_but_at_most_0(rewards, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("tfdist.offline.rows._CHUNK_ROWS", 1)
    said, text = [], "observation,action,reward\n" + "".join(f"0,1,{reward}\n" for reward in rewards)
    assert read(saved(tmp_path, text), warn=said.append)["reward"].tolist() == expected
    assert "1 of 3 decisions have no reward" in said[0]


def test_a_row_of_a_nested_space_is_checked_against_its_mask(tmp_path):
    spaces = Spaces(Dict(load=Box(0, 1, (1,)), zone=Discrete(2, start=5)), Discrete(2, start=1), masked=True)
    text = "observation_load,observation_zone,action,reward,action_mask\n0.5,6,2,1,[0 1]\n"
    (row,) = read(saved(tmp_path, text), spaces)
    assert (row["frame1"], row["action0"], row["frame2"].tolist(), row["terminated"]) == (6, 1, [False, True], True)
    with pytest.raises(tfdist.ConfigError, match="row 2, column action: expected an action that the mask allows"):
        read(saved(tmp_path, text.replace("[0 1]", "[1 0]")), spaces)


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


def test_a_later_key_joins_the_section_of_one_word():
    config = load_config(
        LIVE, ["deployment=Gated", "deployment.share=0.2", "algorithm=dqn", "data=a.csv", "data.columns.reward=Gain"]
    )
    assert (config.deployment.mode, config.deployment.share) == ("gated", 0.2)
    assert (config.data.path, config.data.columns) == ("a.csv", {"reward": ("Gain",)})
