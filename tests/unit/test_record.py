"""An agent's record, with no trainer."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from processes import free_address, wait_until

import tfdist
from tfdist.config.data import DataSettings
from tfdist.data.datasets import read_rows, spaces_of
from tfdist.live import exchange, record
from tfdist.live.packing import join_rows

SPACES = {"observation_space": Box(-9, 9, (2,)), "action_space": Discrete(3, start=1)}


@pytest.fixture(autouse=True)
def closing_at_once(monkeypatch):
    monkeypatch.setattr(exchange, "_CONNECT_SECONDS", 0)


@pytest.fixture
def writing_when_told(monkeypatch):
    monkeypatch.setattr(record, "_WRITING_SECONDS", 1000)


def agent_in(folder, **options):
    return tfdist.Agent(free_address(), **SPACES | options, record=folder)


def stored(folder):
    settings = DataSettings(path=folder)
    rows = np.concatenate(list(read_rows(settings, spaces_of(settings, None, None), False, pytest.fail)))
    return rows[np.argsort(rows["reward"])]


def test_each_decision_is_a_row_that_reads_back_as_its_transition(tmp_path):
    with agent_in(tmp_path) as agent:
        first, alone = agent.act([1, 1], stream="a", mask=[1, 1, 0]), agent.act([5, 5])
        second = agent.act([2, 2], stream="a", mask=[0, 0, 1])
        agent.end_episode("a", [3, 3], truncated=True, mask=[0, 1, 1])
        for decision, reward in ((second, 2), (alone, 3), (first, 1)):
            agent.reward(decision.id, reward)
    assert (first.probability, second.probability, alone.probability) == (0.5, 1, 1 / 3)
    table, rows = pd.read_parquet(tmp_path).sort_values("reward"), stored(tmp_path)
    assert table[["id", "action", "probability"]].to_numpy(object).tolist() == [
        [one.id, one.action, one.probability] for one in (first, second, alone)
    ]
    assert (rows["next0"][:2, 0].tolist(), rows["next1"][:2].tolist()) == ([2, 3], [[0, 0, 1], [0, 1, 1]])
    assert (rows["terminated"].tolist(), rows["truncated"].tolist()) == ([False, False, True], [False, True, False])
    assert (rows["action0"] + 1).tolist() == table["action"].tolist()


def test_nested_spaces_and_a_reward_that_never_came_are_recorded(tmp_path):
    observations, actions = (
        Dict(map=Box(0, 255, (2, 2), np.uint8), zone=Discrete(4)),
        Dict(on=MultiBinary(2), rate=Box(0, 4, (1,))),
    )
    with agent_in(tmp_path, observation_space=observations, action_space=actions, reward_timeout=0.01) as agent:
        decision = agent.act({"map": [[1, 2], [3, 4]], "zone": 3})
        wait_until(lambda: agent.stats()["expired"], "its end")
    (row,) = stored(tmp_path)
    assert (row["frame0"].tolist(), row["frame1"], row["probability"]) == ([[1, 2], [3, 4]], 3, 1 / 16)
    assert (row["action1"], np.isnan(row["reward"])) == (decision.action["rate"], True)


def test_what_a_killed_process_leaves_lets_late_rewards_count_and_no_row_comes_twice(tmp_path, writing_when_told):
    with agent_in(tmp_path / "before", fallback=lambda _: 2) as agent:
        paid, late, going_on = agent.act([0, 0]), agent.act([1, 1]), agent.act([2, 2], stream=7)
        agent.reward(paid.id, 0), agent.reward(going_on.id, 2)
        agent._record._write()
        shutil.copytree(tmp_path / "before", tmp_path / "after")
    with agent_in(tmp_path / "after") as agent:
        assert (agent.stats()["open"], agent.stats()["backlog"]) == (2, 1)
        assert (agent.reward(late.id, 1), agent.reward(late.id, 1), agent.reward(paid.id, 9)) == (True, False, False)
        assert agent.reward(going_on.id + 5, 9) is False, "it may have been made in the last second"
        agent.reward(agent.act([3, 3], stream=7).id, 3)
    rows = stored(tmp_path / "after")
    assert (rows["reward"].tolist(), rows["next0"][2, 0], paid.probability) == ([0, 1, 2, 3], 3, None)
    with agent_in(tmp_path / "after") as agent:
        assert (agent.stats()["open"], agent.stats()["backlog"]) == (0, 4)


def test_a_decision_that_ends_while_the_rows_are_written_gets_its_row_after_a_kill(
    tmp_path, writing_when_told, monkeypatch
):
    with agent_in(tmp_path / "before") as agent, monkeypatch.context() as patch:
        agent.reward(agent.act([0, 0]).id, 0), agent.reward(agent.act([1, 1], stream="a").id, 1)
        add = agent._record._files.add
        patch.setattr(agent._record._files, "add", lambda *rows: (add(*rows), agent.act([2, 2], stream="a")))
        agent._record._write()
        shutil.copytree(tmp_path / "before", tmp_path / "after")
    for _ in range(2):
        agent_in(tmp_path / "after").close()
        rows = stored(tmp_path / "after")
        assert (rows["reward"].tolist(), rows["next0"][-1, 0]) == ([0, 1], 2)


def test_so_does_one_that_was_on_its_way_to_the_trainer(tmp_path, writing_when_told):
    with agent_in(tmp_path / "before") as agent:
        agent.reward(agent.act([0, 0]).id, 5)
        agent._record.note_packet(agent._decisions.take(1), 1)
        shutil.copytree(tmp_path / "before", tmp_path / "after")
    for _ in range(2):
        agent_in(tmp_path / "after").close()
        assert pd.read_parquet(tmp_path / "after")["reward"].tolist() == [5]


def test_a_kill_between_the_rows_and_the_journal_gives_no_second_row_however_many_restarts_follow(
    tmp_path, writing_when_told, monkeypatch
):
    with agent_in(tmp_path / "0") as agent, monkeypatch.context() as patch:
        late = agent.act([0, 0])
        agent._record._write()
        agent.reward(late.id, 0)
        patch.setattr(agent._record._journal, "write", lambda *_: shutil.copytree(tmp_path / "0", tmp_path / "1"))
        agent._record._write()
    with agent_in(tmp_path / "1") as agent:
        agent.reward(agent.act([1, 1]).id, 1)
    with agent_in(tmp_path / "1") as agent:
        assert agent.reward(late.id, 0)
    assert stored(tmp_path / "1")["reward"].tolist() == [0, 1]


def test_two_agents_share_a_folder_and_one_with_other_spaces_is_refused(tmp_path):
    with agent_in(tmp_path) as one, agent_in(tmp_path) as other:
        one.reward(one.act([0, 0]).id, 1), other.reward(other.act([0, 0]).id, 2)
    assert stored(tmp_path)["reward"].tolist() == [1, 2]
    with pytest.raises(tfdist.ConfigError, match=r"record: .* is for observations"):
        agent_in(tmp_path, action_space=Discrete(2))


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE decisions SET plain = '[null]'",
        "UPDATE decisions SET arrays = x'00'",
        "UPDATE agent SET spaces = '{'",
        "ALTER TABLE decisions RENAME id TO other",
    ],
)
def test_a_damaged_journal_is_named_and_deleting_it_keeps_the_rows(tmp_path, damage):
    with agent_in(tmp_path) as agent:
        agent.reward(agent.act([0, 0]).id, 1)
    with contextlib.closing(sqlite3.connect(tmp_path / ".0.sqlite")) as database, database:
        database.execute(damage)
    with pytest.raises(tfdist.ConfigError, match=r"record: cannot use .*\.0\.sqlite .* delete it"):
        agent_in(tmp_path)
    (tmp_path / ".0.sqlite").unlink()
    agent_in(tmp_path).close()
    assert stored(tmp_path)["reward"].tolist() == [1]


def test_the_oldest_files_go_and_no_others(tmp_path, writing_when_told):
    (tmp_path / "mine.txt").write_text("kept")
    with agent_in(tmp_path, record_bytes=20_000) as agent:
        for number in range(2000):
            agent.reward(agent.act([0, 0]).id, number)
            if number % 100 == 99:
                agent._record._write()
    assert 20_000 < 2 * sum(path.stat().st_size for path in tmp_path.glob("*.parquet")) < 60_000
    assert (stored(tmp_path)["reward"][-1], (tmp_path / "mine.txt").exists()) == (1999, True)


def test_the_service_goes_on_when_the_record_cannot_be_written(tmp_path):
    with agent_in(tmp_path / "record") as agent:
        (tmp_path / "record").rename(tmp_path / "moved")
        agent.reward(agent.act([0, 0]).id, 1)
        assert "record: cannot write" in wait_until(lambda: agent.stats()["error"], "the complaint")
        (tmp_path / "moved").rename(tmp_path / "record")
    assert stored(tmp_path / "record")["reward"].tolist() == [1]


def ends_beside_a_busy_thread(work):
    """This thread never lets go of the GIL by itself. A wait for it on each row would add up to minutes."""
    thread, deadline = threading.Thread(target=work, daemon=True), time.monotonic() + 30
    thread.start()
    while thread.is_alive() and time.monotonic() < deadline:
        pass
    return not thread.is_alive()


def test_the_record_keeps_up_with_a_busy_service(tmp_path, writing_when_told):
    with agent_in(tmp_path, fallback=lambda _: 2, buffer_size=20_000) as agent:
        for number in range(40_000):  # half are written to the journal, and half deleted from it
            agent.reward(agent.act([0, 0]).id, number)
        assert ends_beside_a_busy_thread(agent._record._write)
    with agent_in(tmp_path) as agent:
        assert (agent.stats()["backlog"], len(pd.read_parquet(tmp_path))) == (20_000, 40_000)


def test_so_does_the_joining_of_large_observations():
    rows = [[np.full((1, 256, 256), number, np.uint8)] for number in range(100)]
    assert np.array_equal(join_rows(rows)[0], np.concatenate([frame for (frame,) in rows]))
    assert ends_beside_a_busy_thread(lambda: [len(join_rows(rows)) for _ in range(300)])


def test_the_first_write_imports_nothing_which_would_take_seconds_in_a_busy_service(tmp_path):
    code = """
