"""Asks Optuna for the settings of each trial, tells it their scores, and keeps its study in optuna.log."""

import contextlib
import inspect
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfdist.config.secrets import mask
from tfdist.config.sections import OptunaChoice, SweepSettings
from tfdist.config.values import suggestion
from tfdist.core.errors import ConfigError, import_extra, one_line
from tfdist.store.files import explaining, open_private, replacing, set_aside, strict_json
from tfdist.sweeps.results import Trial
from tfdist.sweeps.space import Space

JOURNAL = "optuna.log"

Row = dict[str, Any]

Curve = Callable[[Trial], Iterable[tuple[float, float]]]
"""A function that gives a trial's learning curve, as pairs of a score and the share of the steps done by then."""

_STUDY = "tfdist"
_STATES: dict[str, Any] = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}
_DEFAULTS: dict[str, dict[str, Any]] = {"MedianPruner": {"n_warmup_steps": 3}}
"""Default arguments for Optuna's classes, by name. The median pruner ignores the noisy start of each trial."""


class Search:
    """An Optuna study that draws a sweep's trials, prunes poor ones, and survives a kill or a damaged journal."""

    def __init__(self, settings: SweepSettings, space: Space, seed: int) -> None:
        """Prepares an Optuna search, and checks that its sampler and pruner can be used. It writes nothing yet."""
        self._optuna = import_extra("optuna", "sweep", "A sweep with a space")
        self._space = space
        self._seed = seed
        with self._quietly():
            self._distributions = {key: self._distribution(key) for key in space.dimensions}
            self._combinations = math.prod(map(_count_values, self._distributions.values()))
            self._settings = self._with_defaults(settings)
            self._pruner = self._make("pruner", self._settings.pruner, {})
            self._refuse_missing_imports()

    def _with_defaults(self, settings: SweepSettings) -> SweepSettings:
        """Returns a sweep's settings with the sampler and the pruner that suit it, where the user has named none."""
        chosen = {}
        if self._combinations <= settings.trials and not self._space.is_of_0_2:
            chosen["sampler"] = OptunaChoice(name="bruteforce")  # a repeated trial would have the same seeds
        if settings.seeds_per_trial > 1:
            chosen["pruner"] = OptunaChoice(name="none")  # it would judge a trial by its first seed
        return settings.model_copy(update={key: chosen[key] for key in chosen.keys() - settings.model_fields_set})

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        logging = self._optuna.logging
        before = logging.get_verbosity()
        logging.set_verbosity(logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", self._optuna.exceptions.ExperimentalWarning)
                yield
        finally:
            logging.set_verbosity(before)

    def _make(self, kind: str, choice: OptunaChoice, offered: dict[str, Any]) -> Any:
        """Makes an Optuna sampler or pruner, and passes it those of the `offered` arguments that its class takes."""
        module = getattr(self._optuna, f"{kind}s")
        classes = [name for name in module.__all__ if name.endswith(kind.title()) and "Base" not in name]
        names = {name.lower().removesuffix(kind): name for name in classes}
        wanted = choice.name.strip().lower().replace("_", "").removesuffix(kind)
        if (name := names.get("nop" if wanted == "none" else wanted)) is None:
            raise ConfigError(f"sweep.{kind}: Optuna has no {choice.name!r}; {suggestion(wanted, names)}")
        parameters = inspect.signature(getattr(module, name)).parameters
        kwargs = {key: value for key, value in offered.items() if key in parameters}
        try:
            return getattr(module, name)(**kwargs | _DEFAULTS.get(name, {}) | choice.kwargs)
        except (TypeError, ValueError, ImportError) as error:
            raise ConfigError(f"sweep.{kind}: cannot make {name}: {error}") from None

    def _sampler(self, number: int) -> Any:
        """Makes the Optuna sampler for trial `number`, seeded so that a resumed sweep draws the same settings."""
        choice = self._settings.sampler
        space = self._space
        grid = {key: space.labels(key) for key, given in space.dimensions.items() if isinstance(given, list)}
        name = choice.name.strip().lower()
        if name.startswith("grid") and len(grid) < len(space.dimensions):
            raise ConfigError("sweep.sampler: a grid needs a list of values for each setting, and not a range")
        if name.startswith("brute") and math.isinf(self._combinations):
            raise ConfigError("sweep.sampler: a brute-force search needs a `step` for each range of fractions")
        first = choice.kwargs.get("seed", self._seed)
        own_seed = (1_000_003 * first + number) % 2**32
        offered = {"seed": first % 2**32 if name.startswith(("grid", "qmc")) else own_seed, "search_space": grid}
        if name.startswith("qmc"):  # Optuna 4 draws from lists with this, and would seed it alike for every trial
            offered["independent_sampler"] = self._optuna.samplers.RandomSampler(seed=own_seed)
        choice = choice.model_copy(update={"kwargs": {k: v for k, v in choice.kwargs.items() if k != "seed"}})
        return self._make("sampler", choice, offered)

    def _refuse_missing_imports(self) -> None:
        """Raises `ConfigError` if the sampler or pruner needs a missing package, which a dry run in memory reveals."""
        study = self._optuna.create_study(sampler=self._optuna.samplers.RandomSampler(seed=0), pruner=self._pruner)
        sampler = self._sampler(0)
        first_trials = max(getattr(sampler, "_n_startup_trials", 0), 1)
        for number in range(min(first_trials, self._settings.trials - 1)):
            trial = study.ask(self._distributions)
            trial.report(number, 0)
            study.tell(trial, number)
        study.sampler = sampler
        kind = "sampler"
        try:
            trial = study.ask(self._distributions)
            kind = "pruner"
            trial.report(0, 0)
            trial.should_prune()
        except ImportError as error:
            missing = getattr(error.__cause__, "name", None) or error.name or error
            raise ConfigError(
                f"sweep.{kind}: {getattr(self._settings, kind).name} needs the package {missing}, which is not "
                f"installed; install it, or name another {kind}"
            ) from None

    def _distribution(self, key: str) -> Any:
        kinds = self._optuna.distributions
        given = self._space.dimensions[key]
        if isinstance(given, list):
            return kinds.CategoricalDistribution(self._space.labels(key))
        if key in self._space.whole_keys:
            return kinds.IntDistribution(int(given.low), int(given.high), step=int(given.step or 1), log=given.log)
        return kinds.FloatDistribution(given.low, given.high, step=given.step, log=given.log)

    def open(self, directory: Path, recorded: Sequence[Trial] | None = None, curve: Curve = lambda _: ()) -> bool:
        """Loads or creates the study's journal file, optuna.log, and returns whether that file had to be repaired.

        `recorded` are the trials in sweep.json, if that is whole. A journal that has lost any is made again from
        them, and from the evaluations that `curve` gives. Without them, its rows before the damage are used.
        """
        self._journal = journal = Journal(directory / JOURNAL)
        with self._quietly():
            while not self._load():
                journal.is_damaged = True
                del journal.rows[max(journal.rows_read - 1, 0) :]
            if recorded is None and not self._fits_space():
                raise ConfigError(
                    f"sweep.space: the trials in {one_line(directory)} were drawn from another space. Set the "
                    "earlier one, or name another directory."
                )
            if recorded is None:
                self._refuse_other_seeds(directory)
            if recorded is not None and not (self._fits_space() and self._holds(recorded)):
                journal.is_damaged = True
                journal.rows.clear()
                self._load()
                self._replay(recorded, curve, directory)
        was_damaged = journal.is_damaged
        journal.save()
        return was_damaged

    def _load(self) -> bool:
        """Builds the Optuna study from the rows of its journal file. Returns False if Optuna cannot use a row."""
        try:
            self._storage = self._optuna.storages.JournalStorage(self._journal)
            self._study = self._optuna.create_study(
                storage=self._storage, study_name=_STUDY, direction="maximize", pruner=self._pruner, load_if_exists=True
            )
        except Exception:  # a changed key or value fails in many ways
            if not self._journal.rows:
                raise
            return False
        return True

    def _fits_space(self) -> bool:
        return all(
            frozen.distributions.items() <= self._distributions.items()
            and (frozen.state.name == "RUNNING" or frozen.distributions.keys() == self._distributions.keys())
            for frozen in self._study.get_trials(deepcopy=False)
        )

    def _refuse_other_seeds(self, directory: Path) -> None:
        counts = {len(trial.seed_scores) or 1 for trial in self.trials() if trial.state == "complete"}
        if others := counts - {self._settings.seeds_per_trial}:
            raise ConfigError(
                f"sweep.seeds_per_trial: the trials in {one_line(directory)} were scored with {max(others)}. Set "
                "that, or name another directory."
            )

    def _holds(self, recorded: Sequence[Trial]) -> bool:
        """Returns whether Optuna's study has every trial that sweep.json records, with the same settings and result."""
        trials = self.trials()
        return len(trials) >= len(recorded) and all(
            strict_json(self._space.stored(own.settings)) == strict_json(other.settings)
            and (other.state == "running" or (own.state, own.score) == (other.state, other.score))
            for own, other in zip(trials, recorded, strict=False)
        )

    def _replay(self, recorded: Sequence[Trial], curve: Curve, directory: Path) -> None:
        for number, trial in enumerate(recorded):
            self._study.sampler = self._sampler(number)
            self._current = self._study.ask()
            if isinstance(self._study.sampler, self._optuna.samplers.QMCSampler):
                _ = self._current.relative_params  # uses up this trial's point of the sequence
            try:
                parameters = self._space.parameters(trial.settings)
                for key, distribution in self._distributions.items():
                    value = distribution.to_internal_repr(parameters[key])
                    self._storage.set_trial_param(self._trial_id(number), key, value, distribution)
            except (KeyError, ValueError):
                raise ConfigError(
                    f"directory: {JOURNAL} and sweep.json in {one_line(directory)} are both damaged. Restore one "
                    "of them, or delete both to have the trials drawn again."
                ) from None
            for score, progress in curve(self.trials()[number]):
                self._report(score, progress)
            if trial.state == "running":
                self.keep_seed_scores(trial.seed_scores)
            else:
                self.tell(trial)

    def _trial_id(self, number: int) -> int:
        study_id = self._storage.get_study_id_from_name(_STUDY)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, number)

    def trials(self) -> list[Trial]:
        return [
            Trial(
                number=frozen.number,
                settings=self._space.point(frozen.params),
                state=_STATES.get(frozen.state.name, "running"),
                score=frozen.user_attrs.get("score"),
                seed_scores=tuple(frozen.user_attrs.get("seed_scores", ())),
                directory=f"trial-{frozen.number:03d}",
                error=mask(frozen.user_attrs.get("error") or "") or None,
            )
            for frozen in self._study.get_trials(deepcopy=False)
        ]

    def next_trial(self) -> Trial | None:
        """Returns the next trial to run: an interrupted one, or else a new one, or None if the search is over."""
        trials = self.trials()
        number = next((trial.number for trial in trials if trial.state == "running"), len(trials))
        with self._quietly():
            self._study.sampler = self._sampler(number)
            if number < len(trials):
                self._current = self._optuna.Trial(self._study, self._trial_id(number))
            elif number >= self.planned_trials():
                return None
            else:
                self._current = self._study.ask()
            self._suggest()
        return self.trials()[number]

    def planned_trials(self) -> int:
        """Returns how many trials the search will have. A grid or a brute-force search may end before `trials`."""
        trials = self._study.get_trials(deepcopy=False)
        with self._quietly():
            sampler = self._sampler(0)
        left: float = math.inf
        if isinstance(sampler, self._optuna.samplers.GridSampler):  # which ignores the trials of other samplers
            left = self._combinations - len({frozen.system_attrs.get("grid_id") for frozen in trials} - {None})
        elif isinstance(sampler, self._optuna.samplers.BruteForceSampler):
            left = self._combinations - len({tuple(frozen.params.values()) for frozen in trials})
        return max(int(min(len(trials) + left, self._settings.trials)), len(trials))

    def _suggest(self) -> None:
        for key, given in self._distributions.items():
            if isinstance(self._space.dimensions[key], list):
                self._current.suggest_categorical(key, given.choices)
            else:
                suggest = self._current.suggest_int if key in self._space.whole_keys else self._current.suggest_float
                suggest(key, given.low, given.high, step=given.step, log=given.log)

    def should_stop(self, score: float, progress: float) -> bool:
        """Reports the current trial's score to Optuna, and returns whether the pruner would stop that trial early."""
        with self._quietly():
            self._report(score, progress)
            return progress < 1 and bool(self._current.should_prune())

    def _report(self, score: float, progress: float) -> None:
        """Reports the current trial's intermediate score to Optuna, at most once for each tenth of its steps."""
        tenth = math.floor(10 * progress + 1e-9)
        if tenth not in self._study.get_trials(deepcopy=False)[self._current.number].intermediate_values:
            self._current.report(score, tenth)

    def keep_seed_scores(self, scores: Sequence[float]) -> None:
        """Records the scores of the current trial's finished seeds, so that a resume does not train those again."""
        if scores:
            self._current.set_user_attr("seed_scores", list(scores))

    def tell(self, trial: Trial) -> None:
        """Records the final state and score of the current trial in the study."""
        state = self._optuna.trial.TrialState[next(name for name, own in _STATES.items() if own == trial.state)]
        with self._quietly():
            self.keep_seed_scores(trial.seed_scores)
            self._current.set_user_attr("score", trial.score)
            self._current.set_user_attr("error", trial.error and mask(trial.error))
            try:
                self._study.tell(self._current, trial.score if trial.state == "complete" else None, state)
            except RuntimeError as error:  # how a grid that has run out stops a study, outside Optuna's own loop
                if "Study.stop" not in str(error):
                    raise


