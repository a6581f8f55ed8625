"""A user's text stays text in a message: it adds no line, and a shell does not run it."""

import shlex

import pytest

import tfdist
from tfdist.cli import main

NAME = "run\nError: forged"


@pytest.mark.parametrize(
    "words",
    [
        ["train", NAME],
        ["train", f"{NAME}.yaml"],
        ["train", NAME, "directory=other"],
        ["train", f"{NAME}/bad.yaml"],
        ["train", "env=CartPole-v1", f"directory={NAME}"],
        ["train", "env=CartPole-v1", f"directory={NAME}/bad.yaml/inside"],
        ["train", "env=CartPole-v1", f"{NAME}=1"],
        ["sweep", "env=CartPole-v1", f"directory={NAME}"],
        ["status", NAME],
        ["export", NAME, "out"],
    ],
    ids=repr,
)
def test_a_refusal_stays_on_one_line(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / NAME).mkdir()
    (tmp_path / NAME / "bad.yaml").write_text("env: X\nwokers: 2\n")
    (tmp_path / NAME / "sweep.json").write_text("a file of the user's")
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert r"run\nerror: forged" in line.lower()


def test_the_example_for_a_withheld_secret_is_one_word_in_a_shell():
    with pytest.raises(tfdist.ConfigError) as raised:
        tfdist.Config(env="X", env_kwargs={"url": "db://me:<withheld>@host/it's $(here)"})
    (word,) = shlex.split(str(raised.value).partition(", as in ")[2])
    assert word == "env_kwargs.url=db://me:${env:ENV_KWARGS_URL}@host/it's $(here)"