import os, sys, tfdist
from gymnasium.spaces import Discrete
agent = tfdist.Agent(sys.argv[1], observation_space=Discrete(2), action_space=Discrete(2), record="record")
agent.reward(agent.act(0).id, 1)
before = set(sys.modules)
agent._record._write()
print(sorted(name for name in set(sys.modules) - before if name.startswith(("pandas", "pyarrow"))), flush=True)
os._exit(0)
"""
    assert subprocess.check_output([sys.executable, "-c", code, free_address()], cwd=tmp_path, timeout=60) == b"[]\n"


@pytest.mark.slow
def test_a_kill_of_a_busy_service_would_lose_under_a_second_at_any_moment(tmp_path, monkeypatch):
    """It needs an idle machine. The loop lets go of the GIL too briefly for a waiting thread to get it."""
    space = Dict(map=Box(0, 255, (10, 10, 4), np.uint8), flags=MultiBinary(2), load=Box(0, 1, (3,)))
    with agent_in(tmp_path, observation_space=space) as agent:
        write, kept_until, losses = agent._record._journal.write, [time.time()], []

        def noting(entries, next_id):
            write(entries, next_id)
            kept_until.append(max(entry.clock for entry in entries))

        monkeypatch.setattr(agent._record._journal, "write", noting)
        observation = space.sample()
        while time.time() < kept_until[0] + 20:
            agent.reward(agent.act(observation).id, sum(number * number for number in range(2000)))
            losses.append(time.time() - kept_until[-1])
    print(f"{len(losses):,} decisions; a kill would have lost at most {max(losses):.2f} s")
    assert max(losses) < 1
