"""Each column of a log gets its role, and features, next observations and streams are matched across files."""

import io

import numpy as np
import pandas as pd
import pytest
from logs import HEADER, observations, read, refused, saved, spaces_in, written

from tfdist.config.data import DataSettings
from tfdist.offline.datasets import read_rows, with_columns_of

SALES = "city,size,promo,p,profit\n1,20,0,0.5,3\n2,30,1,0.5,4\n"
SALES_COLUMNS = {"observation": ["city", "size"], "action": "promo", "reward": "profit", "probability": "p"}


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


@pytest.mark.parametrize("null", ["NULL", "\\N", "nan"])
def test_a_null_stream_is_no_stream(null, tmp_path):
    assert read(saved(tmp_path, f"stream,{HEADER}{null},1,0,0\n{null},2,1,5\n"))["terminated"].all()


def test_every_one_of_many_open_streams_is_linked(tmp_path, monkeypatch):
    monkeypatch.setattr("tfdist.offline.streams._MOST_WAITING_BYTES", 2**16)
    numbers = np.arange(30_000)
    table = pd.DataFrame({"stream": numbers % 15_000, "observation": numbers, "action": 0, "reward": 0})
    rows = read(written(table, tmp_path / "log.parquet"))
    assert (rows["next0"] - rows["frame0"])[~rows["truncated"]].ravel().tolist() == [15_000] * 15_000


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


def test_a_next_observation_in_one_cell_is_refused_until_the_order_of_its_numbers_is_clear(tmp_path):
    saved(tmp_path, 'observation_a,observation_b,next_observation,action,reward\n1,2,"[3,4]",0,1', "1.csv")
    saved(tmp_path, 'observation_b,observation_a,next_observation,action,reward\n6,5,"[7,8]",1,1', "2.csv")
    with refused(r"2\.csv .* another order.*data\.columns\.observation=\[observation_a,observation_b\]"):
        read(tmp_path)
    rows = read(tmp_path, columns={"observation": ["observation_a", "observation_b"]})
    assert (rows["frame0"].tolist(), rows["next0"].tolist()) == ([[1, 2], [5, 6]], [[3, 4], [7, 8]])
