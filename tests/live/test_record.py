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
from tfdist.core.spaces import Spaces
from tfdist.live.agent import exchange, record
from tfdist.live.agent.outbox import encode_packet, join_rows
from tfdist.live.trainer.inbox import AgentInbox
from tfdist.live.trainer.service import decode_packet
from tfdist.offline.datasets import read_rows, spaces_of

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


def test_an_unrewarded_decision_in_nested_spaces_is_recorded(tmp_path):
    observations, actions = (
        Dict(map=Box(0, 255, (2, 2), np.uint8), zone=Discrete(4)),
        Dict(on=MultiBinary(2), rate=Box(0, 4, (1,))),
    )
    with agent_in(tmp_path, observation_space=observations, action_space=actions, reward_timeout=0.01) as agent:
        decision = agent.act({"map": [[1, 2], [3, 4]], "zone": 3})
        wait_until(lambda: agent.stats()["missing_rewards"], "its end")
    (row,) = stored(tmp_path)
    assert (row["frame0"].tolist(), row["frame1"], row["probability"]) == ([[1, 2], [3, 4]], 3, 1 / 16)
    assert (row["action1"], np.isnan(row["reward"])) == (decision.action["rate"], True)


def test_a_reward_that_crosses_a_kill_counts_once(tmp_path, writing_when_told):
    with agent_in(tmp_path / "before", fallback=lambda _: 2) as agent:
        paid, late, going_on = agent.act([0, 0]), agent.act([1, 1]), agent.act([2, 2], stream=7)
        agent.reward(paid.id, 0), agent.reward(going_on.id, 2)
        agent._record._write()
        shutil.copytree(tmp_path / "before", tmp_path / "after")
    with agent_in(tmp_path / "after") as agent:
        assert (agent.stats()["open"], agent.stats()["backlog"]) == (2, 1)
        assert (agent.reward(late.id, 1), agent.reward(late.id, 1), agent.reward(paid.id, 9)) == (True, False, False)
        assert agent.reward(going_on.id + 5, 9), "it may have been made in the last second, and be with the trainer"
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


def test_a_decision_on_its_way_to_the_trainer_gets_its_row_after_a_kill(tmp_path, writing_when_told):
    with agent_in(tmp_path / "before") as agent:
        agent.reward(agent.act([0, 0]).id, 5)
        agent._record.note_packet(agent._decisions.take(1), 1)
        shutil.copytree(tmp_path / "before", tmp_path / "after")
    for _ in range(2):
        agent_in(tmp_path / "after").close()
        assert pd.read_parquet(tmp_path / "after")["reward"].tolist() == [5]


def test_a_kill_before_the_journal_is_written_gives_no_second_row(tmp_path, writing_when_told, monkeypatch):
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


def test_two_agents_share_a_folder(tmp_path):
    with agent_in(tmp_path) as one, agent_in(tmp_path) as other:
        one.reward(one.act([0, 0]).id, 1), other.reward(other.act([0, 0]).id, 2)
    assert stored(tmp_path)["reward"].tolist() == [1, 2]


@pytest.mark.parametrize("closes_first", ["old", "new"])
def test_a_reward_that_reaches_the_next_process_of_a_rolling_restart_is_recorded(tmp_path, closes_first):
    old, new = agent_in(tmp_path), agent_in(tmp_path)
    decision = old.act([0, 0])
    assert [new.reward(decision.id, 1), new.reward(decision.id, 2)] == [True, False]
    for agent in (old, new) if closes_first == "old" else (new, old):
        agent.close()
    with agent_in(tmp_path):
        wait_until(lambda: list(tmp_path.glob("*.parquet")), "the row", 20)
    assert stored(tmp_path)["reward"].tolist() == [1]


def test_a_record_for_other_spaces_is_refused(tmp_path):
    agent_in(tmp_path).close()
    with pytest.raises(tfdist.ConfigError, match=r"record: .* is for observations"):
        agent_in(tmp_path, action_space=Discrete(2))


