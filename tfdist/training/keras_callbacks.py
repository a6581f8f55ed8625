"""Runs Keras callbacks in a training run. To them, an update is a batch, and an evaluation ends an epoch."""

from __future__ import annotations

import csv
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.core.events import Callback, Evaluation, Update
from tfdist.core.snapshot import Snapshot
from tfdist.policy.keras_backend import keras
from tfdist.reporting.statistics import Counters
from tfdist.training.keras_model import ModelForCallbacks
from tfdist.training.learner import Learner

Logs = dict[str, float]

_REFUSED = {
    "BackupAndRestore": "a run with a `directory` saves all its state there, and resumes by itself",
    "OrbaxCheckpoint": "it saves the state of `fit`; set `directory`, or use ModelCheckpoint",
    "ProgbarLogger": "the number of updates between evaluations is not known; set progress=True",
    "SwapEMAWeights": "evaluations play the published weights; give the optimizer an ema_overwrite_frequency",
}
"""The callbacks that Keras ships and that cannot work in a run, each with the reason."""

_SETTERS_OF_THE_RATE = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_HIGHER_IS_BETTER = ("mean_return", "val_mean_return", "episode_return", "success_rate", "win_rate", "returns/")


class KerasCallbacks(Callback):
    """Turns a run's events into calls of the user's Keras callbacks, and lets those stop the run or choose its weights.

    Training goes on while an evaluation plays. So during `on_epoch_end`, the model holds the evaluated weights.
    """

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], config: Config) -> None:
        self._callbacks = [one for given in callbacks for one in _members(given)]
        for callback in self._callbacks:
            _refuse_if_unsuited(callback, config)
        self._kept: dict[str, Any] = {"epoch": 0, "learning_rate": None}  # in checkpoints
        self._rate: float | None = None  # the last that a callback has set
        self._batch = 0
        self._is_in_batch = False
        self._is_finishing = False
        self._has_ended = False
        self._updating_thread = 0
        self._metrics: Logs = {}  # the latest value of each
        self._versions: dict[int, tuple[Snapshot, Logs]] = {}  # those that may yet be scored
        self._unreported: list[tuple[Evaluation, Snapshot, Logs]] = []
        self._chosen_weights: list[np.ndarray] | None = None  # those that a callback has set for the run's end

    def attach(self, learner: Learner) -> None:
        """Checks the callbacks against the run's policies, and adds the count of epochs to the state that it saves."""
        self._learner = learner
        self._model = model = ModelForCallbacks(learner)
        for callback in self._callbacks:
            if isinstance(callback, _SETTERS_OF_THE_RATE) and model.rate.obstacle:
                _refuse(callback, model.rate.obstacle)
            is_saver = isinstance(callback, keras.callbacks.ModelCheckpoint)
            if is_saver and (obstacle := model.obstacle_to_saving(callback.save_weights_only)):
                _refuse(callback, f"{obstacle}; the run's `directory` keeps the latest policies and the best")
        learner.tracked["keras_callbacks"] = self._kept

    def begin(self, counters: Counters, unevaluated: Callable[[], Sequence[Snapshot]]) -> None:
        """Starts the callbacks. `unevaluated` returns the versions of the policy that wait for an evaluation."""
        self._counters = counters
        self._unevaluated = unevaluated
        self._versions = {one.version: (one, {}) for one in (*unevaluated(), self._learner.snapshot)}
        for callback in self._callbacks:
            if getattr(callback, "mode", None) == "auto" and str(callback.monitor).startswith(_HIGHER_IS_BETTER):
                callback.mode = "max"
            callback.set_model(self._model)
            callback.set_params({"verbose": 0, "epochs": None, "steps": None})
        if any(isinstance(callback, _SETTERS_OF_THE_RATE) for callback in self._callbacks):
            self._model.rate.show(0, 0, None)
            configured = self._model.rate.current
            if self._kept.get("configured_rate") == configured:  # a rate that the user has changed comes first
                self._rate = self._kept["learning_rate"]
            self._kept |= {"configured_rate": configured, "learning_rate": self._rate}
            self._model.rate.hold(self._rate)
        self._undo_start_of_epoch()
        self._call("on_train_begin", {})
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        before = self._model.rate.current
        self._call("on_epoch_begin", self._kept["epoch"], {})
        after = self._model.rate.current
        self._kept["rate_change"] = None if after == before else [before, after]

    def _undo_start_of_epoch(self) -> None:
        """Takes back what an interrupted epoch did to the rate of a `Chief`'s optimizer, since it begins again."""
        if change := self._kept.get("rate_change"):
            before, after = change
            if self._model.rate.current == after:  # otherwise, the user's loop has set another since
                self._model.optimizer.learning_rate = before

    def before_update(self) -> None:
        if not (self._is_in_batch or self._has_ended):
            self._is_in_batch = True
            self._call("on_train_batch_begin", self._batch, {})

    def on_update(self, update: Update) -> bool:
        if self._has_ended:
            return False
        self.before_update()
        self._updating_thread = threading.get_ident()
        self._metrics |= update.metrics
        waiting = {snapshot.version for snapshot in self._unevaluated()}
        self._versions = {version: kept for version, kept in self._versions.items() if version in waiting}
        self._versions[update.policy_version] = (self._learner.snapshot, dict(self._metrics))
        for _, metrics in (*self._versions.values(), *(one[1:] for one in self._unreported)):
            if not metrics:  # no update has made the first version, so it takes the metrics of the one that follows it
                metrics.update(self._metrics)
        self._call("on_train_batch_end", self._batch, dict(update.metrics))
        self._batch += 1
        self._is_in_batch = False
        return self._end_epochs()

    def on_evaluation(self, evaluation: Evaluation) -> bool:
        if self._has_ended:
            return False
        self._unreported.append((evaluation, *self._versions[evaluation.policy_version]))
        # A dataset's thread may be the one that hears of it, and must not swap the weights while the user's loop runs.
        return bool(self._metrics) and threading.get_ident() == self._updating_thread and self._end_epochs()

    @property
    def have_stopped(self) -> bool:
        """True once a Keras callback has asked the run to stop."""
        return bool(self._model.stop_training)

    def _end_epochs(self) -> bool:
        """Tells the callbacks of each evaluation that they have not heard of. Returns True if one has asked to stop."""
        while self._unreported and not self.have_stopped:
            self._end_epoch(*self._unreported.pop(0))
        return self.have_stopped

    def _end_epoch(self, evaluation: Evaluation, snapshot: Snapshot, metrics: Logs) -> None:
        model = self._model
        scores = _scores(evaluation)
        prefixes = map(self._learner.mapping.prefix, self._learner.networks)
        evaluated = [array for prefix in prefixes for array in snapshot.weights_under(prefix)]
        newest = model.get_weights()
        model.set_weights(evaluated)
        try:
            self._call("on_test_begin", {})
            self._call("on_test_end", dict(scores))
            losses = {"val_loss": -evaluation.mean_return, "val_mean_return": evaluation.mean_return}
            self._call("on_epoch_end", self._kept["epoch"], {**metrics, **scores, **losses})
            if not model.holds(evaluated):  # a callback has chosen other weights
                newest = model.get_weights()
                if self.have_stopped or self._is_finishing:  # otherwise, training goes on from them
                    self._chosen_weights = newest
        finally:
            model.set_weights(newest)
        self._kept["epoch"] += 1
        self._kept["rate_change"] = None
        self._batch = 0
        is_last = self._is_finishing and not (self._unreported or self._unevaluated())
        if not (self.have_stopped or is_last):
            self._begin_epoch()

    def note_finishing(self) -> None:
        """Notes that training is over, so that no epoch begins after the last evaluation."""
        self._is_finishing = True

    def end(self) -> bool:
        """Ends the callbacks, unless they have ended. Returns True if they have given the policy other weights."""
        if self._has_ended:
            return False
        self._end_epochs()
        self._has_ended = True
        before = self._model.get_weights()
        if self._chosen_weights:
            self._model.set_weights(self._chosen_weights)
        self._call("on_train_end", dict(self._metrics))
        return bool(self._chosen_weights) or not self._model.holds(before)

    def _call(self, hook: str, *arguments: Any) -> None:
        rate = self._model.rate
        rate.show(self._counters.steps, self._counters.updates, self._metrics.get("learning_rate"))
        for callback in self._callbacks:
            if hook == "on_epoch_end" and isinstance(callback, keras.callbacks.CSVLogger):
                _make_columns(callback, arguments[-1])
            getattr(callback, hook)(*arguments)
            if (new_rate := rate.changed_rate()) is not None:
                if rate.obstacle:
                    _refuse(callback, f"it sets the learning rate, but {rate.obstacle}")
                rate.hold(new_rate)
                self._rate = new_rate
        if hook == "on_epoch_end":  # a resume begins the next epoch again, and so repeats its changes
            self._kept["learning_rate"] = self._rate


