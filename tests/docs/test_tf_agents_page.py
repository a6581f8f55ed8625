"""The page that ports a TF-Agents script. The scripts that import TF-Agents need it installed, so they are slow."""

import re
import sys

import pytest
from examples import numbers
from in_process import code_in
from processes import ROOT, TF_AGENTS, Command, install_beside

from tfdist.config.algorithms import BUILT_IN

EXAMPLE = (ROOT / "docs/examples/from_tf_agents.py").read_text()
FAR_ABOVE_RANDOM = 60


def test_the_page_quotes_its_example():
    assert code_in("docs/tf-agents.md", "tfdist.train(") in EXAMPLE


def test_the_example_learns(tmp_path, monkeypatch, capsys, tf):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLE.replace("workers=4", "workers=0, inference='tensorflow'"), {})
    assert numbers(r"Return: (\d+)", capsys.readouterr().out)[0] > FAR_ABOVE_RANDOM


def test_the_table_names_settings_that_exist():
    named = set(re.findall(r"`algorithm\.(\w+)`", (ROOT / "docs/tf-agents.md").read_text()))
    assert len(named) > 8
    assert named - {key for settings, _ in BUILT_IN.values() for key in settings.model_fields} == set()


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("left_out", ["+", "-"], ids=["before", "after"])
def test_each_side_of_the_diff_learns(left_out, tmp_path):
    env = install_beside(tmp_path, *TF_AGENTS)
    lines = code_in("docs/tf-agents.md", "DynamicStepDriver").splitlines()
    (tmp_path / "script.py").write_text("\n".join(line[1:] for line in lines if not line.startswith(left_out)))
    with Command([sys.executable, "script.py"], tmp_path, {**env, "TF_USE_LEGACY_KERAS": "1"}) as command:
        assert numbers(r"AverageReturn.*numpy=([\d.]+)", command.succeeds(600))[0] > FAR_ABOVE_RANDOM