def test_a_record_goes_on_when_the_keys_of_a_dict_are_in_another_order(tmp_path):
    features = [("load", Box(0, 9, (1,))), ("delay", Box(0, 9, (1,)))]
    choices = [("zone", Discrete(3)), ("backend", Discrete(3))]
    observation = {"load": [1], "delay": [2]}
    mask = {"zone": [0, 0, 1], "backend": [0, 1, 0]}
    waiting = []
    for step in (1, -1, -1):
        spaces = {"observation_space": Dict(features[::step]), "action_space": Dict(choices[::step])}
        with agent_in(tmp_path, **spaces) as agent:
            assert all(agent.reward(number, 1) for number in waiting)
            agent.reward(agent.act(observation, mask=mask).id, 1)
            waiting = [agent.act(observation, mask=mask).id]
    rows = stored(tmp_path)
    found = [rows[name].tolist() for name in ("frame0", "frame1", "frame2", "action0", "action1")]
    assert found == [[value] * 5 for value in ([1], [2], [0, 0, 1, 0, 1, 0], 2, 1)]


def test_masks_are_read_in_the_order_of_keys_that_their_file_has(tmp_path):
    choices = [("zone", Discrete(3)), ("backend", Discrete(2))]
    for name, step in (("east", 1), ("west", -1)):
        with agent_in(tmp_path / name, action_space=Dict(choices[::step])) as agent:
            agent.reward(agent.act([1, 2], mask={"zone": [0, 0, 1], "backend": [1, 0]}).id, 1)
    assert stored(tmp_path)["frame1"].tolist() == [[0, 0, 1, 1, 0]] * 2


@pytest.mark.parametrize("dtypes", [(np.float32, np.float64), (np.float64, np.float32)])
def test_a_waiting_decision_outlasts_a_change_of_its_observations_precision(tmp_path, dtypes):
    before, after = (Box(-9, 9, (2,), dtype) for dtype in dtypes)
    with agent_in(tmp_path, observation_space=before, fallback=lambda _: 3) as agent:
        decision = agent.act([1, 2])
    with agent_in(tmp_path, observation_space=after) as agent:
        assert agent.reward(decision.id, 1)
    (row,) = pd.read_parquet(tmp_path).itertuples()
    assert (row.observation.tolist(), row.action) == ([1, 2], 3)


@pytest.mark.parametrize("was_sent", [False, True])
def test_each_episode_of_an_adopted_journal_is_counted_once(tmp_path, writing_when_told, was_sent):
    spaces = Spaces.live(*SPACES.values())
    inbox = AgentInbox(spaces, 0, False, True, threading.RLock(), "")

    def send(agent):
        entries = agent._decisions.take(9)
        agent._record.note_packet(entries, 1)
        assert inbox.put(agent._record.sender, 1, decode_packet(encode_packet(entries, spaces), spaces, ""))

    with agent_in(tmp_path) as new:
        with agent_in(tmp_path) as old:
            for stream, reward in (("s", 1), ("s", 2), (None, 7)):
                old.reward(old.act([0, 0], stream=stream).id, reward)
            old.end_episode("s")
            if was_sent:
                send(old)
        new._record._adopt_journals()
        assert new.stats()["backlog"] == 3
        send(new)
    episodes = inbox.take_uncounted().dropped[0].episodes
    assert sorted((episode.total_reward, episode.length) for episode in episodes) == [(3, 2), (7, 1)]
    assert inbox.queue.rows == 3