def _members(callback: keras.callbacks.Callback) -> list[keras.callbacks.Callback]:
    return callback.callbacks if isinstance(callback, keras.callbacks.CallbackList) else [callback]


def _refuse(callback: object, reason: str) -> NoReturn:
    raise ConfigError(f"callbacks: {type(callback).__name__} cannot be used: {reason}")


def _refuse_if_unsuited(callback: keras.callbacks.Callback, config: Config) -> None:
    for name, reason in _REFUSED.items():
        if isinstance(callback, getattr(keras.callbacks, name, ())):
            _refuse(callback, reason)
    if isinstance(callback, keras.callbacks.TensorBoard) and callback.embeddings_freq:
        _refuse(callback, "its projector reads the checkpoints of `fit`; leave out embeddings_freq")
    hook = callback.on_epoch_end
    if not config.evaluation and getattr(hook, "__func__", hook) is not keras.callbacks.Callback.on_epoch_end:
        _refuse(callback, "an epoch ends with an evaluation, and this run has none; set `evaluation`")


def _scores(evaluation: Evaluation) -> Logs:
    scores = {name: value for name, value in vars(evaluation).items() if isinstance(value, int | float)}
    scores |= {f"returns/{name}": value for name, value in evaluation.policy_returns.items()}
    return scores | {f"evaluation/{key}": value for key, value in evaluation.info.items()}


def _make_columns(logger: keras.callbacks.CSVLogger, logs: Mapping[str, float]) -> None:
    """Rewrites a `CSVLogger`'s file with a column for each of `logs`, since Keras drops a metric that comes late."""
    if logger.keys and logs.keys() <= set(logger.keys):
        return
    logger.csv_file.close()
    open_as_keras_did = tf.io.gfile.GFile if isinstance(logger.csv_file, tf.io.gfile.GFile) else open
    with open_as_keras_did(logger.filename) as file:
        rows = list(csv.DictReader(file, delimiter=logger.sep))
    logger.keys = sorted({*logs, *(key for row in rows for key in row if key)} - {"epoch"})
    logger.csv_file = open_as_keras_did(logger.filename, "w")
    logger.writer = csv.DictWriter(logger.csv_file, ["epoch", *logger.keys], "NA", "ignore", delimiter=logger.sep)
    logger.writer.writeheader()
    logger.writer.writerows(rows)