def _count_values(distribution: Any) -> float:
    """Returns how many values an Optuna distribution can give, which is infinite for a range with no step."""
    if hasattr(distribution, "choices"):
        return len(distribution.choices)
    return round((distribution.high - distribution.low) / distribution.step) + 1 if distribution.step else math.inf


class Journal:
    """A backend for Optuna's `JournalStorage`, which writes the same file as Optuna's own `JournalFileBackend`.

    It needs no lock of its own, since the sweep holds its directory's. It keeps the rows in memory, so it can write
    them all again if the file is deleted while the sweep is going.
    """

    def __init__(self, path: Path) -> None:
        """Reads the rows of Optuna's journal file, up to the first damaged one. It writes nothing until `save`."""
        self._path = path
        self.rows: list[Row] = []
        self.rows_read = 0
        """The number of journal rows that Optuna has read. If Optuna raises, the last row read was the cause."""
        self.is_damaged = False
        self._saved_bytes: int | None = None
        with explaining(path):
            lines = path.read_bytes().split(b"\n") if path.exists() else []
        for line in lines[:-1]:  # what follows the last newline was torn by a kill
            try:
                self.rows.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                self.is_damaged = True
                break

    def read_logs(self, log_number_from: int) -> Iterator[Row]:
        for number in range(log_number_from, len(self.rows)):
            self.rows_read = number + 1
            yield self.rows[number]

    def append_logs(self, logs: list[Row]) -> None:
        added = _encoded(logs)
        self.rows += map(json.loads, added.splitlines())
        if self._saved_bytes is None:
            return
        with explaining(self._path), open_private(self._path, "ab") as file:
            if file.tell() >= self._saved_bytes:
                file.write(added)
                file.flush()
                os.fsync(file.fileno())
                self._saved_bytes = file.tell()
                return
        self.save()

    def save(self) -> None:
        """Rewrites Optuna's journal file from memory, and appends new rows from then on. A damaged file is renamed."""
        if self.is_damaged and self._path.exists():
            set_aside(self._path, "damaged")
        self.is_damaged = False
        with replacing(self._path) as file:
            self._saved_bytes = file.write(_encoded(self.rows))


def _encoded(rows: list[Row]) -> bytes:
    return "".join(f"{json.dumps(row, separators=(',', ':'))}\n" for row in rows).encode()
