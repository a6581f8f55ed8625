"""Keras's own callbacks, to which an update is a batch and an evaluation ends an epoch."""

import contextlib
import csv
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import toys
from in_process import QUICK, code_in
from processes import ROOT, rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfdist

SIZES = {"batch_steps": 16, "unroll_steps": 8}
SMALL = {
    **QUICK,
    "env": toys.Match,
    "model": {"hidden": [2]},
    "envs": 2,
    "evaluation": {"episodes": 2, "every_steps": 16},
}
OBSERVATIONS = np.float32([[-1], [1]])


@pytest.fixture(scope="module")
def keras(tf):
    import keras

    return keras


class Evaluations(tfdist.Callback, list):
    on_evaluation = list.append


def chances(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def scripted(keras, scores):
    """Returns a callback that puts one of `scores` into each epoch's logs, for the callbacks after it."""
    return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch]))


@pytest.fixture(scope="module")
def run(keras, tmp_path_factory):
    """A run whose score is best at epoch 2, so that it stops at epoch 4."""
    folder = tmp_path_factory.mktemp("keras")
    kinds = keras.callbacks
    run = SimpleNamespace(folder=folder, evaluations=Evaluations(), history=kinds.History())
    best = {"monitor": "score", "mode": "max"}
    callbacks = [
        run.evaluations,
        scripted(keras, [0, 1, 5, 2, 3, 9, 9, 9, 9, 9]),
        kinds.CallbackList([run.history, kinds.TerminateOnNaN()]),
        kinds.EarlyStopping(**best, patience=2, restore_best_weights=True),
        kinds.ModelCheckpoint(folder / "best.keras", **best, save_best_only=True),
        kinds.ReduceLROnPlateau(**best, patience=1, factor=0.5),
        kinds.CSVLogger(folder / "log.csv"),
        kinds.TensorBoard(folder / "board", histogram_freq=1, update_freq="batch", write_steps_per_second=True),
    ]
    algorithm = {**SIZES, "epochs": 1, "optimizer": keras.optimizers.SGD(0.5)}
    run.result = tfdist.train(**SMALL, algorithm=algorithm, steps=1600, directory=folder / "run", callbacks=callbacks)
    return run


def test_early_stopping_ends_the_run(run):
    assert run.history.epoch == [0, 1, 2, 3, 4]
    assert run.result.steps < 200


def test_each_epoch_has_its_evaluations_numbers(run):
    assert run.history.history["mean_return"] == [one.mean_return for one in run.evaluations[:5]]
    assert run.history.history["val_loss"] == [-one.mean_return for one in run.evaluations[:5]]


def test_each_epoch_has_the_metrics_of_the_update_that_made_its_policy(run):
    assert run.history.history["updates"] == [1, 1, 2, 3, 4]
    assert len(set(run.history.history["value_loss"])) == 4


def test_the_best_epochs_weights_are_the_runs_result(run):
    best = run.evaluations[2].policy.probabilities(OBSERVATIONS)
    assert (best != run.evaluations[4].policy.probabilities(OBSERVATIONS)).any()
    for policy in (run.result.policy, run.result.evaluation.policy, tfdist.load_policy(run.folder / "run")):
        np.testing.assert_array_equal(policy.probabilities(OBSERVATIONS), best)


def test_a_model_checkpoint_holds_the_weights_that_were_evaluated(run, keras):
    logits = keras.saving.load_model(run.folder / "best.keras")(OBSERVATIONS)["logits"]
    np.testing.assert_allclose(chances(logits), run.evaluations[2].policy.probabilities(OBSERVATIONS), atol=1e-6)


def test_a_plateau_lowers_the_learning_rate(run):
    assert rows(run.folder / "run/metrics.jsonl")[-1]["learning_rate"] < 0.5


def test_tensorboard_gets_each_epoch(run):
    board = EventAccumulator(str(run.folder / "board/train"), {"tensors": 0}).Reload()
    assert [event.step for event in board.Tensors("epoch_mean_return")] == [0, 1, 2, 3, 4]
    tags = board.Tags()["tensors"]
    assert "batch_entropy" in tags
    assert any(tag.endswith("kernel/histogram") for tag in tags)  # Keras 3.12 leaves out the layer's name


@pytest.fixture(scope="module")
def resumed(keras, tmp_path_factory):
    """A run of DQN, whose loss comes late, and which has been resumed."""
    folder = tmp_path_factory.mktemp("keras_resumed")
    algorithm = {**SIZES, "name": "dqn", "learning_starts": 24, "minibatch_steps": 8, "replay_steps": 99}
    for steps in (48, 80):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        callbacks = [halving, keras.callbacks.CSVLogger(folder / "log.csv", append=True)]
        tfdist.train(**SMALL, algorithm=algorithm, steps=steps, directory=folder / "run", callbacks=callbacks)
    with open(folder / "log.csv") as file:
        return SimpleNamespace(table=list(csv.DictReader(file)), evaluations=rows(folder / "run/evaluations.jsonl"))


