"""Runs a sweep: first the trials of the search, and then the best settings on each fresh seed."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from tfdist.cluster.control.cluster import Cluster, Outcome
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.spec import place
from tfdist.config.loading import Source, load_config
from tfdist.config.schema import Config
from tfdist.config.secrets import mask
from tfdist.config.sections import SweepSettings
from tfdist.core.errors import ClusterError, ConfigError, TfdistError, one_line
from tfdist.core.events import Callback, Evaluation
from tfdist.envs.factories import EnvFactory
from tfdist.reporting.log import RunLog
from tfdist.store.directory import fresh_directory
from tfdist.store.files import WriteError, explaining, iterate_rows, make_folder
from tfdist.store.migrations import score_of_0_2
from tfdist.sweeps.directory import SweepDirectory, was_begun_by_0_2
from tfdist.sweeps.results import (
    ShareOf,
    SweepProgress,
    SweepResult,
    Trial,
    best_of,
    run_on_seed,
    runs_of_trial,
    summed_up,
)
from tfdist.sweeps.search import JOURNAL, Search
from tfdist.sweeps.space import Space
from tfdist.sweeps.status import keeping_status
from tfdist.training.loop import run_training
from tfdist.training.setup import pack_envs, start_cluster, with_training_defaults

ScoreOf = Callable[[Mapping[str, Any]], float | None]
"""A function from an evaluation's fields to a trial's score. It returns None if the evaluation cannot be ranked."""

_NO_SCORE = "its episodes did not end, so it has no score. For an endless env, set evaluation.max_episode_steps."


def sweep(config: Source = None, /, **settings: Any) -> SweepResult:
    """Searches `sweep.space`, and then runs the best settings on fresh seeds. With no space, it only runs the seeds.

        space = {"algorithm.learning_rate": {"low": 1e-5, "high": 1e-2, "log": True}}
        result = tfdist.sweep(env="Pendulum-v1", sweep={"trials": 20, "space": space}, directory="runs/search")
        print(result.trials[result.best_trial].settings, result.score, result.low, result.high)

    The settings are those of `train`. Making the same call again resumes the sweep.
    """
    return run_sweep(load_config(config, keywords=settings))


def run_sweep(config: Config, *, start_loopback_tasks: bool = False) -> SweepResult:
    """Runs or resumes the sweep that a config describes, and returns its result."""
    settings = config.sweep or SweepSettings()
    _refuse_unsuited(config, settings)
    placement = place(with_training_defaults(config))
    config = config.model_copy(update={"sweep": settings})
    shared = config
    if config.workers is None and placement.is_local("worker") and not placement.is_provisional:
        # The number of workers might otherwise follow a searched setting.
        shared = config.model_copy(update={"workers": len(placement.tasks("worker"))})
    space = Space(shared, bool(config.directory and was_begun_by_0_2(config.directory)))
    pack_envs(with_training_defaults(config), placement)  # so that a mistake in the env does not fail trial after trial
    search = Search(settings, space, config.seed) if settings.space else None
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(RunLog(verbose=config.progress is not False)))
        stack.enter_context(contextlib.closing(Interrupts()))
        path = config.directory or fresh_directory(f"sweep-{EnvFactory.for_training(config).name.rpartition(':')[2]}")
        directory = SweepDirectory(path, config, 0 if placement.private else config.timeouts.join, log.warning)
        stack.callback(directory.close)
        runner = TrialRunner(directory, log, start_loopback_tasks)
        stack.callback(runner.close, "stopped")
        try:
            result = _Sweep(config, space, search, runner).run()
        except Exception as error:
            runner.close("failed", mask(str(error)))
            raise
        runner.close("finished")
    return result


def _refuse_unsuited(config: Config, settings: SweepSettings) -> None:
    if config.source.is_served:
        raise ConfigError("sweep: live traffic cannot be run again for each trial; sweep on a simulator, or on data")
    if not with_training_defaults(config).evaluation:
        raise ConfigError("sweep: a trial is scored by its evaluation, so that must be on, and needs an env")
    models = [config.model, *(policy.model for policy in config.policies.values()), *settings.space.get("model", ())]
    for model in models:
        if hasattr(model, "variables") and not isinstance(model, type):
            raise ConfigError("sweep: a model instance would carry its weights into the next trial; give a factory")
    unused = [key for key in ("trials", "seeds_per_trial", "sampler", "pruner") if key in settings.model_fields_set]
    if unused and not settings.space:
        raise ConfigError(f"sweep.{unused[0]}: there is nothing to search; give sweep.space, or only sweep.seeds")


@dataclass
class TrialRunner:
    """Trains a sweep's trials one after another, and keeps one cluster running for them all."""

    directory: SweepDirectory
    log: RunLog
    start_loopback_tasks: bool
    _cluster: Cluster | None = None
    _has_failed: bool = False

    def run(self, trial: Trial, config: Config, callbacks: Sequence[Callback], score_of: ScoreOf) -> Trial:
        """Trains one trial, and returns it as complete or failed. An error of the cluster or the disk is raised."""
        try:
            cluster = self._cluster_for(config)
            result = run_training(
                config, callbacks, start_loopback_tasks=self.start_loopback_tasks, replaces_chief=True, cluster=cluster
            )
        except (ClusterError, WriteError):
            raise
        except Exception as error:
            self._has_failed = True
            cause = str(error) if isinstance(error, TfdistError) else repr(error)
            return replace(trial, state="failed", error=mask(cause))
        finally:
            gc.collect()  # its graphs hold much memory in few objects
        assert result.evaluation
        if (score := score_of(vars(result.evaluation))) is None:
            return replace(trial, state="failed", error=_NO_SCORE)
        return replace(trial, state="complete", score=score)

    def _cluster_for(self, config: Config) -> Cluster:
        """Returns the shared cluster. It is restarted after a failed trial, whose error may have ended a task."""
        if self._has_failed:
            self.close("stopped")
            self._has_failed = False
        if not self._cluster:
            config = with_training_defaults(config)
            placement = place(config, start_loopback_tasks=self.start_loopback_tasks)
            logs = self.directory.logs
            with contextlib.suppress(OSError):  # the tasks can do without their logs
                make_folder(logs)
            envs = pack_envs(config, placement)
            self._cluster = start_cluster(
                config, placement, envs, self.directory.id, self.log, logs, is_for_many_runs=True
            )
        return self._cluster

    def close(self, outcome: Outcome, reason: str = "") -> None:
        cluster, self._cluster = self._cluster, None
        if cluster:
            cluster.close(outcome, reason)


