"""`train`: the training loop of the built-in algorithms."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfdist.cluster.control.cluster import Cluster
from tfdist.cluster.processes.resources import usable_cpus
from tfdist.cluster.spec import place, spare_workers
from tfdist.config.loading import Source
from tfdist.config.schema import Config
from tfdist.core.events import Callback, Result
from tfdist.core.experience import Experience
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.source import stored_pieces
from tfdist.reporting.summary import summarize
from tfdist.store.settings import load_run_config
from tfdist.training.active_run import ActiveRun, make_result
from tfdist.training.evaluations import stored_evaluation, stored_score_holds
from tfdist.training.learners import Learner, build_learner
from tfdist.training.session import Session
from tfdist.training.setup import with_training_defaults
from tfdist.training.sizes import refuse_oversized_training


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
        if session.start.finished and not stored_score_holds(session):
            session.log.info(
                "The env does not give the stored returns for the same episodes, so the run is scored again."
            )
            session.start.ask_for_new_score()
        return _stored_result(session) if session.start.finished else _train(session)


def _train(session: Session) -> Result:
    config, spaces, start = session.config, session.spaces(), session.start
    refuse_oversized_training(config, session.plan.placement, spaces)
    learner = build_learner(config, spaces, start.network_revision, start.resumed, session.log.warning)
    data_hashes: Sequence[str] = ()
    if config.data and config.source != "data" and not start.resumed:
        fingerprint = Fingerprint()
        _prefill(learner, stored_pieces(config, spaces, session.log.warning, fingerprint), session)
        data_hashes = fingerprint.hashes
    on_policy = not all(algorithm.learns_from_stale for algorithm in learner.algorithms.values())
    warm_starts = {name: algorithm.warm_start for name, algorithm in learner.algorithms.items()}
    with ActiveRun(session, learner.network, learner.tracked(), on_policy, warm_starts, data_hashes) as run:
        request = learner.request(lambda: run.steps)
        warm_up: Callable[[], None] | None = learner.warm_up
        # Signals are let through only while the loop waits, so that each batch that is counted is learned from.
        with session.interrupts.deferred():
            while run.may_go_on(config.steps):
                batch = run.next_batch(request, config.steps, meanwhile=warm_up)
                with run.updating():
                    run.publish(learner.update(batch, run.steps - batch.steps))
                run.report_update()
                run.evaluate_and_save_if_due()
                warm_up = None
        result = run.finish()
    session.log.info(summarize(result, session.statistics, config, spaces, usable_cpus(), run.evaluation_cost))
    return result


def _prefill(learner: Learner, pieces: Iterable[Experience], session: Session) -> None:
    from tfdist.algorithms.off_policy import OffPolicy

    (algorithm,) = learner.algorithms.values()
    assert isinstance(algorithm, OffPolicy)
    count = 0
    for piece in pieces:
        algorithm.prefill(piece)
        count += piece.rewards.size
    session.log.info(f"Data: the replay starts with {count:,} stored decisions.")
    if algorithm.replay.has_overwritten:
        session.log.warning(
            f"algorithm.replay_steps={algorithm.replay.capacity:,} keeps only the last of those. Unset it to keep all."
        )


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