def test_a_csv_file_has_a_row_for_each_evaluation(resumed):
    found = [(int(row["epoch"]), float(row["mean_return"])) for row in resumed.table]
    assert found == list(enumerate(row["mean_return"] for row in resumed.evaluations))


def test_a_csv_file_gets_a_column_for_a_metric_that_comes_late(resumed):
    assert resumed.table[0]["loss"] == "NA" != resumed.table[-1]["loss"]


def test_a_scheduled_rate_goes_on_through_a_resume(resumed):
    rates = [float(row["learning_rate"]) for row in resumed.table]
    np.testing.assert_allclose(rates, 1e-3 / 2 ** np.arange(1, len(rates) + 1), rtol=1e-5)


def test_an_interrupted_epoch_lowers_the_rate_once_and_a_new_rate_replaces_it(keras, tmp_path):
    class Interrupting(tfdist.Callback):
        def on_update(self, update):
            rates.append(update.metrics["learning_rate"])
            raise KeyboardInterrupt

    rates = []
    settings = {**SMALL, "evaluation": {"episodes": 1, "every_steps": 10**6}, "steps": 10**6, "directory": tmp_path}
    for rate in (0.1, 0.1, 0.1, 0.8):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        with pytest.raises(KeyboardInterrupt):
            tfdist.train(**settings, algorithm={**SIZES, "learning_rate": rate}, callbacks=[halving, Interrupting()])
    assert rates[2:] == pytest.approx([rates[1], 0.4])


def test_an_interrupted_epoch_lowers_the_rate_of_a_chiefs_optimizer_once(keras, tmp_path):
    rates = []
    for _ in range(2):
        optimizer = keras.optimizers.SGD(1.0)
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        settings = {**SMALL, "directory": tmp_path, "track": {"optimizer": optimizer}, "callbacks": [halving]}
        with contextlib.suppress(KeyboardInterrupt), tfdist.Chief(**settings) as chief:
            rates.append(float(optimizer.learning_rate))
            chief.publish()
            raise KeyboardInterrupt
    assert rates == [0.5, 0.5]


def test_a_chiefs_own_optimizer_is_the_callbacks(keras):
    optimizer = keras.optimizers.SGD(1.0)
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.25), history := keras.callbacks.History()]
    with tfdist.Chief(env=toys.Match, track={"optimizer": optimizer}, callbacks=callbacks, **QUICK) as chief:
        chief.publish({"loss": 3})
    assert (history.history["loss"], float(optimizer.learning_rate)) == ([3, 3], 0.25)


def test_weights_that_a_callback_sets_as_it_stops_are_the_result(keras):
    class Zeroing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.set_weights([0 * array for array in self.model.get_weights()])
            self.model.stop_training = True

    with tfdist.Chief(**SMALL, callbacks=[Zeroing()]) as chief:
        for _ in chief.batches(**SIZES):
            chief.trainable_variables[-1].assign_add([1])
            chief.publish()
    assert (chief.policy.values(OBSERVATIONS) == 0).all()


def test_no_epoch_swaps_the_weights_from_the_thread_of_a_dataset(keras, tf):
    threads = []
    noting = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: threads.append(threading.current_thread()))
    with tfdist.Chief(**SMALL, callbacks=[noting]) as chief:
        rewards = (batch.rewards for batch in chief.batches(steps=64, **SIZES))
        for _ in tf.data.Dataset.from_generator(lambda: rewards, tf.float32).prefetch(1):
            chief.publish({"loss": 1})
    assert set(threads) == {threading.current_thread()}


def test_the_docs_callbacks_stop_a_run_whose_return_is_flat(keras, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"keras": keras, "tfdist": tfdist, "settings": {**SMALL, "env": toys.Steady, "algorithm": SIZES}}
    exec(code_in("docs/tensorflow.md", "EarlyStopping(").replace('env="CartPole-v1"', "**settings"), names)
    assert names["callbacks"][0].stopped_epoch == 3


def test_the_docs_say_what_becomes_of_each_callback_that_keras_ships(keras):
    shipped = {name for name in dir(keras.callbacks) if name[0].isupper()} - {"Callback"}
    assert shipped - set(re.findall(r"`(\w+)`", (ROOT / "docs/tensorflow.md").read_text())) == set()


@pytest.mark.parametrize(
    ("name", "arguments", "settings"),
    [
        ("BackupAndRestore", {"backup_dir": "backup"}, {}),
        ("ProgbarLogger", {}, {}),
        ("SwapEMAWeights", {}, {}),
        ("TensorBoard", {"embeddings_freq": 1}, {}),
        ("EarlyStopping", {}, {"evaluation": False}),
        ("ModelCheckpoint", {"filepath": "a.weights.h5", "save_weights_only": True}, {}),
        ("ReduceLROnPlateau", {}, {"algorithm": {"learning_rate": {"start": 1, "end": 0.5}}}),
    ],
)
def test_a_callback_that_cannot_work_is_refused_by_name(keras, tmp_path, name, arguments, settings):
    with pytest.raises(tfdist.ConfigError, match=f"callbacks: {name} cannot be used"):
        tfdist.train(**SMALL | settings, directory=tmp_path, callbacks=getattr(keras.callbacks, name)(**arguments))
