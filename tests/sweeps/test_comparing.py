"""Sweeps that compare settings: several seeds for each trial, the count of trials, the table, `status` and the plot."""

import json
import re
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure
from processes import ROOT, rows
from scipy import stats
from store_0_2 import SWEEP as SWEEP_OF_0_2
from store_sweep_2 import SWEEP

import tfdist
from tfdist.cli import main
from tfdist.sweeps.sweep import TrialRunner

EPOCHS = {"algorithm.epochs": [1, 2, 3]}


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Sweeps in which a run is not trained, but scores ten times its epochs plus its seed, after `meanwhile`."""
    scripted = SimpleNamespace(folder=tmp_path / "sweep", runs=[], meanwhile=lambda config: None)

    def run(_, trial, config, callbacks, score_of):
        scripted.runs.append((config.algorithm.epochs, config.seed))
        if error := scripted.meanwhile(config):
            return replace(trial, state="failed", error=error)
        score = 10.0 * config.algorithm.epochs + config.seed
        evaluation = SimpleNamespace(steps=config.steps, mean_return=score)
        for callback in callbacks:
            callback.on_evaluation(evaluation)
        rows = json.dumps(vars(evaluation)) + "\n"
        for name in ("metrics.jsonl", "evaluations.jsonl"):
            (config.directory / name).write_text(rows)
        return replace(trial, state="complete", score=score)

    def sweep(space=EPOCHS, **settings):
        settings = {"space": space, "seeds": 2, **settings}
        return tfdist.sweep(env="CartPole-v1", steps=64, sweep=settings, directory=scripted.folder)

    monkeypatch.setattr(TrialRunner, "run", run)
    scripted.sweep = sweep
    return scripted


def interrupt_at(scripted, runs):
    def meanwhile(config):
        if len(scripted.runs) == runs:
            raise KeyboardInterrupt

    scripted.meanwhile = meanwhile


def status_of(folder, capfd, *words):
    capfd.readouterr()
    assert main(["status", str(folder), *words]) == 0
    return json.loads(capfd.readouterr().out) if words else capfd.readouterr().out


def figure_of(monkeypatch, *words):
    figures = []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or save(self, *a, **k))
    assert main(["plot", *map(str, words)]) == 0
    return figures[0]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return tfdist.sweep(SWEEP, directory=tmp_path_factory.mktemp("trained"))


def test_a_trials_score_is_the_mean_of_its_runs_final_evaluations(trained):
    for trial in trained.trials:
        runs = [trained.directory / name for name in (trial.directory, f"{trial.directory}-seed-1")]
        first, second = (rows(run / "evaluations.jsonl")[-1]["mean_return"] for run in runs)
        assert first != second
        assert (trial.seed_scores, trial.score) == ((first, second), pytest.approx((first + second) / 2))


def test_the_winner_is_scored_on_seeds_that_the_search_has_not_used(scripted):
    result = scripted.sweep(seeds_per_trial=3)
    assert sorted(scripted.runs[:9]) == [(epochs, seed) for epochs in (1, 2, 3) for seed in (0, 1, 2)]
    assert (scripted.runs[9:], result.score) == ([(3, 3), (3, 4)], 33.5)


def test_a_setting_that_fails_on_one_seed_cannot_win(scripted):
    scripted.meanwhile = lambda config: "it diverged" * ((config.algorithm.epochs, config.seed) == (3, 1))
    result = scripted.sweep(seeds_per_trial=3)
    assert result.trials[result.best_trial].settings == {"algorithm.epochs": 2}
    assert [trial.error for trial in result.trials if trial.state == "failed"] == ["with seed 1: it diverged"]


@pytest.mark.parametrize("lost", [[], ["optuna.log"], ["sweep.json"]])
def test_a_resume_does_not_train_a_finished_seed_again(scripted, lost):
    interrupt_at(scripted, 5)
    with pytest.raises(KeyboardInterrupt):
        scripted.sweep(seeds_per_trial=3)
    (scripted.folder / "trial-000/run.json").touch()
    for name in lost:
        (scripted.folder / name).unlink()
    assert sorted(trial.score for trial in scripted.sweep(seeds_per_trial=3).trials) == [11, 21, 31]
    assert len(scripted.runs) == 9 + 2 + 1


@pytest.mark.parametrize("lost", [[], ["sweep.json"]])
def test_another_number_of_seeds_per_trial_is_refused(scripted, lost):
    scripted.sweep(seeds_per_trial=2)
    (scripted.folder / "trial-000/run.json").touch()
    for name in lost:
        (scripted.folder / name).unlink()
    with pytest.raises(tfdist.ConfigError, match=r"sweep\.seeds_per_trial"):
        scripted.sweep(seeds_per_trial=3)


def test_seeds_per_trial_is_refused_with_no_space(scripted):
    with pytest.raises(tfdist.ConfigError, match=r"sweep\.seeds_per_trial: there is nothing to search"):
        scripted.sweep({}, seeds_per_trial=2)


@pytest.mark.parametrize(("pruner", "counts"), [({}, {2}), ({"pruner": "median"}, {1, 2})])
def test_a_trial_with_several_seeds_is_pruned_only_if_a_pruner_is_named(scripted, pruner, counts):
    result = scripted.sweep({"algorithm.epochs": {"low": 1, "high": 12}}, seeds_per_trial=2, **pruner)
    assert {len(trial.seed_scores) for trial in result.trials} == counts
    assert all(trial.state == "pruned" for trial in result.trials if len(trial.seed_scores) == 1)


def test_a_small_space_has_each_combination_tried_once(scripted):
    space = {**EPOCHS, "algorithm.clip": {"low": 0.1, "high": 0.3, "step": 0.1}, "model.hidden": [[4]]}
    tried = [json.dumps(trial.settings) for trial in scripted.sweep(space).trials]
    assert len(tried) == len(set(tried)) == 9


def test_brute_force_is_refused_for_a_range_with_no_step(scripted):
    with pytest.raises(tfdist.ConfigError, match="needs a `step`"):
        scripted.sweep({"algorithm.clip": {"low": 0.1, "high": 0.3}}, sampler="bruteforce")


def counts_in(capfd):
    return re.findall(r"\] (\d+/\d+) ", capfd.readouterr().err)


@pytest.mark.parametrize(
    "settings", [{}, {"sampler": "grid"}, {"sampler": "tpe", "trials": 3}, {"sampler": "grid", "seeds_per_trial": 2}]
)
def test_the_count_goes_up_by_one_to_its_total(scripted, capfd, settings):
    scripted.meanwhile = lambda config: "it diverged" * (len(scripted.runs) == 2)
    scripted.sweep(**settings)
    assert counts_in(capfd) == ["1/5", "2/5", "3/5", "4/5", "5/5"]


@pytest.mark.parametrize("runs", [2, 5])
def test_the_count_goes_on_after_a_resume(scripted, capfd, runs):
    interrupt_at(scripted, runs)
    with pytest.raises(KeyboardInterrupt):
        scripted.sweep(sampler="grid")
    scripted.sweep(sampler="grid")
    assert counts_in(capfd) == ["1/5", "2/5", "3/5", "4/5", "5/5"]


def test_a_search_ends_with_a_table_of_score_against_setting(scripted, capfd):
    scripted.sweep(seeds_per_trial=3)
    table = re.findall(r"^trial-\d+ +complete +(\S+) +(\S+) +(\S+)$", capfd.readouterr().err, re.M)
    assert table == [(f"{epochs}1", f"{stats.sem([0, 1, 2]):.3g}", epochs) for epochs in "321"]


def test_status_shows_the_run_under_way(scripted, capfd):
    seen = []

    def meanwhile(config):
        if len(scripted.runs) == 4:
            time.sleep(1.3)
            seen.append(status_of(scripted.folder, capfd))

    scripted.meanwhile = meanwhile
    scripted.sweep(seeds_per_trial=2)
    assert seen[0].splitlines()[:2] == ["running | 1/5 done", "trial-001-seed-1: starting"]
    assert re.search(r"trial-000 +complete .*\ntrial-001 +running", seen[0])


def test_status_says_why_a_sweep_has_failed(scripted, capfd):
    scripted.meanwhile = lambda config: "it \x1b diverged"
    with pytest.raises(tfdist.TfdistError):
        scripted.sweep()
    assert re.match(r"failed \| 3/5 done\nno trial is complete.*it \\x1b diverged", status_of(scripted.folder, capfd))


def test_status_tells_a_killed_sweep_from_a_stopped_one(scripted, capfd):
    interrupt_at(scripted, 2)
    with pytest.raises(KeyboardInterrupt):
        scripted.sweep()
    assert status_of(scripted.folder, capfd, "--json")["state"] == "stopped"
    file = scripted.folder / "progress.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"state": "running", "time": time.time() - 60}))
    assert status_of(scripted.folder, capfd, "--json")["state"] == "lost"


def test_status_names_a_damaged_sweep_json(tmp_path, capfd):
    (tmp_path / "sweep.json").write_text("[")
    assert main(["status", str(tmp_path)]) == 2
    assert "sweep.json is damaged" in capfd.readouterr().err


def test_status_reads_a_sweep_of_0_2(capfd):
    lines = status_of(ROOT / "tests/released/release-0.2/sweep", capfd).splitlines()
    assert (lines[0], lines[-1]) == ("finished | 3/3 done", "On 1 fresh seed, the mean score is 30.")
    assert lines[2].split() == ["trial-000", "complete", "9.5", "0.001252"]


def test_a_sweep_of_0_2_has_one_seed_per_trial(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/release-0.2/sweep", tmp_path / "sweep")
    assert tfdist.sweep(SWEEP_OF_0_2, sweep={"seeds_per_trial": 1}, directory=folder).score == 30
    with pytest.raises(tfdist.ConfigError, match=r"sweep\.seeds_per_trial from 1 to 2"):
        tfdist.sweep(SWEEP_OF_0_2, sweep={"seeds_per_trial": 2}, directory=folder)


def test_a_stored_sweep_of_format_2_goes_on(scripted):
    folder = shutil.copytree(ROOT / "tests/released/sweep-2", scripted.folder)
    before = json.loads((folder / "sweep.json").read_text())
    tfdist.sweep(SWEEP, sweep={"seeds": 2}, directory=folder)
    after = json.loads((folder / "sweep.json").read_text())
    assert (after["format"], after["trials"], scripted.runs) == (2, before["trials"], [(1, 3)])


def test_the_legend_names_each_trials_settings(trained, monkeypatch):
    *trials, fresh = legend_of(figure_of(monkeypatch, trained.directory))
    assert {name.partition(": ")[2] for name in trials} == {
        f"algorithm.learning_rate={rate} (2 seeds)" for rate in (0.001, 0.5)
    }
    assert fresh == "The best settings, on fresh seeds"


def test_a_long_search_has_its_best_trials_in_the_legend(scripted, monkeypatch):
    scripted.sweep({"algorithm.epochs": {"low": 1, "high": 14}}, pruner="none")
    names = legend_of(figure_of(monkeypatch, scripted.folder))
    assert re.findall(r"epochs=(\d+)", " ".join(names)) == [str(epochs) for epochs in range(14, 6, -1)]


def test_the_plot_has_each_score_against_each_setting(scripted, monkeypatch):
    scripted.sweep({"algorithm.epochs": [1, 50], "model.hidden": [[8], [4, 4]]}, seeds_per_trial=2)
    *_, epochs, hidden = figure_of(monkeypatch, scripted.folder).axes

    def points(axes):
        return sorted(tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() == "o")

    assert (epochs.get_xlabel(), epochs.get_xscale()) == ("algorithm.epochs", "log")
    assert points(epochs) == [(1, 10.5), (1, 10.5), (50, 500.5), (50, 500.5)]
    assert [tick.get_text() for tick in hidden.get_xticklabels()] == ["[8]", "[4, 4]"]
    assert points(hidden) == [(0, 10.5), (0, 500.5), (1, 10.5), (1, 500.5)]
