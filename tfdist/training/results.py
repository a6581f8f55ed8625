"""Ends a run: builds its `Result`, writes summary.json, tells the callbacks, and logs the closing summary."""

import logging
from dataclasses import dataclass

from tfdist.cluster.processes.resources import usable_cpus
from tfdist.config.schema import Config
from tfdist.core.events import Evaluation, Result
from tfdist.core.snapshot import Snapshot
from tfdist.policy.policy import policy_fields, refused_policy_fields
from tfdist.policy.program import Programs
from tfdist.reporting.causes import Symptoms
from tfdist.reporting.statistics import RunStatistics
from tfdist.reporting.summary import describe_learning, summarize
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.directory import RunDirectory
from tfdist.store.finding import ServesFallback, pinned_or_promoted
from tfdist.store.store import Store
from tfdist.training.callbacks import Callbacks
from tfdist.training.evaluations import Evaluations, stored_evaluation


@dataclass
class ResultReporter:
    """Reports the result of a run that has finished, now or in an earlier start."""

    config: Config
    directory: RunDirectory | None
    statistics: RunStatistics
    callbacks: Callbacks
    log: logging.Logger

    def report(self, evaluations: Evaluations, latest: Snapshot, store: Store | None) -> Result:
        """Writes summary.json for a run whose `latest` weights have been scored and saved, and returns its result."""
        result = self._result(evaluations.programs, latest, evaluations.last)
        if store:
            more = {"learned": evaluations.learned, "inference": evaluations.programs.engine}
            store.write_summary(result, {**more, **evaluations.cost, **self.statistics.summary()})
        self.callbacks.tell("on_end", result)
        return result

    def report_stored(self, checkpoint: Checkpoint) -> Result:
        """Returns the result that a finished run's last checkpoint holds. It writes nothing."""
        result = self._result(checkpoint.programs, checkpoint.snapshot, stored_evaluation(checkpoint, self.config))
        self.callbacks.tell("on_end", result)
        env = checkpoint.programs.mapping.env
        has_reached_goal = checkpoint.about.get("reached_return") is not None
        self.log.info(summarize(result, self.statistics, self.config, env, usable_cpus(), has_reached_goal))
        return result

    def log_summary(self, result: Result, evaluations: Evaluations, symptoms: Symptoms) -> None:
        """Logs whether the run has learned and reached its goal, and where its time went."""
        config = self.config
        found = evaluations.comparisons
        has_rule = config.rule is not None
        lines = [describe_learning(found, symptoms, has_rule)]
        has_reached_goal = evaluations.has_reached_goal
        if config.stop_at_return is not None and not has_reached_goal:
            lines.append(f"The run has ended without showing that it reaches stop_at_return={config.stop_at_return:g}.")
        env = evaluations.programs.mapping.env
        advises_on_speed = not found.falls_short(has_rule)
        cost = evaluations.cost
        lines.append(
            summarize(result, self.statistics, config, env, usable_cpus(), has_reached_goal, cost, advises_on_speed)
        )
        self.log.info("\n".join(filter(None, lines)))

    def _result(self, programs: Programs, latest: Snapshot, evaluation: Evaluation | None) -> Result:
        try:  # a result holds the policy that `load_policy` would give
            served = pinned_or_promoted(self.directory.path) if self.directory else None
            policies = policy_fields(served.programs, served.snapshot) if served else policy_fields(programs, latest)
        except ServesFallback as error:
            policies = refused_policy_fields(str(error))
        counters = self.statistics.counters
        return Result(
            directory=self.config.directory,
            steps=counters.steps,
            episodes=counters.episodes,
            updates=counters.updates,
            policy_version=latest.version,
            steps_per_second=self.statistics.steps_per_second,
            worker_restarts=counters.worker_restarts,
            weights_sha256=latest.sha256(),
            evaluation=evaluation,
            **policies,
        )
