"""Runs one trial after another on the same cluster."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfdist.cluster.control.cluster import GrpcCluster, Outcome
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.spec import place
from tfdist.config.schema import Config
from tfdist.config.secrets import mask
from tfdist.core.errors import ClusterError, TfdistError
from tfdist.core.events import Callback
from tfdist.store.files import WriteError, make_folder
from tfdist.sweeps.results import Trial
from tfdist.training.loop import run_training
from tfdist.training.setup import pack_envs, source_class, with_training_defaults

ScoreOf = Callable[[Mapping[str, Any]], float | None]
"""Takes an evaluation's fields, or its row of evaluations.jsonl. It gives None for a score that is not ranked."""


class TrialRunner:
    def __init__(self, cluster_id: str, logs: Path, log: logging.Logger, start_loopback_tasks: bool) -> None:
        self._id, self._logs, self._log, self._start_loopback_tasks = cluster_id, logs, log, start_loopback_tasks
        self._cluster: GrpcCluster | None = None
        self._has_failed = False

    def run(self, trial: Trial, config: Config, callbacks: Sequence[Callback], score_of: ScoreOf) -> Trial:
        """The trial's own faults make it `failed`. Those of the cluster or the disk are raised."""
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

    def _cluster_for(self, config: Config) -> GrpcCluster:
        """A task that an env's error has ended does not come back by itself, so after a failure all start anew."""
        if self._cluster and self._has_failed:
            self.close("stopped")
        if not self._cluster:
            config, self._has_failed = with_training_defaults(config), False
            placement = place(config, start_loopback_tasks=self._start_loopback_tasks)
            plan = RunPlan(config, placement, 0, "", source_class(config).job)
            with contextlib.suppress(OSError):  # the tasks can do without their logs
                make_folder(self._logs)
            envs = pack_envs(config, placement)
            self._cluster = GrpcCluster(plan, self._id, envs, self._log, self._logs, is_for_many_runs=True)
        return self._cluster

    def close(self, outcome: Outcome, reason: str = "") -> None:
        cluster, self._cluster = self._cluster, None
        if cluster:
            cluster.close(outcome, reason)
