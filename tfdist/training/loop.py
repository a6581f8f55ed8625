"""The function `train`, and the training loop of the built-in algorithms."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tfdist.cluster.control.cluster import Cluster
from tfdist.cluster.processes.interrupts import debugger_quit_as_ctrl_c
from tfdist.cluster.sizes import refuse_oversized_training
from tfdist.config.loading import Source
from tfdist.config.schema import Config
from tfdist.core.events import Callback, Result
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.source import DataSource, stored_pieces
from tfdist.sampling.batches import Batch
from tfdist.store.settings import load_run_config
from tfdist.training.learner import AlgorithmLearner
from tfdist.training.other_runs import frozen_policies
from tfdist.training.run import Run
from tfdist.training.setup import with_training_defaults

if TYPE_CHECKING:
    import keras


def train(
    config: Source = None, /, *, callbacks: Sequence[Callback | keras.callbacks.Callback] = (), **settings: Any
) -> Result:
    """Trains a policy, and returns when it has finished. Keywords override the config's settings.

        result = tfdist.train("configs/cartpole.yaml", workers=4)

    To resume a run, pass its directory in place of the config, or set the same `directory` again. Learning settings
    that are not given then keep their stored values. Ctrl-C and SIGTERM save a checkpoint before they raise. For Keras
    callbacks, each evaluation ends an epoch.
    """
    return run_training(load_run_config(config, keywords=settings), callbacks)


def run_training(
    config: Config,
    callbacks: Sequence[Callback] = (),
    *,
    start_loopback_tasks: bool = False,
    replaces_chief: bool = False,
    cluster: Cluster | None = None,
) -> Result:
    """Trains a policy from a loaded config, and returns the result. The keywords are passed on to `Run`."""
    config = with_training_defaults(config)
    run = Run(
        config, callbacks, start_loopback_tasks=start_loopback_tasks, replaces_chief=replaces_chief, cluster=cluster
    )
    with run, debugger_quit_as_ctrl_c():
        if result := run.stored_result():
            return result
        loop = TrainingLoop(run)
        # Signals are let through only while the loop waits, so that each batch that is counted is learned from.
        with run.interrupts.deferred():
            while run.may_go_on(config.steps):
                loop.learn_from(loop.next_batch())
        return run.finish()


class TrainingLoop:
    """Builds a run's algorithms, and has the two steps that training repeats: `next_batch` and `learn_from`."""

    def __init__(self, run: Run) -> None:
        config = run.config
        start = run.start
        mapping = run.policy_mapping()
        refuse_oversized_training(config, run.placement, mapping)
        frozen = frozen_policies(config, mapping, start.resumed, run.log.warning)
        self.learner = AlgorithmLearner(
            config, mapping, frozen, start.network_revision, run.log.warning, run.open_learners()
        )
        fills_replay = config.data and not config.algorithm.is_offline and not start.resumed
        run.begin(self.learner, _fill_replay(self.learner, config, run.log) if fills_replay else ())
        if isinstance(run.source, DataSource):
            _study(self.learner, run.source)
        self._run = run
        self._request = self.learner.request(lambda: run.steps)
        self._warm_up: Callable[[], None] | None = self.learner.warm_up

    def next_batch(self) -> Batch:
        request = dataclasses.replace(self._request, options=self.learner.sampling_options())
        batch = self._run.next_batch(request, self._run.config.steps, meanwhile=self._warm_up)
        self._warm_up = None
        return batch

    def learn_from(self, batch: Batch) -> dict[str, float]:
        """Updates the policies on a batch, publishes their new weights, and returns the update's metrics."""
        run = self._run
        with run.updating():
            metrics = self.learner.update(batch, run.steps - batch.steps)
            run.publish(metrics)
        run.after_update()
        return metrics


def _study(learner: AlgorithmLearner, source: DataSource) -> None:
    from tfdist.algorithms.offline import Offline

    for algorithm in learner.algorithms.values():
        if isinstance(algorithm, Offline):
            algorithm.study(source.pieces)


def _fill_replay(learner: AlgorithmLearner, config: Config, log: logging.Logger) -> Sequence[str]:
    """Puts the decisions of `config.data` into the replay buffer, and returns hashes that identify that data."""
    from tfdist.algorithms.off_policy import OffPolicy

    (algorithm,) = learner.algorithms.values()
    assert isinstance(algorithm, OffPolicy)
    fingerprint = Fingerprint()
    count = 0
    for piece in stored_pieces(config, algorithm.network.env_spaces, log, fingerprint):
        algorithm.prefill(piece)
        count += piece.rewards.size
    log.info(f"Data: the replay starts with {count:,} stored decisions.")
    if algorithm.replay.has_overwritten:
        log.warning(
            f"algorithm.replay_steps={algorithm.replay.capacity:,} keeps only the last of those. Unset it to keep all."
        )
    return fingerprint.hashes