@pytest.mark.parametrize(
    ("damage", "backlog"),
    [
        ("UPDATE decisions SET plain = '[null]' WHERE id = (SELECT min(id) FROM decisions)", 1),
        ("UPDATE decisions SET arrays = x'00' WHERE id = (SELECT min(id) FROM decisions)", 1),
        ("UPDATE agent SET spaces = '{'", 0),
        ("ALTER TABLE decisions RENAME id TO other", 0),
        (None, 0),
    ],
)
def test_a_damaged_journal_costs_only_what_is_damaged(tmp_path, damage, backlog):
    with agent_in(tmp_path) as agent:
        decisions = [agent.act([0, 0]) for _ in range(2)]
        agent.reward(decisions[0].id, 1), agent.reward(decisions[1].id, 2)
    with contextlib.closing(sqlite3.connect(tmp_path / ".0.sqlite")) as database, database:
        database.execute(damage or "SELECT 1")
    if not damage:
        (tmp_path / ".0.sqlite").write_bytes(b"noise" * 999)
    with agent_in(tmp_path) as agent:
        assert (agent.stats()["backlog"], "damaged" in agent.stats()["error"]) == (backlog, True)
        agent.reward(decisions[0].id, 9)
    assert stored(tmp_path)["reward"].tolist() == [1, 2]


def test_no_file_is_deleted_unless_record_bytes_is_set(tmp_path):
    with (old := tmp_path / "decisions-20200101T000000000000-0.parquet").open("wb") as file:
        file.truncate(2**32)
    with agent_in(tmp_path) as agent:
        agent.reward(agent.act([0, 0]).id, 1)
    assert old.exists()


def test_a_new_record_is_its_owners_alone(tmp_path):
    with agent_in(tmp_path / "record") as agent:
        agent.reward(agent.act([0, 0]).id, 1)
        agent._record._write()
        assert {path.stat().st_mode & 0o077 for path in [tmp_path / "record", *tmp_path.glob("record/*")]} == {0}


def test_float64_values_are_kept_exactly_across_a_restart(tmp_path):
    spaces = {"observation_space": Box(0, 2e9, (1,), np.float64), "action_space": Box(0, 1, (), np.float64)}
    with agent_in(tmp_path, **spaces, fallback=lambda _: 0.1) as agent:
        decision = agent.act(np.array([1_700_000_001.5]), stream="s")
        agent.end_episode("s", [1_700_000_002.5], truncated=True)
    with agent_in(tmp_path, **spaces) as agent:
        agent.reward(decision.id, 1)
    (row,) = pd.read_parquet(tmp_path).itertuples()
    assert (row.observation[0], row.next_observation[0], row.action) == (1_700_000_001.5, 1_700_000_002.5, 0.1)


@pytest.mark.parametrize("timeout", [60, 0.01], ids=["closed", "idle"])
def test_a_stream_that_nobody_ended_is_truncated(tmp_path, timeout):
    with agent_in(tmp_path, reward_timeout=timeout, missing_reward=1) as agent:
        agent.reward(agent.act([0, 0], stream="s").id, 1)
        wait_until(lambda: timeout == 60 or agent.stats()["backlog"], "its end")
    assert pd.read_parquet(tmp_path)[["terminated", "truncated"]].to_numpy().tolist() == [[False, True]]


def test_learning_from_a_record_leaves_out_only_the_rewards_that_a_restart_lost(tmp_path):
    with agent_in(tmp_path) as agent:
        agent.act([1, 1])
    with agent_in(tmp_path, reward_timeout=0.05) as agent:
        agent.reward(agent.act([2, 2]).id, -3), agent.act([3, 3])
        wait_until(lambda: agent.stats()["missing_rewards"] == 2, "both to be given up")
    settings, warnings = DataSettings(path=tmp_path), []
    rows = np.concatenate(list(read_rows(settings, spaces_of(settings, None, None), True, warnings.append)))
    assert (rows["frame0"][:, 0].tolist(), rows["reward"].tolist()) == ([2, 3], [-3, -3])
    assert pd.read_parquet(tmp_path)["reward"].isna().sum() == 2


