"""What TensorBoard shows of a run, and the page that explains it."""

import re
from types import SimpleNamespace

import pytest
import toys
from in_process import QUICK
from processes import ROOT, rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import tfdist
from tfdist.reporting.tensorboard import GROUPS, TensorBoardWriter

SIZES = {"batch_steps": 16, "unroll_steps": 8}
REPLAY = {**SIZES, "learning_starts": 16, "minibatch_steps": 8, "samples_per_insert": 1, "replay_steps": 99}
SECRET = "hunter2-9f2c7a1e44b0"


class Scored(toys.Match):
    def __init__(self, **arguments):
        super().__init__()

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"is_success": True}


def board_of(folder):
    return EventAccumulator(str(folder)).Reload()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boards")
    cases = {
        "ppo": {"env": Scored, "algorithm": {**SIZES, "epochs": 1}, "env_kwargs": {"api_key": SECRET, "title": "# *"}},
        "dqn": {"env": toys.Match, "algorithm": {**REPLAY, "name": "dqn"}, "evaluation": False},
        "sac": {"env": toys.Push, "algorithm": {**REPLAY, "name": "sac"}, "evaluation": False},
    }
    runs = {}
    for name, settings in cases.items():
        tfdist.train(**QUICK, **settings, steps=48, envs=2, model={"hidden": [2]}, directory=folder / name)
        logged = {key for row in rows(folder / name / "metrics.jsonl") for key in row}
        runs[name] = SimpleNamespace(board=board_of(folder / name / "tensorboard"), logged=logged)
    return runs


def tags_on_the_page():
    table = re.findall(r"^\| (`.*?) \| (`.*?) \|", (ROOT / "docs/metrics.md").read_text(), re.M)
    pairs = ((section.strip("`"), name) for section, names in table for name in re.findall(r"`(.*?)`", names))
    return {name if "/" in name else f"{section}/{name}" for section, name in pairs}


def test_the_page_explains_each_metric_that_the_runs_show(runs):
    shown = {
        re.sub(r"^(info|final)/.*", r"\1/KEY", tag) for run in runs.values() for tag in run.board.Tags()["scalars"]
    }
    assert shown - tags_on_the_page() == set(), "add them to docs/metrics.md, and to GROUPS"


def test_the_page_has_the_sections_that_tensorboard_has():
    on_the_page = {tag for tag in tags_on_the_page() if tag.partition("/")[0] in GROUPS}
    assert on_the_page - {"loss/NAME"} == {f"{group}/{name}" for group, names in GROUPS.items() for name in names}


def test_the_page_explains_no_metric_that_no_run_logs(runs):
    logged = set().union(*(run.logged for run in runs.values()))
    assert {name for names in GROUPS.values() for name in names} - logged == {"rating"}  # that needs self-play


def test_a_name_with_a_slash_finds_its_section(tmp_path):
    writer = TensorBoardWriter(tmp_path, 0, 0)
    writer.scalars(1, dict.fromkeys(["entropy/left", "returns/left", "loss/extra", "mine"], 1), "train")
    writer.scalars(1, {"returns/left": 2}, "evaluation")
    expected = ["policy/entropy/left", "returns/left", "loss/extra", "train/mine", "evaluation/returns/left"]
    assert board_of(tmp_path).Tags()["scalars"] == expected


def test_the_config_is_shown_as_code_without_its_secrets(runs):
    text = runs["ppo"].board.Tensors("config")[0].tensor_proto.string_val[0].decode()
    assert 'api_key: "<withheld>"' in text
    assert all(line.startswith("    ") for line in text.splitlines())


def test_the_settings_are_hyperparameters(runs):
    (content,) = runs["ppo"].board.PluginTagToContent("hparams").values()
    found = parse_session_start_info_plugin_data(content).hparams
    assert (found["algorithm.epochs"].number_value, found["model.hidden"].string_value) == (1, "[2]")
    assert SECRET.encode() not in content
