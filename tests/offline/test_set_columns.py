"""Logs whose observations hold sets: tables that list the items, and a live agent's record."""

import json

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from logs import read, saved
from processes import free_address

import tfdist
from tfdist.config.data import DataSettings
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.live.agent import exchange
from tfdist.offline.datasets import spaces_of
from tfdist.offline.rows import parts

NUMBER = Box(-np.inf, np.inf, ())
SPACE = Dict({"jobs": Sequence(Dict({"due": NUMBER, "size": NUMBER})), "load": NUMBER})
RULES = SetRules("jobs")
SPACES = Spaces(SPACE, Discrete(3), sets=RULES)
JOBS = [[{"due": 1.5, "size": 2}, {"due": 3, "size": 4}], [{"size": 6, "due": 5}]]
ROWS = [
    {"observation": {"jobs": jobs, "load": load}, "action": action, "reward": 1}
    for jobs, load, action in zip(JOBS, (7, 8), (1, 0), strict=True)
]
FRAMES = [[[1.5, 3, 0], [5, 0, 0]], [[2, 4, 0], [6, 0, 0]], [[1, 1, 0], [1, 0, 0]], [7, 8], [[1, 1, 0], [1, 0, 0]]]


def json_lines(folder, rows):
    return saved(folder, "\n".join(map(json.dumps, rows)), "log.jsonl")


def parquet(folder, rows):
    pd.DataFrame(rows).to_parquet(folder / "log.parquet")
    return folder / "log.parquet"


def csv(folder, rows):
    return saved(folder, pd.json_normalize(rows).to_csv(index=False))


def in_memory(_, rows):
    return pd.json_normalize(rows)


def by_field(row):
    jobs = {key: [job[key] for job in row["observation"]["jobs"]] for key in ("due", "size")}
    return {**row, "observation": {**row["observation"], "jobs": jobs}}


def frames_in(rows, stem="frame", room=3):
    return [array[:, :room].tolist() if array.ndim > 1 else array.tolist() for array in parts(rows, stem)]


@pytest.mark.parametrize("write", [json_lines, parquet, csv, in_memory])
@pytest.mark.parametrize("arrange", [dict, by_field])
def test_a_table_lists_whole_items_or_each_field(tmp_path, write, arrange):
    path = write(tmp_path, list(map(arrange, ROWS)))
    inferred = spaces_of(DataSettings(path=path), None, None, RULES)
    assert inferred.action.space == Discrete(64)
    assert frames_in(read(path, SPACES)) == frames_in(read(path, inferred)) == FRAMES


def test_a_list_of_objects_is_a_set_with_no_setting(tmp_path):
    spaces = spaces_of(DataSettings(path=json_lines(tmp_path, ROWS)), None, None)
    assert spaces.fits(Spaces(SPACE, Discrete(2)))


@pytest.mark.parametrize("write", [json_lines, parquet])
def test_the_whole_observation_may_be_a_set(tmp_path, write):
    rows = [{"obs": sets, "action": 0, "reward": 1} for sets in ([[1, 2]], [[3, 4], [5, 6]])]
    path = write(tmp_path, rows)
    spaces = spaces_of(DataSettings(path=path), None, None, SetRules("observation", 2))
    assert read(path, spaces)["frame0"].tolist() == [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]


def test_columns_may_be_named_by_their_keys_alone(tmp_path):
    path = json_lines(tmp_path, [{**row["observation"], "action": row["action"], "reward": 1} for row in ROWS])
    assert frames_in(read(path, SPACES)) == FRAMES


@pytest.mark.parametrize("write", [json_lines, parquet])
def test_masks_and_next_observations_are_read_beside_a_set(tmp_path, write):
    rows = [
        {**ROWS[0], "action_mask": [False, True], "next_observation": ROWS[1]["observation"], "done": False},
        {**ROWS[1], "action_mask": [True], "next_observation": None, "done": True},
    ]
    found = read(write(tmp_path, rows), SPACES.with_masks(True))
    assert frames_in(found)[-1] == [[0, 1, 0], [1, 0, 0]]
    assert frames_in(found, "next")[0][0] == [5, 0, 0]


@pytest.mark.parametrize(
    ("jobs", "action", "said"),
    [
        (JOBS[0] * 2, 0, "column observation_jobs: .* has 4 items, but at most 3 fit"),
        ([], 0, r"column action: observation\['jobs'\] is empty"),
        (None, 0, "column observation_jobs: expected a list of items, but it is empty"),
        (JOBS[0], 2, "column action: expected the index of a legal item, but got 2"),
        ([{"due": 1}], 0, r"column observation_jobs: .*\['size'\] is missing"),
        ([{"due": 1, "size": None}], 0, r"column observation_jobs: .*\['size'\] is not finite"),
        ([{"due": 1, "size": "big"}], 0, r"column observation_jobs: .*\['size'\] should be numbers"),
    ],
)
def test_a_bad_set_is_found_by_its_row(tmp_path, jobs, action, said):
    bad = {"observation": {"jobs": jobs, "load": 0}, "action": action, "reward": 0}
    with pytest.raises(tfdist.ConfigError, match=f"row 3, {said}"):
        read(json_lines(tmp_path, [*ROWS, bad]), SPACES)


def test_text_in_an_item_needs_a_space_that_leaves_it_out(tmp_path):
    path = json_lines(tmp_path, [{**ROWS[0], "observation": {"jobs": [{**JOBS[1][0], "id": "j7"}] * 2, "load": 0}}])
    with pytest.raises(tfdist.ConfigError, match=r"'observation_jobs.id' holds 'j7'.* Set observation_space"):
        spaces_of(DataSettings(path=path), None, None, RULES)
    assert frames_in(read(path, SPACES))[0] == [[5, 5, 0]]


@pytest.fixture
def agent_with(monkeypatch):
    monkeypatch.setattr(exchange, "_CONNECT_SECONDS", 0)
    spaces = {"observation_space": SPACE, "action_space": Discrete(3), "choose": "jobs"}
    return lambda **options: tfdist.Agent(free_address(), **spaces, **options)


def test_an_agents_record_reads_back_with_no_settings(tmp_path, agent_with):
    with agent_with(record=tmp_path) as agent:
        for row in ROWS:
            agent.reward(agent.act(row["observation"]).id, 1)
    rows = read(tmp_path)
    assert frames_in(rows) == FRAMES
    assert rows["probability"].tolist() == [0.5, 1]
    with pytest.raises(tfdist.ConfigError, match=r"is an item of observation\['jobs'\]; set `choose` too"):
        read(tmp_path, Spaces(SPACE, Discrete(3), True, sets=SetRules(max_items=3)))


def test_a_fallback_must_choose_an_item_that_exists(agent_with):
    refused = pytest.raises(tfdist.ConfigError, match=r"fallback: .*observation\['jobs'\] has no item 1")
    with agent_with(fallback=lambda observation: len(observation["jobs"])) as agent, refused:
        agent.act(ROWS[1]["observation"])
