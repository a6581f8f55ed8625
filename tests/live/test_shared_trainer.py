"""Several `Agent.local`s with one directory."""

import contextlib
import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
from processes import free_address, is_alive, status_of, wait_until

import tfdist
from tfdist.live.agent.agent import StandbyAgent
from tfdist.live.agent.keeper import ADDRESS, KEEPER, MeetingPlace
from tfdist.live.agent.local_trainer import LocalTrainer, identify_settings, local_config
from tfdist.live.serve.server import ServePlan
from tfdist.store.settings import StoredSettings

CONFIG = {
    "observation_space": {"type": "Box", "low": 0, "high": 1, "shape": [1]},
    "action_space": {"type": "Discrete", "n": 2},
    "model": {"hidden": [4]},
    "xla": False,
    "inference": "tensorflow",
}
SETTINGS = CONFIG | {"wait": True}


def trainer_of(directory, agent):
    agent.reward(agent.act([0]).id, 1)
    wait_until(lambda: (tasks := status_of(directory)["tasks"]) and is_alive(tasks[0]["pid"]), "its status")
    return status_of(directory)["tasks"][0]["pid"]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """What happens as four agents come and go. The first one's trainer cannot start, and the last changes a setting."""
    run = tmp_path_factory.mktemp("shared")
    seen = SimpleNamespace(run=run)
    with tfdist.Agent.local(**SETTINGS, warm_start=run / "nothing", directory=run) as failed:
        with pytest.raises(tfdist.ClusterError) as seen.failure:
            failed.act([0])
        with tfdist.Agent.local(**SETTINGS, directory=run) as starter:
            seen.starters_trainer = trainer_of(run, starter)
            seen.failed_agents_trainer = trainer_of(run, failed)
            staying = tfdist.Agent.local(**SETTINGS, directory=run)
    with staying:
        seen.trainer_after_starter = trainer_of(run, staying)
        with tfdist.Agent.local(**SETTINGS, algorithm={"discount": 0.5}, directory=run) as changed:
            wait_until(lambda: not is_alive(seen.starters_trainer), "the old trainer to stop")
            wait_until(lambda: json.loads((run / "run.json").read_text())["starts"] == 2, "the new one")
            seen.replacement = trainer_of(run, changed)
        seen.trainer_at_the_end = trainer_of(run, staying)
    return seen


def test_new_settings_replace_a_trainer_that_has_ended_for_good(history):
    assert history.failure.match("the trainer has ended.*nothing")
    assert history.failed_agents_trainer == history.starters_trainer


def test_the_trainer_outlives_its_starter(history):
    assert history.trainer_after_starter == history.starters_trainer


def test_other_settings_replace_the_trainer_for_all_agents(history):
    assert history.trainer_at_the_end == history.replacement != history.starters_trainer
    assert "algorithm.discount from 0.99 to 0.5" in (history.run / "logs/chief.log").read_text()


def test_the_trainer_stops_with_its_last_agent(history):
    assert not is_alive(history.replacement)


@pytest.mark.parametrize(
    ("left_out", "words"),
    [
        ([], []),
        ([".trainer", "served.zip"], []),
        ([".trainer", "logs"], []),
        ([".trainer", "logs", "served.zip"], ["cluster.chief=null"]),
    ],
    ids=["whole", "with no hidden files", "as 0.2 stored it", "when told to"],
)
def test_serve_starts_the_local_trainer_of_a_run_again(history, tmp_path, left_out, words):
    run = shutil.copytree(history.run, tmp_path / "run", ignore=shutil.ignore_patterns(*left_out))
    with contextlib.closing(ServePlan(str(run), [*words, "cache=null"], None).open(StandbyAgent)):
        assert MeetingPlace(run).is_locked(KEEPER)


def stored_run(run):
    """Stores a live run with no checkpoint, and returns the address that its trainer had."""
    address = free_address()
    StoredSettings.of(tfdist.Config(**CONFIG, cluster={"chief": address}), []).write(run)
    (run / "run.json").write_text("{}")
    MeetingPlace(run).make()
    return address


def restarted(run):
    """Returns the share of a restarted service, whose trainer has a new port and has not yet stored that."""
    config = local_config(tfdist.Config(**CONFIG, directory=run), has_fallback=False)
    return contextlib.closing(LocalTrainer(config, "settings"))


def serving(run):
    return contextlib.closing(ServePlan(str(run), ["cache=null"], None).open(StandbyAgent))


@pytest.mark.parametrize("trainer", ["local", "local in 0.2", "outside"])
def test_serve_knows_a_stored_trainer_after_restarts_without_an_update(trainer, tmp_path):
    address = stored_run(tmp_path)
    place = MeetingPlace(tmp_path)
    if trainer == "local":
        place.write(ADDRESS, address)
    elif trainer == "local in 0.2":
        place.cache.touch()
    for _ in range(2):
        with restarted(tmp_path):
            assert place.read(ADDRESS) != address
    with serving(tmp_path):
        assert place.is_locked(KEEPER) == (trainer != "outside")


def test_serve_shares_the_new_port_of_a_service_that_has_just_restarted(tmp_path):
    place = MeetingPlace(tmp_path)
    address = stored_run(tmp_path)
    place.write(ADDRESS, address)
    with restarted(tmp_path) as service:
        service.start(print)
        with serving(tmp_path):
            assert place.read(ADDRESS) == service.address


def test_the_arguments_of_a_python_object_count_as_settings(tf):
    def optimizers():
        return [tf.keras.optimizers.Adam(0.1), tf.keras.optimizers.Adam(0.2), partial(max, 1), partial(max, 2)]

    ids = [identify_settings(None, (), {"algorithm": {"optimizer": one}}) for one in optimizers() + optimizers()]
    assert (len(set(ids)), ids[:4]) == (4, ids[4:])


def test_learners_that_could_not_find_the_trainer_are_refused(tmp_path):
    learners = {"cluster": {"learner": ["a:1", "b:1"]}, "security": {"open": True}}
    with pytest.raises(tfdist.ConfigError, match=r"set cluster\.chief"):
        tfdist.Agent.local(**SETTINGS, **learners, directory=tmp_path)
