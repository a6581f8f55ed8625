"""Several `Agent.local`s with one directory."""

import json
from functools import partial

import pytest
from processes import is_alive, status_of, wait_until

import tfdist
from tfdist.live.agent.local_trainer import identify_settings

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


def test_the_arguments_of_a_python_object_count_as_settings(tf):
    def optimizers():
        return [tf.keras.optimizers.Adam(0.1), tf.keras.optimizers.Adam(0.2), partial(max, 1), partial(max, 2)]

    ids = [identify_settings(None, (), {"algorithm": {"optimizer": one}}) for one in optimizers() + optimizers()]
    assert (len(set(ids)), ids[:4]) == (4, ids[4:])


def test_learners_that_could_not_find_the_trainer_are_refused(tmp_path):
    learners = {"cluster": {"learner": ["a:1", "b:1"]}, "security": {"open": True}}
    with pytest.raises(tfdist.ConfigError, match=r"set cluster\.chief"):
        tfdist.Agent.local(**SETTINGS, **learners, directory=tmp_path)
