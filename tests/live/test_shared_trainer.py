"""Several `Agent.local`s with one directory."""

import json

from processes import is_alive, status_of, wait_until

import tfdist

SETTINGS = {
    "observation_space": {"type": "Box", "low": 0, "high": 1, "shape": [1]},
    "action_space": {"type": "Discrete", "n": 2},
    "model": {"hidden": [4]},
    "xla": False,
    "inference": "tensorflow",
    "wait": True,
}


def trainer_of(directory, agent):
    agent.reward(agent.act([0]).id, 1)
    wait_until(lambda: (tasks := status_of(directory)["tasks"]) and is_alive(tasks[0]["pid"]), "its status")
    return status_of(directory)["tasks"][0]["pid"]


def test_the_trainer_outlives_its_starter_until_other_settings_replace_it(tmp_path):
    with tfdist.Agent.local(**SETTINGS, directory=tmp_path) as first:
        trainer = trainer_of(tmp_path, first)
        second = tfdist.Agent.local(**SETTINGS, directory=tmp_path)
    with second:
        assert trainer_of(tmp_path, second) == trainer
        with tfdist.Agent.local(**SETTINGS, algorithm={"discount": 0.5}, directory=tmp_path) as third:
            wait_until(lambda: not is_alive(trainer), "the old trainer to stop")
            wait_until(lambda: json.loads((tmp_path / "run.json").read_text())["starts"] == 2, "the new one")
            replacement = trainer_of(tmp_path, third)
        assert trainer_of(tmp_path, second) == replacement
    assert "algorithm.discount from 0.99 to 0.5" in (tmp_path / "logs/chief.log").read_text()
    assert not is_alive(replacement)
