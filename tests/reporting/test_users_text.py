"""The names that users choose stay text: in the terminal, in metrics, in plots and in records."""

import contextlib
import io
import os
import shlex
import signal
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.spaces import Box, Dict, Discrete
from in_process import QUICK
from logs import read
from processes import free_address, rows

import tfdist
from tfdist.cli import main
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.spaces import Spaces

SMALL = {"algorithm": {"name": "ppo", "batch_steps": 32}, "model": {"hidden": [4]}, "evaluation": False, **QUICK}
SCREEN = "\x1b[2Jclear"


class OddKeys(toys.Match):
    def step(self, action):
        return *super().step(action)[:4], {"caf\udce9": 1.0, b"\xff": 2.0, SCREEN: 3.0}


def test_an_escape_in_a_name_leaves_a_plot_valid(tmp_path):
    (run := tmp_path / f"run{SCREEN}").mkdir()
    (run / "run.json").write_text('{"format": 1}')
    (run / "metrics.jsonl").write_text('{"steps": 1, "info/\\u001b[2Jclear": 2}\n')
    assert main(["plot", str(run), "--metric", f"info/{SCREEN}", "--output", str(tmp_path / "plot.svg")]) == 0
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


@pytest.fixture(scope="module")
def odd_run(tf, tmp_path_factory):
    """A run with odd keys in its `info` and a newline in its directory's name, and all that it has printed."""
    directory = tmp_path_factory.mktemp("odd") / "a\nForged"
    with contextlib.redirect_stderr(io.StringIO()) as said:
        for _ in range(2):  # the second finds the run finished
            tfdist.train(env=OddKeys, steps=32, directory=directory, **SMALL | {"progress": True})
    return directory, said.getvalue()


def test_an_info_key_that_is_not_utf8_reaches_the_metrics_as_utf8(odd_run):
    assert rows(odd_run[0] / "metrics.jsonl")[-1]["info/caf\\udce9"] == 1


def test_a_newline_in_a_directorys_name_starts_no_line(odd_run):
    said = odd_run[1]
    assert "a\\nForged" in said
    assert "\nForged" not in said


def test_a_newline_in_an_agents_name_starts_no_line():
    spaces = EnvSpaces.of_agents({"a\nForged": Spaces(Discrete(2), Discrete(2))}, most_active=1)
    assert "a\\nForged" in str(spaces)


def test_the_hint_to_resume_is_safe_in_a_shell(tf, tmp_path, capsys):
    directory = tmp_path / "it's $(date)"

    class Interrupt(tfdist.Callback):
        def on_update(self, update):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tfdist.train(env=toys.Match, directory=directory, callbacks=[Interrupt()], **SMALL | {"progress": True})
    assert f"again with {shlex.quote(f'directory={directory}')}." in capsys.readouterr().err


def test_a_record_with_an_action_part_named_mask_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("tfdist.live.agent.exchange._CONNECT_SECONDS", 0)
    spaces = {"observation_space": Box(0, 1, (1,)), "action_space": Dict(mask=Discrete(3), size=Discrete(2))}
    rule = {"fallback": lambda _: {"mask": 2, "size": 1}, "record": tmp_path}
    with tfdist.Agent(free_address(), **spaces, **rule) as agent:
        agent.reward(agent.act([0.5], mask=[0, 1, 1, 1, 1]).id, 1)
    (row,) = read(tmp_path)
    assert (row["action0"], row["action1"], row["frame1"].tolist()) == (2, 1, [False, True, True, True, True])


class LargeIds(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(toys.Match())
        self.action_space = Discrete(2, start=2**62)


def test_a_space_of_64_bit_ids_is_refused_with_a_fix(tf, tmp_path):
    with pytest.raises(tfdist.TfdistError, match="from 0"):
        tfdist.train(env=LargeIds, steps=32, directory=tmp_path, **SMALL)


@pytest.mark.parametrize("chosen", [2**63 - 1, np.uint64(2**64 - 1), 2**70])
def test_a_fallback_that_returns_a_64_bit_id_gets_a_clear_error(chosen, monkeypatch):
    monkeypatch.setattr("tfdist.live.agent.exchange._CONNECT_SECONDS", 0)
    spaces = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(2)}
    with tfdist.Agent(free_address(), **spaces, fallback=lambda _: chosen) as agent:  # noqa: SIM117
        with pytest.raises(tfdist.ConfigError, match="fallback"):
            agent.act([0.5])
