"""The examples of docs/python.md."""

import pytest
from in_process import QUICK, code_in


@pytest.fixture
def names(tmp_path, monkeypatch, tf):
    monkeypatch.chdir(tmp_path)
    return {"QUICK": QUICK | {"model": {"hidden": [4]}}}


def test_the_first_example_trains_a_policy_that_acts(names, capsys):
    code = code_in("docs/python.md", "class Report").replace("steps=100_000", "steps=1, **QUICK")
    exec(code, names)
    assert names["action"] in (0, 1)
    assert capsys.readouterr().out.startswith("Step 0: ")