@dataclass
class _Pruning(Callback):
    """A callback that stops a trial early when Optuna's pruner finds its evaluations poor."""

    search: Search
    share_of: ShareOf
    score_of: ScoreOf
    earlier_scores: Sequence[float]
    """The scores of the trial's earlier seeds. The pruner is given the mean of those and of the evaluation."""
    has_stopped: bool = False

    def on_evaluation(self, evaluation: Evaluation) -> bool:
        if evaluation.steps and not self.has_stopped and (score := self.score_of(vars(evaluation))) is not None:
            mean_score = fmean([*self.earlier_scores, score])
            self.has_stopped = self.search.should_stop(mean_score, self.share_of(evaluation.steps))
        return self.has_stopped


class _Sweep:
    """Decides which trial or seed runs next, and keeps sweep.json up to date."""

    def __init__(self, config: Config, space: Space, search: Search | None, runner: TrialRunner) -> None:
        assert config.sweep
        self._settings = config.sweep
        self._has_horizon = bool(config.evaluation and config.evaluation.max_episode_steps)
        self._space = space
        self._search = search
        self._seed = config.seed
        self._directory = directory = runner.directory
        self._runner = runner
        self._log = log = runner.log
        self._progress = SweepProgress(log)
        # An earlier start of the sweep may have run its seeds for another winner.
        self._earlier_seeds = {seed.directory: seed for seed in (directory.stored.seeds if directory.stored else ())}
        self._seeds: list[Trial] = []
        log.info(f"Sweeping, with results in {one_line(directory.path)}.")

    def run(self) -> SweepResult:
        if not self._directory.stored and not self._directory.has_trials:
            self._directory.write(summed_up(self._directory.path, [], []))
        self._progress.total = self._settings.seeds
        if self._search:
            self._open_search(self._search)
        with keeping_status(self._directory.path, self._progress, self._log.warning):
            return self._run_to_the_end()

    def _run_to_the_end(self) -> SweepResult:
        winner = self._find_winner(self._search) if self._search else None
        for number in range(self._settings.seeds):
            self._run_seed(number, winner)
        result = self._save()
        if result.score is None:
            raise TfdistError(f"every seed has failed. The last: {self._seeds[-1].error}")
        reproduced = next(seed for seed in self._seeds if seed.score is not None) if winner else best_of(self._seeds)
        assert reproduced
        self._directory.write_best(reproduced.directory, self._space.config_at(reproduced.settings))
        self._progress.finish(result)
        return result

    def _open_search(self, search: Search) -> None:
        stored = self._directory.stored
        if search.open(self._directory.path, stored.trials if stored else None, self._curve):
            self._log.warning(f"{one_line(self._directory.path / JOURNAL)} is missing or damaged, so it is made again.")
        if not stored:  # only the trials' own runs can tell whether the config is still the same
            for earlier in search.trials():
                self._refuse_other_settings(*self._runs_of(earlier))
        self._progress.total += search.planned_trials()
        self._progress.done = sum(trial.state != "running" for trial in search.trials())

    def _find_winner(self, search: Search) -> Trial:
        while trial := search.next_trial():
            self._refuse_other_settings(*self._runs_of(trial))
            self._save()
            trial = self._run_trial(trial, search)
            self._progress.end(trial)
            search.tell(trial)
            self._save()
        if not (winner := best_of(trials := search.trials())):
            errors = "".join([f" The last failure: {trial.error}" for trial in trials if trial.error][-1:])
            raise TfdistError(f"no trial is complete; raise sweep.trials, or name another directory.{errors}")
        return winner

    def _config_of(self, trial: Trial) -> Config | None:
        """Returns a trial's config as its run stores it, or None if its settings do not suit each other."""
        try:
            config = with_training_defaults(self._space.config_at(trial.settings))
        except ConfigError:
            return None
        return config.model_copy(update={"max_policy_lag": config.policy_lag})

    def _runs_of(self, trial: Trial) -> list[Trial]:
        return runs_of_trial(trial, self._seed, self._settings.seeds_per_trial)

    def _refuse_other_settings(self, *runs: Trial) -> None:
        for run in runs:
            is_drawn = run.settings.keys() >= self._space.dimensions.keys()
            if is_drawn and (config := self._config_of(run)):
                self._directory.refuse_other_settings(run.directory, config)

    def _curve(self, trial: Trial) -> Iterator[tuple[float, float]]:
        """Yields what the pruner was told of a trial, from its stored evaluations: scores, each with the share done."""
        if not (config := self._config_of(trial)):
            return
        runs = self._runs_of(trial)
        for position, run in enumerate(runs):
            share_of = _share_of(config, position, len(runs))
            for row in iterate_rows(self._directory.path / run.directory / "evaluations.jsonl"):
                is_trained = row.get("mean_return") is not None and row.get("steps")
                if is_trained and (score := self._score_of(row)) is not None:
                    yield fmean([*trial.seed_scores[:position], score]), share_of(row["steps"])

    def _score_of(self, evaluation: Mapping[str, Any]) -> float | None:
        if self._directory.is_of_0_2:
            return score_of_0_2(evaluation)
        return None if evaluation.get("capped_episodes") and not self._has_horizon else evaluation["mean_return"]

    def _bounds(self) -> tuple[float, float]:
        """Returns the lowest and the highest episode return in the evaluations of the sweep's runs on fresh seeds."""
        paths = [self._directory.path / seed.directory / "evaluations.jsonl" for seed in self._seeds]
        rows = [row for path in paths for row in iterate_rows(path)]
        if self._directory.is_of_0_2 and any("win_rate" in row for row in rows):
            return -1.0, 1.0
        scores = [seed.score for seed in self._seeds if seed.score is not None]
        lowest = min((row.get("min_return", -math.inf) for row in rows), default=-math.inf)
        highest = max((row.get("max_return", math.inf) for row in rows), default=math.inf)
        return min([lowest, *scores]), max([highest, *scores])

    def _run_seed(self, number: int, winner: Trial | None) -> None:
        """Trains with the best settings on one more seed, unless that run was completed before the sweep resumed."""
        seed = self._seed + number
        if winner:  # the search has used the first seeds
            trial = replace(run_on_seed(winner, seed + self._settings.seeds_per_trial), number=number)
        else:
            trial = Trial(number=number, settings={"seed": seed}, directory=f"seed-{seed}")
        name = trial.directory
        if name in self._earlier_seeds and self._earlier_seeds[name].state == "complete":
            self._seeds.append(replace(trial, state="complete", score=self._earlier_seeds[name].score))
            self._progress.done += 1
            return
        self._refuse_other_settings(trial)
        self._seeds.append(self._train(trial))
        self._progress.end(self._seeds[-1])
        self._save()

    def _run_trial(self, trial: Trial, search: Search) -> Trial:
        """Trains a trial of the search on each of its seeds, and returns it with their mean score.

        If one seed fails, the trial fails, since the mean of the others would flatter its settings.
        """
        runs = self._runs_of(trial)
        if len(runs) == 1:
            return self._train(trial, search)
        scores = trial.seed_scores[: len(runs) - 1]  # from before a resume
        for position in range(len(scores), len(runs)):
            search.keep_seed_scores(scores)
            self._save()
            run = self._train(runs[position], search, scores)
            if run.score is None:
                error = f"with seed {self._seed + position}: {run.error}"
                return replace(trial, state="failed", seed_scores=scores, error=error)
            scores += (run.score,)
            if run.state == "pruned":
                break
        return replace(trial, state=run.state, score=fmean(scores), seed_scores=scores)

    def _train(self, run: Trial, search: Search | None = None, earlier_scores: Sequence[float] = ()) -> Trial:
        """Trains one run, and returns it with its state and score. With a `search`, the run may be pruned."""
        folder = self._directory.path / run.directory
        try:
            config = self._space.config_at(run.settings, folder)
        except ConfigError as error:  # each of its values suits the config, but they do not suit each other
            return replace(run, state="failed", error=str(error))
        runs = self._settings.seeds_per_trial if search else 1
        share_of = _share_of(with_training_defaults(config), len(earlier_scores), runs)
        pruning = [_Pruning(search, share_of, self._score_of, earlier_scores)] if search else []
        with explaining(folder):
            make_folder(folder)  # here, so that it is shared if the sweep's own folder is
        self._progress.begin(run, share_of)
        run = self._runner.run(run, config, [self._progress, *pruning], self._score_of)
        is_pruned = run.state == "complete" and pruning and pruning[0].has_stopped
        return replace(run, state="pruned") if is_pruned else run

    def _save(self) -> SweepResult:
        searched = self._search.trials() if self._search else self._seeds
        result = summed_up(self._directory.path, searched, self._seeds, self._bounds())
        trials = [replace(trial, settings=self._space.stored(trial.settings)) for trial in result.trials]
        seeds = [replace(seed, settings=self._space.stored(seed.settings)) for seed in result.seeds]
        self._directory.write(replace(result, trials=trials, seeds=seeds))
        return result


def _share_of(config: Config, earlier_runs: int, runs: int) -> ShareOf:
    """Returns a function from a run's steps to the share that is done of a trial that has `runs` such runs."""
    return lambda steps: (earlier_runs + min(steps / (config.steps or 1), 1)) / runs