def test_a_flipped_bit_is_never_read_as_other_rows(tmp_path):
    generator = np.random.default_rng(0)
    with agent_in(tmp_path) as agent:
        for number in range(200):
            agent.reward(agent.act(generator.normal(size=2), stream=number % 3 or None).id, number)
    (path,), whole = tmp_path.glob("*.parquet"), stored(tmp_path).tobytes()
    data, refused = path.read_bytes(), 0
    for bit in generator.choice(8 * len(data), 300, replace=False):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            assert stored(tmp_path).tobytes() == whole, f"byte {bit // 8} of {len(data)}"
        except tfdist.ConfigError:
            refused += 1
    assert refused > 290


def test_a_slow_trickle_of_decisions_seldom_rewrites_a_large_file(tmp_path, writing_when_told):
    generator = np.random.default_rng(0)
    with agent_in(tmp_path, observation_space=Box(0, 1, (100,))) as agent:
        for count in (2000, *[2] * 10):
            for observation in generator.random((count, 100), np.float32):
                agent.reward(agent.act(observation).id, 1)
            agent._record._write(at_once=False)
        assert len(pd.read_parquet(tmp_path)) == 2000
        shutil.copytree(tmp_path, killed := tmp_path.with_name("killed"))
    agent_in(killed, observation_space=Box(0, 1, (100,))).close()
    assert len(pd.read_parquet(killed)) == len(pd.read_parquet(tmp_path)) == 2020


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("room", [0, 100_000], ids=["full", "low"])
def test_a_service_that_starts_on_a_disk_with_no_room_records_once_there_is_some(small_disk, room, caplog):
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
    with agent_in(small_disk / "record") as agent:
        agent.reward(agent.act([0, 0]).id, 1)
        wait_until(lambda: "recording has stopped" in caplog.text, "the complaint", 20)
        assert not list(small_disk.glob("record/*.parquet"))
        (small_disk / "filler").unlink()
        wait_until(lambda: list(small_disk.glob("record/*.parquet")), "the row", 20)
    assert stored(small_disk / "record")["reward"].tolist() == [1]


def test_record_bytes_deletes_only_the_records_oldest_files(tmp_path, writing_when_told):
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
    """This thread never lets go of the GIL by itself. A wait for it on each row would pass the deadline."""
    thread, deadline = threading.Thread(target=work, daemon=True), time.monotonic() + 30
    thread.start()
    while thread.is_alive() and time.monotonic() < deadline:
        pass
    return not thread.is_alive()


def test_the_record_keeps_up_with_a_busy_service(tmp_path, writing_when_told):
    with agent_in(tmp_path, fallback=lambda _: 2, buffer_size=10_000) as agent:
        for number in range(20_000):  # half are written to the journal, and half deleted from it
            agent.reward(agent.act([0, 0]).id, number)
        assert ends_beside_a_busy_thread(agent._record._write)
    with agent_in(tmp_path) as agent:
        assert (agent.stats()["backlog"], len(pd.read_parquet(tmp_path))) == (10_000, 20_000)


def test_joining_large_observations_keeps_up_with_a_busy_service():
    rows = [[np.full((1, 256, 256), number, np.uint8)] for number in range(100)]
    specs = Spaces(Box(0, 255, (256, 256), np.uint8), Discrete(2)).frame_specs
    assert np.array_equal(join_rows(rows, specs)[0], np.concatenate([frame for (frame,) in rows]))
    assert ends_beside_a_busy_thread(lambda: [len(join_rows(rows, specs)) for _ in range(300)])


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

        def noting(entries, *others):
            write(entries, *others)
            kept_until.append(max(entry.clock for entry in entries))

        monkeypatch.setattr(agent._record._journal, "write", noting)
        observation = space.sample()
        while time.time() < kept_until[0] + 20:
            agent.reward(agent.act(observation).id, sum(number * number for number in range(2000)))
            losses.append(time.time() - kept_until[-1])
    print(f"{len(losses):,} decisions; a kill would have lost at most {max(losses):.2f} s")
    assert max(losses) < 1
