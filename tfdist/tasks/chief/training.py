"""`train`: the training loop of the built-in algorithms."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tfdist.cluster.resources import usable_cpus
from tfdist.cluster.spec import place, spare_workers
from tfdist.config.loading import Source
from tfdist.config.schema import Config
from tfdist.envs.unrolls import Unrolls
from tfdist.events import Callback, Result
from tfdist.reporting.summary import summarize
from tfdist.run.settings import load_run_config
from tfdist.tasks.chief.active_run import ActiveRun, make_result
from tfdist.tasks.chief.evaluations import stored_evaluation
from tfdist.tasks.chief.session import Session
from tfdist.tasks.chief.setup import build_algorithm, with_training_defaults
from tfdist.tasks.chief.sizes import refuse_oversized_training
from tfdist.tasks.control.cluster import Cluster
from tfdist.tasks.control.work import Batch, BatchRequest

if TYPE_CHECKING:
    from tfdist.algorithms.base import Algorithm


def train(config: Source = None, /, *, callbacks: Sequence[Callback] = (), **settings: Any) -> Result:
    """Trains a policy, and returns when it has finished. Keywords override the config's settings.

        result = tfdist.train("configs/cartpole.yaml", workers=4)

    A run directory in place of the config, or the same `directory` again, resumes: learning settings that are not
    given keep their stored values. Ctrl-C and SIGTERM save before they raise.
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
    config = with_training_defaults(config)
    placement = place(config, start_loopback_tasks=start_loopback_tasks)
    with Session(
        config, placement, callbacks, own_loop=False, replaces_chief=replaces_chief, cluster=cluster
    ) as session:
        if spare := spare_workers(config, len(placement.tasks("worker"))):
            session.log.warning(spare)
        return _stored_result(session) if session.start.finished else _train(session)


def _train(session: Session) -> Result:
    config, blueprint = session.config, session.blueprint()
    refuse_oversized_training(config, session.plan.placement, blueprint.spaces)
    algorithm = build_algorithm(config, blueprint)
    on_policy = not algorithm.learns_from_stale
    with ActiveRun(session, algorithm.network, algorithm.tracked(), on_policy, algorithm.warm_start) as run:
        request = _batch_request(algorithm, run)
        warm_up: partial[None] | None = partial(_compile_update, algorithm)
        # Signals are let through only while the loop waits, so that each batch that is counted is learned from.
        with session.interrupts.deferred():
            while run.may_go_on(config.steps):
                batch = run.next_batch(request, config.steps, meanwhile=warm_up)
                with run.updating():
                    metrics = _update(algorithm, batch, run.steps - batch.steps)
                    run.publish(metrics)
                run.report_update()
                run.evaluate_and_save_if_due()
                warm_up = None
        result = run.finish()
    session.log.info(summarize(result, session.statistics, config, blueprint.spaces, usable_cpus()))
    return result


def _batch_request(algorithm: Algorithm, run: ActiveRun) -> BatchRequest:
    from tfdist.algorithms.base import GradientAlgorithm
    from tfdist.policy.functions import trace_function

    settings = algorithm.settings
    request = BatchRequest(
        unroll_steps=settings.unroll_steps,
        size=settings.unrolls,
        options=algorithm.sampling_options(),
        drops_stale=not algorithm.learns_from_stale,
        each_report=algorithm.each_report,
    )
    if not isinstance(algorithm, GradientAlgorithm):
        return request
    argument_count = len(algorithm.arguments(0))
    function = trace_function(algorithm.on_workers, algorithm.network, settings.unroll_steps, argument_count)
    return dataclasses.replace(request, function=function, arguments=lambda: algorithm.arguments(run.steps))


def _compile_update(algorithm: Algorithm) -> None:
    settings, network = algorithm.settings, algorithm.network
    blank = Unrolls.blank(network.spaces, network.state_size, settings.unroll_steps, range(settings.unrolls), 0)
    algorithm.warm_up(blank.experience(network.spaces))


def _update(algorithm: Algorithm, batch: Batch, step: int) -> dict[str, float]:
    from tfdist.algorithms.base import GradientAlgorithm

    if isinstance(algorithm, GradientAlgorithm):
        metrics = algorithm.apply(batch.outputs(), batch.steps, step)
    else:
        for copies in batch.relabelled():
            algorithm.remember(copies)
        metrics = algorithm.update(batch.experience(), step)
    return {name: float(value) for name, value in metrics.items()}


def _stored_result(session: Session) -> Result:
    """Of a run that had finished before this start. It needs no network, and writes nothing."""
    checkpoint = session.start.resumed
    assert checkpoint
    result = make_result(
        session, checkpoint.program, checkpoint.snapshot, stored_evaluation(checkpoint, session.config)
    )
    session.callbacks.tell("on_end", result)
    session.log.info(summarize(result, session.statistics, session.config, checkpoint.program.spaces, usable_cpus()))
    return result
