"""Runs one trial after another on the same cluster."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfdist.cluster.control.cluster import Cluster, Outcome
from tfdist.cluster.spec import place
from tfdist.config.schema import Config
from tfdist.config.secrets import mask
from tfdist.core.errors import ClusterError, TfdistError
from tfdist.core.events import Callback
from tfdist.store.files import WriteError, make_folder
from tfdist.sweeps.results import Trial
from tfdist.training.loop import run_training
from tfdist.training.setup import pack_envs, start_cluster, with_training_defaults

ScoreOf = Callable[[Mapping[str, Any]], float | None]
"""A function from an evaluation's fields to a trial's score. It returns None if the evaluation cannot be ranked."""


class TrialRunner:
    """Trains a sweep's trials one after another, and keeps one cluster running for them all."""

    def __init__(self, cluster_id: str, logs: Path, log: logging.Logger, start_loopback_tasks: bool) -> None:
        self._id = cluster_id
        self._logs = logs
        self._log = log
        self._start_loopback_tasks = start_loopback_tasks
        self._cluster: Cluster | None = None
        self._has_failed = False

    def run(self, trial: Trial, config: Config, callbacks: Sequence[Callback], score_of: ScoreOf) -> Trial:
        """Trains one trial, and returns it as complete or failed. An error of the cluster or the disk is raised."""
        try:
            cluster = self._cluster_for(config)
            result = run_training(
                config, callbacks, start_loopback_tasks=self._start_loopback_tasks, replaces_chief=True, cluster=cluster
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
        score = score_of(vars(result.evaluation))
        if score is None:
            cause = (
                "its episodes did not end, so it has no score. For an endless env, set evaluation.max_episode_steps."
            )
            return replace(trial, state="failed", error=cause)
        return replace(trial, state="complete", score=score)

    def _cluster_for(self, config: Config) -> Cluster:
        """Returns the shared cluster. It is restarted after a failed trial, whose error may have ended a task."""
        if self._cluster and self._has_failed:
            self.close("stopped")
        if not self._cluster:
            self._has_failed = False
            config = with_training_defaults(config)
            placement = place(config, start_loopback_tasks=self._start_loopback_tasks)
            with contextlib.suppress(OSError):  # the tasks can do without their logs
                make_folder(self._logs)
            envs = pack_envs(config, placement)
            self._cluster = start_cluster(
                config, placement, envs, self._id, self._log, self._logs, is_for_many_runs=True
            )
        return self._cluster

    def close(self, outcome: Outcome, reason: str = "") -> None:
        cluster, self._cluster = self._cluster, None
        if cluster:
            cluster.close(outcome, reason)
