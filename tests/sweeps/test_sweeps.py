"""A sweep's space, search and sums, and a task's place under Slurm. No trial is trained here."""

import json
from dataclasses import replace

import numpy as np
import optuna
import pytest
from scipy import stats

import tfdist
from tfdist.cli import main
from tfdist.cluster.launch.role import SlurmStep, find_role, first_node
from tfdist.config.loading import load_config
from tfdist.config.sections import ClusterSettings
from tfdist.sweeps.results import Trial, summed_up
from tfdist.sweeps.search import Search
from tfdist.sweeps.space import Space
from tfdist.tools.plot import find_groups

SPACE = {
    "algorithm.learning_rate": {"low": 1e-5, "high": 1e-2, "log": True},
    "algorithm": {"epochs": {"low": 1, "high": 9}, "entropy_weight": {"low": 0, "high": 1}},
    "model.hidden": [[8], [16, 16]],
}


def search_in(folder, space=SPACE, **settings):
    config = tfdist.Config(env="CartPole-v1", sweep={"space": space, **settings})
    search = Search(config.sweep, Space(config), 0)
    search.open(folder)
    return search


def finish(search, trial, score=0.0):
    search.tell(replace(trial, state="complete", score=score))
    return trial.settings


def test_a_search_that_is_cut_short_before_each_verdict_draws_what_an_unbroken_one_does(tmp_path):
    (tmp_path / "whole").mkdir()
    search = search_in(tmp_path / "whole", trials=12)
    expected = [finish(search, trial, trial.number % 5) for trial in iter(search.next_trial, None)]
    found = []
    while cut_short := search_in(tmp_path, trials=12).next_trial():
        with (tmp_path / "optuna.log").open("a") as journal:
            journal.write('{"torn')
        search = search_in(tmp_path, trials=12)
        assert search.next_trial() == cut_short
        found.append(finish(search, cut_short, cut_short.number % 5))
    assert found == expected
    assert len({settings["algorithm.learning_rate"] for settings in found}) == 12
    assert [type(value) for value in found[0].values()] == [float, int, float, list]
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "optuna.log")))
    assert optuna.load_study(study_name=None, storage=storage).best_value == 4


def test_a_grid_ends_when_it_has_been_through_each_point_once(tmp_path):
    search = search_in(tmp_path, {"algorithm.epochs": [1, 2, 3], "model.hidden": [[8], [4, 4]]}, sampler="Grid")
    tried = [json.dumps(finish(search, trial)) for trial in iter(search.next_trial, None)]
    assert len(tried) == len(set(tried)) == 6


