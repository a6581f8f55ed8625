"""A sweep recovers from whichever of its files are whole, or refuses. No trial is trained here."""

import importlib.util
import json
import os
import shutil
from dataclasses import replace

import optuna
import pytest
from processes import ROOT
from store_0_2 import SWEEP

import tfdist
from tfdist.config.loading import load_config
from tfdist.sweeps.search import Search
from tfdist.sweeps.space import Space
from tfdist.sweeps.sweep import TrialRunner

SPACE = {"algorithm.learning_rate": {"low": 1e-5, "high": 1e-2}, "algorithm.clip": {"low": 0.1, "high": 0.3}}
LISTS = {"algorithm.epochs": [1, 2, 3], "model.hidden": [[8], [4, 4]]}


@pytest.fixture
def stored(tmp_path):
    """A finished sweep of two trials and one seed."""
    return shutil.copytree(ROOT / "tests/released/release-0.2/sweep", tmp_path / "sweep")


def search_in(folder, space, recorded=None, **settings):
    config = tfdist.Config(env="CartPole-v1", sweep={"space": space, **settings})
    search = Search(config.sweep, Space(config), 0)
    search.open(folder, *([] if recorded is None else [recorded]))
    return search


def finish_all(search):
    for trial in iter(search.next_trial, None):
        search.tell(replace(trial, state="complete", score=float(trial.number % 4)))
    return search.trials()


def change_row(folder, number, change):
    lines = (folder / "optuna.log").read_bytes().splitlines(keepends=True)
    lines[number] = change(lines[number])
    (folder / "optuna.log").write_bytes(b"".join(lines))


DAMAGE = {
    "a row that is not JSON": lambda folder: change_row(folder, 2, lambda _: b"\xff{\n"),
    "a row with another key": lambda folder: change_row(folder, 2, lambda row: row.replace(b"param_name", b"x")),
    "a row that is gone": lambda folder: change_row(folder, 1, lambda _: b""),
    "a changed digit": lambda folder: change_row(folder, 2, lambda row: row.replace(b"0.00125", b"0.00925")),
    "no journal": lambda folder: (folder / "optuna.log").unlink(),
    "no trials' folders": lambda folder: [shutil.rmtree(run) for run in folder.glob("trial-*")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_sweep_keeps_its_results(stored, damage):
    before = json.loads((stored / "sweep.json").read_text())
    DAMAGE[damage](stored)
    tfdist.sweep(SWEEP, sweep={"sampler": {"name": "random", "kwargs": {"seed": 9}}}, directory=stored)
    after = json.loads((stored / "sweep.json").read_text())
    assert (after["trials"], after["seeds"]) == (before["trials"], before["seeds"])
    best = load_config(stored / "best.yaml")
    assert best.algorithm.learning_rate.start == before["trials"][0]["settings"]["algorithm.learning_rate"]
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(stored / "optuna.log")))
    assert [trial.value for trial in optuna.load_study(study_name=None, storage=storage).trials] == [9.5, 9.5]


@pytest.mark.parametrize("lost", [["sweep.json"], ["sweep.json", "optuna.log"]])
def test_old_scores_are_not_taken_for_those_of_other_settings(stored, lost):
    for name in lost:
        (stored / name).unlink()
    with pytest.raises(tfdist.ConfigError, match=r"trial-000 was trained with other .* algorithm\.discount"):
        tfdist.sweep(SWEEP, algorithm={"discount": 0.5}, directory=stored)
    assert not (stored / "sweep.json").exists()


def test_another_space_is_refused_when_only_the_journal_is_left(stored):
    (stored / "sweep.json").unlink()
    journal = (stored / "optuna.log").read_bytes()
    with pytest.raises(tfdist.ConfigError, match="drawn from another space"):
        tfdist.sweep({**SWEEP, "sweep": {"space": LISTS}}, directory=stored)
    assert (stored / "optuna.log").read_bytes() == journal


def test_scores_are_kept_when_checkpoints_were_deleted_to_make_room(stored):
    for folder in stored.glob("*/checkpoints"):
        shutil.rmtree(folder)
    with pytest.raises(tfdist.ConfigError, match="could not be compared"):
        tfdist.sweep(SWEEP, algorithm={"discount": 0.5}, directory=stored)
    assert (stored / "optuna.log").exists()


@pytest.mark.parametrize(("sampler", "space"), [("tpe", SPACE), ("qmc", SPACE | LISTS), ("grid", LISTS)])
def test_a_journal_that_is_made_again_draws_what_an_unbroken_one_does(tmp_path, sampler, space):
    expected = finish_all(search_in(tmp_path, space, sampler=sampler, trials=13))
    (tmp_path / "optuna.log").unlink()
    assert finish_all(search_in(tmp_path, space, expected[:-2], sampler=sampler, trials=13)) == expected


def test_a_journal_that_is_deleted_during_the_search_is_written_again(tmp_path):
    search = search_in(tmp_path, SPACE, trials=3)
    search.next_trial()
    (tmp_path / "optuna.log").unlink()
    assert finish_all(search) == search_in(tmp_path, SPACE).trials()


def test_a_search_needs_no_symlinks(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "symlink")
    assert len(finish_all(search_in(tmp_path, SPACE, trials=2))) == 2


def test_a_sweeps_own_files_are_private_with_no_secret(tmp_path, monkeypatch, capfd):
    def score_by_key(_, trial, config, callbacks, score_of):
        return replace(trial, state="complete", score=float(config.env_kwargs["api_key"] == "second-key"))

    monkeypatch.setattr(TrialRunner, "run", score_by_key)
    folder = tmp_path / "sweep"
    search = {"space": {"env_kwargs.api_key": ["first-key", "second-key"]}, "sampler": "grid", "seeds": 1}
    for _ in range(2):
        result = tfdist.sweep(env="paid:make", env_kwargs={"password": "third-key"}, sweep=search, directory=folder)
        assert result.trials[result.best_trial].settings == {"env_kwargs.api_key": "second-key"}
        assert [path.name for path in (folder, *folder.iterdir()) if path.stat().st_mode & 0o77] == []
        stored = "".join(path.read_text() for path in folder.iterdir() if path.is_file())
        assert "-key" not in stored + capfd.readouterr().err
        (folder / "optuna.log").unlink()


def test_another_sampler_goes_on_after_a_grid_has_run_out(tmp_path):
    assert len(finish_all(search_in(tmp_path, LISTS, sampler="grid", trials=8))) == 6
    assert len(finish_all(search_in(tmp_path, LISTS, sampler="random", trials=8))) == 8


def test_qmc_searches_a_list(tmp_path):
    trials = finish_all(search_in(tmp_path, SPACE | LISTS, sampler="qmc", trials=16))
    epochs = [trial.settings["algorithm.epochs"] for trial in trials]
    assert max(map(epochs.count, epochs)) <= 10


@pytest.mark.parametrize(("sampler", "package"), [("cmaes", "cmaes"), ("gp", "torch")])
def test_a_sampler_that_lacks_a_package_is_refused_before_any_trial(tmp_path, sampler, package):
    if importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    with pytest.raises(tfdist.ConfigError, match=f"(?i)sweep.sampler: .*{sampler}.*{package}"):
        search_in(tmp_path, SPACE, sampler=sampler)


def test_the_best_settings_of_an_old_sweep_keep_the_defaults_that_it_had(stored):
    tfdist.sweep(SWEEP, directory=stored)
    assert load_config(stored / "best.yaml").algorithm.clip_rewards
