"""Asks Optuna for trials, and tells it how they went. Its journal is all that a resume needs of the search."""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfdist.config.sweep import OptunaChoice, SweepSettings
from tfdist.config.values import suggestion
from tfdist.errors import ConfigError
from tfdist.extras import import_extra
from tfdist.run.files import JsonLines, explaining
from tfdist.sweeps.results import Trial
from tfdist.sweeps.space import Space

JOURNAL = "optuna.log"
_STUDY = "tfdist"
_STATES = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}
_DEFAULTS: dict[str, dict[str, Any]] = {"MedianPruner": {"n_warmup_steps": 3}}
"""A learning curve says little in its first tenths."""


class Search:
    def __init__(self, settings: SweepSettings, space: Space, seed: int) -> None:
        """It writes nothing until `open`."""
        self._optuna = import_extra("optuna", "sweep", "A sweep with a space")
        self._settings, self._space, self._seed = settings, space, seed
        with self._quietly():
            self._pruner = self._make("pruner", settings.pruner, {})
            self._sampler(0)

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
        """It gets those of `offered` that it takes."""
        module = getattr(self._optuna, f"{kind}s")
        names = {
            n.lower().removesuffix(kind): n for n in module.__all__ if n.endswith(kind.title()) and "Base" not in n
        }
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
        """One for each trial, so that a resume draws what an unbroken sweep would, and nothing twice."""
        choice, space = self._settings.sampler, self._space
        grid = {key: space.labels(key) for key, given in space.dimensions.items() if isinstance(given, list)}
        name = choice.name.strip().lower()
        if name.startswith("grid") and len(grid) < len(space.dimensions):
            raise ConfigError("sweep.sampler: a grid needs a list of values for each setting, and not a range")
        is_one_sequence = name.startswith(("grid", "qmc"))
        first = choice.kwargs.get("seed", self._seed)
        seed = (first if is_one_sequence else 1_000_003 * first + number) % 2**32
        choice = choice.model_copy(update={"kwargs": {k: v for k, v in choice.kwargs.items() if k != "seed"}})
        return self._make("sampler", choice, {"seed": seed, "search_space": grid})

    def open(self, directory: Path) -> None:
        """Only for the holder of the directory's lock."""
        path, storages = directory / JOURNAL, self._optuna.storages
        with explaining(path), self._quietly():
            path.with_name(f"{JOURNAL}.lock").unlink(missing_ok=True)  # a kill may leave it, and a torn row
            JsonLines(path, path.stat().st_size if path.exists() else 0)
            self._storage = storages.JournalStorage(storages.journal.JournalFileBackend(str(path)))
            self._study = self._optuna.create_study(
                storage=self._storage, study_name=_STUDY, direction="maximize", pruner=self._pruner, load_if_exists=True
            )
        self._path = path

    def trials(self) -> list[Trial]:
        return [
            Trial(
                number=frozen.number,
                settings=self._space.point(frozen.params),
                state=_STATES.get(frozen.state.name, "running"),
                score=frozen.user_attrs.get("score"),
                directory=f"trial-{frozen.number:03d}",
                error=frozen.user_attrs.get("error"),
            )
            for frozen in self._study.get_trials(deepcopy=False)
        ]

    def next_trial(self) -> Trial | None:
        """The one that a kill cut short, or else a new one. None once there are enough."""
        trials = self.trials()
        number = next((trial.number for trial in trials if trial.state == "running"), len(trials))
        if number == len(trials) and (number >= self._settings.trials or self._study.user_attrs.get("exhausted")):
            return None
        with explaining(self._path), self._quietly():
            self._study.sampler = self._sampler(number)
            if number < len(trials):
                study_id = self._storage.get_study_id_from_name(_STUDY)
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
                self._current = self._optuna.Trial(self._study, trial_id)
            else:
                self._current = self._study.ask()
            self._suggest()
        return self.trials()[number]

    def _suggest(self) -> None:
        for key, given in self._space.dimensions.items():
            if isinstance(given, list):
                self._current.suggest_categorical(key, self._space.labels(key))
            elif key in self._space.whole_keys:
                self._current.suggest_int(
                    key, int(given.low), int(given.high), step=int(given.step or 1), log=given.log
                )
            else:
                self._current.suggest_float(key, given.low, given.high, step=given.step, log=given.log)

    def should_stop(self, score: float, progress: float) -> bool:
        """Takes an evaluation of the current trial. They are compared at each tenth of the run."""
        tenth = math.floor(10 * progress + 1e-9)
        with explaining(self._path), self._quietly():
            if tenth not in self._study.get_trials(deepcopy=False)[self._current.number].intermediate_values:
                self._current.report(score, tenth)
            return progress < 1 and bool(self._current.should_prune())

    def tell(self, trial: Trial) -> None:
        state = self._optuna.trial.TrialState[next(name for name, own in _STATES.items() if own == trial.state)]
        with explaining(self._path), self._quietly():
            self._current.set_user_attr("score", trial.score)
            self._current.set_user_attr("error", trial.error)
            try:
                self._study.tell(self._current, trial.score if trial.state == "complete" else None, state)
            except RuntimeError as error:  # how a grid that has run out stops a study, outside Optuna's own loop
                if "Study.stop" not in str(error):
                    raise
                self._study.set_user_attr("exhausted", True)