def test_a_trial_that_is_behind_the_others_is_stopped_unless_it_is_over(tmp_path):
    search = search_in(tmp_path)
    for _ in range(5):
        trial = search.next_trial()
        assert not any(search.should_stop(10, tenth / 10) for tenth in range(1, 11))
        finish(search, trial, 10)
    search.next_trial()
    assert [search.should_stop(0, share) for share in (0.1, 0.15, 0.31, 1)] == [False, False, True, False]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"space": {"algorithm.lerning_rate": [1]}}, "sweep.space: algorithm.lerning_rate: .*did you mean"),
        ({"space": {"algorithm.discount": {"low": 0.9, "high": 1.1}}}, "algorithm.discount: expected less"),
        ({"space": {"algorithm.epochs": {"low": 1.5, "high": 4}}}, "algorithm.epochs: expected a valid integer"),
        ({"space": {"algorithm.clip": {"low": 0, "high": 1, "log": True}}}, "low must be above 0"),
        ({"space": {"algorithm.clip": {"low": 0, "hihg": 1}}}, "did you mean 'high'"),
        ({"space": {"algorithm.clip": 0.2}}, "expected a list of values"),
        ({"space": {"workers": [1, 2]}}, "workers must be the same in every trial"),
        ({"space": {"env_kwargs.g": [1, 2]}}, "name that as an id"),
        ({"space": SPACE, "sampler": "tep"}, "did you mean 'tpe'"),
        ({"space": SPACE, "sampler": "grid"}, "a grid needs a list"),
        ({"space": SPACE, "pruner": {"name": "median", "kwargs": {"wrong": 1}}}, "cannot make MedianPruner"),
        ({"trials": 5}, "nothing to search"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(settings, said, tmp_path):
    with pytest.raises(tfdist.ConfigError, match=said):
        tfdist.sweep(env=lambda g=0: None, sweep=settings, directory=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_word_on_the_command_line_replaces_one_dimension():
    words = ["sweep.space.model.hidden=[[4]]", "sweep.space.env_kwargs.Mass={low: 1e-1, high: 2}"]
    space = load_config({"env": "CartPole-v1", "sweep": {"space": SPACE}}, words).sweep.space
    assert (space["model.hidden"], space["env_kwargs.Mass"].low, len(space)) == ([[4]], 0.1, 5)


@pytest.mark.parametrize("count", [2, 3, 30])
def test_the_interval_is_students(count, tmp_path):
    scores = np.random.default_rng(0).normal(size=count)
    seeds = [Trial(number=0, settings={}, directory="", state="complete", score=score) for score in scores]
    result = summed_up(tmp_path, seeds, seeds)
    assert (result.low, result.high) == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval(), rel=1e-5)


def test_the_interval_stays_within_what_returns_can_be(tmp_path):
    seeds = [Trial(number=0, settings={}, directory="", state="complete", score=score) for score in (500, 500, 300)]
    result = summed_up(tmp_path, seeds, seeds, (8, 500))
    assert 8 < result.low < result.score < result.high == 500


def test_seeds_share_a_curve_on_common_steps(tmp_path, capsys):
    for name, seed, epochs, steps in (("a0", 0, 1, (0, 20)), ("a1", 1, 1, (10, 30)), ("b0", 0, 2, (0, 5))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(f"seed: {seed}\nalgorithm: {{epochs: {epochs}}}")
        (tmp_path / name / "metrics.jsonl").write_text(
            "".join(f'{{"steps": {n}, "entropy": {n + seed}}}\n' for n in steps)
        )
    runs = sorted(tmp_path.iterdir())
    seeds, other = find_groups(runs)
    steps, values = seeds.curve("entropy")
    assert (seeds.label, other.label, steps.tolist()) == (f"{tmp_path}/a* (2 seeds)", str(runs[2]), [0, 10, 20, 30])
    np.testing.assert_array_equal(values, [[0, 10, 20, np.nan], [np.nan, 11, 21, 31]])
    assert main(["plot", *map(str, runs), "--metric", "entropy", "--output", str(tmp_path / "plot.svg")]) == 0
    assert (
        "FillBetween" in (tmp_path / "plot.svg").read_text() or "PolyCollection" in (tmp_path / "plot.svg").read_text()
    )
    assert main(["plot", str(runs[0]), "--metric", "entrpy"]) == 2
    assert "did you mean 'entropy'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[07-09,12],b[1-2]", "gpu07"),
        ("r[1-2]-n[3,5].site", "r1-n3.site"),
        ("b,a[1,2]", "b"),
    ],
)
def test_the_first_of_slurms_nodes(nodes, first):
    assert first_node(nodes) == first


def test_slurm_fills_in_only_what_nothing_else_says():
    variables = {"SLURM_JOB_ID": "9", "SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "n[4-6]"}
    slurm, silent = SlurmStep.of(variables), ClusterSettings()
    task, cluster = find_role(None, silent, slurm=slurm)
    assert (task.name, cluster.chief, len(cluster.worker), cluster.ps) == ("worker-1", ("n4:20063",), 2, None)
    assert find_role(None, ClusterSettings(chief="x:1"), "evaluator", slurm=slurm)[1].chief == ("x:1",)
    task, cluster = find_role('{"cluster": {"chief": ["y:1"]}, "task": {"type": "chief"}}', silent, slurm=slurm)
    assert (task.job, cluster.chief, cluster.worker) == ("chief", ("y:1",), None)
    alone = SlurmStep.of(variables | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"})
    assert find_role(None, silent, slurm=alone)[1] == silent
    assert SlurmStep.of({"SLURM_JOB_ID": "9"}) is None


def test_the_start_of_a_schedule_can_be_searched_without_losing_its_end():
    space = {"algorithm.learning_rate.start": {"low": 1e-5, "high": 1e-2}}
    config = tfdist.Config(
        env="CartPole-v1", algorithm={"learning_rate": {"start": 1, "end": 0}}, sweep={"space": space}
    )
    rate = Space(config).config_at({"algorithm.learning_rate.start": 0.005}).algorithm.learning_rate
    assert (rate.start, rate.end) == (0.005, 0)
