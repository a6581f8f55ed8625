"""Builds and connects the chief's parts each time a run starts or resumes, and takes the run through to its result."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING

from tfdist.cluster.control.cluster import Cluster, Outcome
from tfdist.cluster.control.plan import RunPlan
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.processes.resources import tune_tensorflow, usable_cpus
from tfdist.cluster.source import RunStart
from tfdist.cluster.spec import Placement, place
from tfdist.cluster.task_start import PackedEnv
from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.errors import TfdistError, one_line
from tfdist.core.events import Callback, Result, Update
from tfdist.core.quiet import import_tensorflow
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory
from tfdist.policy.mapping import PolicyMapping
from tfdist.policy.program import Programs
from tfdist.reporting.advice import Advisor
from tfdist.reporting.causes import Symptoms
from tfdist.reporting.log import RunLog
from tfdist.reporting.tensorboard import TensorBoardWriter
from tfdist.sampling.batches import Batch, BatchRequest
from tfdist.store.directory import OWN_LOOP, RunDirectory, fresh_directory
from tfdist.store.store import Store
from tfdist.training.callbacks import Callbacks, RunControls, sort_callbacks
from tfdist.training.checkpointer import Checkpointer
from tfdist.training.devices import choose_device, open_learners
from tfdist.training.evaluations import Evaluations, first_mode, stored_score_holds
from tfdist.training.imitation import imitate_baseline, refuse_memory
from tfdist.training.learner import Learner
from tfdist.training.other_runs import opponent_files
from tfdist.training.results import ResultReporter
from tfdist.training.self_play import League
from tfdist.training.setup import (
    SOURCES,
    as_placed,
    check_programs,
    counts_of,
    describe_tasks,
    pack_envs,
    start_cluster,
    warn_of_settings,
)
from tfdist.training.starting_point import StartingPoint
from tfdist.training.status import RunStatus
from tfdist.training.task_starter import TaskStarter

if TYPE_CHECKING:
    from tfdist.policy.sharding import Learners


class Run:
    """Manages a training run on the chief, and gives `train` or a `Chief` the operations that a training loop needs.

    Make it, build a learner for its `policy_mapping()`, and call `begin`. Then loop over `next_batch`, `publish` and
    `after_update`, and call `finish`. If its `with` block raises, it saves a checkpoint, unless an update is half done.
    """

    def __init__(
        self,
        config: Config,
        callbacks: Sequence[Callback] = (),
        *,
        own_loop: bool = False,
        start_loopback_tasks: bool = False,
        replaces_chief: bool = False,
        cluster: Cluster | None = None,
    ) -> None:
        """Opens the run's directory, and starts a cluster unless given one. `replaces_chief` waits for a held lock."""
        self.log = RunLog(verbose=bool(config.progress))
        self.interrupts = Interrupts()
        self.is_closed = False
        self._own_loop = own_loop
        self._outcome: tuple[Outcome, str] = ("finished", "")
        self._stack = ExitStack()
        self._store: Store | None = None
        self._checkpointer: Checkpointer | None = None
        self._is_half_updated = False
        try:
            callbacks = self._with_keras_adapter(callbacks, config)
            self.placement = place(config, start_loopback_tasks=start_loopback_tasks)
            envs = pack_envs(config, self.placement)
            # In a cluster, a chief's replacement may start before that chief has gone.
            self._open_directory(config, waits=replaces_chief or not self.placement.private)
            warn_of_settings(config, self.placement, own_loop, self.log.warning)
            run_id = self._directory.run_id if self._directory else uuid.uuid4().hex
            if cluster is None:
                logs = self._directory.logs if self._directory and not self.start.finished else None
                own = cluster = start_cluster(self.config, self.placement, envs, run_id, self.log, logs)
                self._stack.callback(lambda: own.close(*self._outcome))
            self._connect(cluster, envs, run_id, callbacks)
            self._introduce()
            self._take_layout()
            self._reporter = ResultReporter(self.config, self._directory, self.statistics, self.callbacks, self.log)
        except BaseException as error:
            self.close(error)
            raise

    # Starting

    def _with_keras_adapter(self, given: Sequence[Callback], config: Config) -> list[Callback]:
        """Returns the user's callbacks, with one adapter in place of all those that are Keras's."""
        callbacks, of_keras = sort_callbacks(given)
        self._keras = None
        if of_keras:
            from tfdist.training.keras_callbacks import KerasCallbacks

            self._keras = KerasCallbacks(of_keras, config)
            callbacks.append(self._keras)
        return callbacks

    def _open_directory(self, config: Config, waits: bool) -> None:
        env = EnvFactory.for_training(config).name if config.source.has_envs else config.source.description
        self._identity = {"algorithm": OWN_LOOP if self._own_loop else config.algorithm.name, "env": env}
        self._directory = None
        if config.directory or not self._own_loop:
            seconds = config.timeouts.join if waits else 0
            path = config.directory or fresh_directory(env)
            directory = RunDirectory(path, self._identity, seconds, self.log.warning)
            self._directory = self._stack.enter_context(closing(directory))
        self.config = as_placed(config, self.placement, self._directory)
        derived = [key for key in ("workers", "envs_per_worker") if getattr(config, key) is None]
        self.start = StartingPoint(self.config, derived, self._directory, self.log, self._own_loop)
        self.statistics = self.start.statistics()
        if self._directory and not self.start.finished:
            self.log.write_to(self._directory.logs / "chief.log")

    def _connect(
        self, cluster: Cluster, envs: Mapping[str, PackedEnv], run_id: str, callbacks: Sequence[Callback]
    ) -> None:
        config = self.config
        plan = RunPlan(
            config,
            self.placement,
            starts=self._directory.starts if self._directory else 0,
            session=uuid.uuid4().hex[:16],
            env_state=self.start.env_state(),
            own_loop=self._own_loop,
            keeps_normalizers=self.start.keeps_normalizers,
        )
        self.address = cluster.address
        self._coordinator = coordinator = cluster.new_coordinator(plan, self.log)
        self.source = self._stack.enter_context(closing(SOURCES[config.source](config, self.log)))
        self.controls = RunControls(coordinator, self.statistics, self.log, self._directory is None)
        self._stack.callback(setattr, self.controls, "is_open", False)
        self.callbacks = Callbacks(callbacks, self.controls)
        self._status = RunStatus(
            run_id, self.address, self.statistics, coordinator, self.source, self._directory, self.log
        )
        self._stack.callback(lambda: self._status.close(*self._outcome))
        self._tasks = TaskStarter(coordinator, cluster.local_tasks, envs, self.log)
        cluster.serve(coordinator, self._status.read)
        if config.metrics_port:
            from tfdist.reporting.prometheus import Exporter

            host = cluster.listen_host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
            self._stack.callback(Exporter(self._status.read, host, config.metrics_port).close)

    def _introduce(self) -> None:
        tasks = describe_tasks(self.config, self.placement, self.address)
        where = f" Results go to {one_line(self.config.directory)}." if self.config.directory else ""
        self.log.info(f"Training {self._identity['algorithm']} on {one_line(self._identity['env'])}{tasks}.{where}")
        tune_tensorflow()
        with self.interrupts.deferred():  # an import may swallow the exception that a signal raises
            import_tensorflow()  # while the supervisor does the same
        self.log.info(choose_device(self.config, self._own_loop))

    def _take_layout(self) -> None:
        with self.interrupts.deferred():
            layout = self._tasks.wait_for_layout(self.interrupts.raise_held)
        self._note_placement(layout.placement)

    def _note_placement(self, placement: Placement) -> None:
        """Takes the numbers of workers and envs of a placement into the run's config, and into what it stores."""
        self.placement = placement
        counts = counts_of(self.config, placement)
        self.config = self.config.model_copy(update=counts)
        self.start.note_layout(counts, self._store.about["settings"] if self._store else None)
        if self._store:
            self._store.use_settings(self.start.settings_to_store())

    def policy_mapping(self) -> PolicyMapping:
        """Waits until the env's spaces are known, and returns the run's policies and which agents each one controls."""
        stored = self.start.resumed.programs.mapping.env if self.start.resumed else None
        env_spaces = partial(self._tasks.wait_for_env_spaces, self.interrupts.raise_held)
        known = stored if self.start.has_no_training_left else None  # the workers of such a run may be gone for good
        with self.interrupts.deferred():
            spaces = self.source.spaces(lambda: known or env_spaces(), stored, self.interrupts.raise_held)
        return PolicyMapping.of(self.config, spaces)

    def open_learners(self) -> Learners | None:
        """Returns the devices or tasks that share each update until the run closes, or None if there is one learner."""
        return open_learners(self._coordinator, self.interrupts, self.log, self._stack)

    def begin(self, learner: Learner, data_hashes: Sequence[str] = ()) -> None:
        """Restores the learner, publishes its first version, and lets the tasks start.

        `data_hashes` are the fingerprint of the stored decisions that the learner's replay starts with.
        """
        config = self.config
        start = self.start
        self._learner = learner
        self._league = League(config.self_play) if config.self_play else None
        if self._league:
            learner.tracked["self_play"] = self._league
        if self._keras:
            self._keras.attach(learner)
        start.restore(learner)
        imitates = config.imitates_baseline and not start.resumed
        if imitates:
            refuse_memory(learner)
        for line in learner.mapping.describe():
            self.log.info(line)
        self._share(learner.first_version(self._coordinator.plan.session, self.statistics.policy_version))
        programs = learner.trace(config.inference, self.log.info).in_mode(first_mode(config, start.resumed))
        check_programs(config, programs)
        start.refuse_another_model(programs)
        self._store = self._open_store(data_hashes)  # the first write, now that every check has passed
        request_episodes = self._coordinator.request_episodes
        self._evaluations = Evaluations(
            config, programs, request_episodes, self.statistics, self.callbacks, self._store, self.log
        )
        self._symptoms = Symptoms(config, learner.mapping, is_resumed=start.resumed is not None)
        self._hand_out(programs)
        is_warm_start = start.checkpoint is not None and not start.resumed
        self.source.start(
            RunStart(
                coordinator=self._coordinator,
                programs=programs,
                snapshot=self.snapshot,
                steps=self.steps,
                store=self._store,
                resumed=start.resumed,
                network_revision=start.network_revision,
                on_policy=learner.on_policy,
                is_trained=is_warm_start or not isinstance(config.model, ModelSettings),
            )
        )
        if imitates:
            self._imitate_baseline()
        self._evaluations.begin(self.snapshot, start.resumed, start.reached_return)
        times_first_batch = config.source.has_envs and not (start.resumed or self._own_loop)
        self._advisor = Advisor(
            config, learner.mapping.env, self.statistics, self.log, usable_cpus(), times_first_batch
        )
        if self._store:
            self._checkpointer = Checkpointer(
                self._store,
                learner,
                self._evaluations,
                self.source,
                self._coordinator,
                self.statistics,
                self.callbacks,
                self.log,
                resumes=start.resumed is not None,
            )
            self._stack.callback(self._checkpointer.close)
        start.release()
        self._status.state = "running"
        if self._keras:
            self._keras.begin(self.statistics.counters, lambda: self._evaluations.state(self.snapshot.version)[1])

    def _imitate_baseline(self) -> None:
        """Teaches the networks to act as the `baseline` rule does, on steps that the run's counters leave out."""

        def publish_changes() -> None:
            if self._learner.has_unpublished_changes():
                self._share(self._learner.next_version({}, 0))
                self.source.publish(self.snapshot)
                self.statistics.policy_version = self.snapshot.version

        def sample(request: BatchRequest) -> Batch:
            publish_changes()
            with self.interrupts.deferred():
                return self.source.next_batch(request, None, self.interrupts.raise_held)

        self._tasks.before_work()
        imitate_baseline(self.config, self._learner, sample, self.log)
        publish_changes()

    def _hand_out(self, programs: Programs) -> None:
        files = opponent_files(self.config.opponents, programs.mapping.env, "evaluation.opponents", self.log.warning)
        self._coordinator.hand_out(programs, files)

    def _open_store(self, data_hashes: Sequence[str]) -> Store | None:
        directory = self._directory
        start = self.start
        if directory is None:
            return None
        self._learner.state()  # so that an object that cannot be saved is refused now
        settings = start.settings_to_store()
        directory.claim()
        first_step = 0 if start.steps is None else start.steps + 1
        tensorboard = TensorBoardWriter(directory.path / "tensorboard", directory.starts, first_step)
        self._show_settings = cache(lambda: tensorboard.settings(first_step, start.settings_to_store().values))
        if not self._own_loop:  # whose first request may change the layout, and TensorBoard keeps the first settings
            self._show_settings()
        store = Store(directory, self.config, settings, start.resumed, start.network_revision, tensorboard)
        store.about["normalize_observation"] = self._coordinator.plan.wrapper_rules("evaluator").normalize_observation
        if start.checkpoint:  # a warm start has learned from them too
            store.note_data(start.checkpoint.about.get("data_hashes", ()))
        store.note_data(data_hashes)
        return store

    def stored_result(self) -> Result | None:
        """Returns the stored result if the run has already finished and its env still gives that score, or None."""
        checkpoint = self.start.resumed
        if not (checkpoint and self.start.finished):
            return None
        if self.config.evaluation:
            self._coordinator.weights.publish(checkpoint.snapshot)
            self._hand_out(checkpoint.programs)
            with self.interrupts.deferred():
                holds = stored_score_holds(checkpoint, self._coordinator, self.interrupts.raise_held, self.log.warning)
            if not holds:
                self.log.info(
                    "The env does not give the stored returns for the same episodes, so the run is scored again."
                )
                self.start.ask_for_new_score()
                return None
        return self._reporter.report_stored(checkpoint)

    # The steps of a training loop

    @property
    def programs(self) -> Programs:
        """The policies' graphs for choosing actions, set to act greedily or to sample, as the last evaluation chose."""
        return self._evaluations.programs

    @property
    def steps(self) -> int:
        return self.statistics.counters.steps

    @property
    def snapshot(self) -> Snapshot:
        """The policies' variables, in the version that was published last."""
        return self._learner.snapshot

    def may_go_on(self, until_steps: int | None = None) -> bool:
        """Returns whether to train on: not at `until_steps`, nor after a request to stop. Waits if evaluation lags."""
        self.controls.refuse_if_closed()
        if until_steps is not None and self.steps >= until_steps:
            return False
        self._record_evaluations()
        if self._evaluations.are_far_behind:
            self._wait_for_evaluations(lambda: self.callbacks.stop_requested or not self._evaluations.are_far_behind)
        return not self.callbacks.stop_requested

    def next_batch(
        self, request: BatchRequest, until_steps: int | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Batch:
        """Waits for the next batch, adds it to the statistics, and returns it. Calls `meanwhile` once while waiting."""
        self.controls.refuse_if_closed()
        if placement := self._tasks.before_work(computes_gradients=request.function is not None):
            self._note_placement(placement)
        if self._store:
            self._show_settings()
        batch_steps = request.size * (request.unroll_steps or 1)
        batches_left = None if until_steps is None else -(-(until_steps - self.steps) // batch_steps)
        if self._league:
            options = request.options._replace(past_share=self.config.self_play.past_share)
            request = dataclasses.replace(request, opponents=self._league.snapshots, options=options)
        pending = [meanwhile] if meanwhile else []

        def while_waiting() -> None:
            if pending:
                with self.updating():
                    pending.pop()()
            self._while_waiting()
            self._advisor.while_waiting(self._sampled_steps)
            self._count(self.source.inbox.take_uncounted())  # its next whole batch may be long in coming
            if self._checkpointer:
                self._checkpointer.save_inbox_if_due()

        with self.interrupts.deferred():
            with self.statistics.waiting("sampling"):
                batch = self.source.next_batch(request, batches_left, while_waiting)
            self._count(batch)
            if self._keras:
                self._keras.before_update()
        return batch

    def _sampled_steps(self) -> int:
        with self._coordinator.locked():
            return self.steps + self._coordinator.scheduler.sampled_steps

    def _count(self, batch: Batch | None) -> None:
        if batch is None:
            return
        statistics = self.statistics
        episodes = batch.episodes
        statistics.count(batch.chunks, batch.dropped)
        self._evaluations.note_episodes(episodes)
        if not self._own_loop:
            self._symptoms.note_batch(batch)
        if self._league:
            self._league.note_episodes(episodes)
            statistics.rating = self._league.rating
        self._advisor.after_batch()
        for episode in episodes if self.callbacks.listeners else ():
            self.callbacks.tell("on_episode", episode)
        self._evaluations.stop_if_training_shows_goal()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Returns a context for changing the training state. It delays signals, and a failure in it is not saved."""
        with self.interrupts.deferred():
            self._is_half_updated = True
            yield
            self._is_half_updated = False

    def publish(self, metrics: Mapping[str, float]) -> None:
        """Makes the learner's variables the next version, and sends that to the workers or agents."""
        self.controls.refuse_if_closed()
        snapshot = self._learner.next_version(metrics, self.steps)
        self._count_restarts()
        self.statistics.updated(metrics, snapshot.version)
        self._symptoms.note_update(metrics)
        self._share(snapshot)
        self.source.publish(snapshot)
        if self._checkpointer:
            self._checkpointer.note_published()

    def _share(self, snapshot: Snapshot) -> None:
        self._coordinator.weights.publish(snapshot)
        if self._league:
            self._league.note_version(snapshot, self.steps)
            self.statistics.rating = self._league.rating

    def after_update(self) -> None:
        """Tells the callbacks of the update and logs it, and then evaluates and saves if either is due."""
        counters = self.statistics.counters
        if self._store and self.start.steps is not None:
            self._store.adopt_settings(self.start.changes, self.start.steps)
        update = Update(
            steps=counters.steps,
            episodes=counters.episodes,
            policy_version=self.snapshot.version,
            metrics=MappingProxyType(self.statistics.last_update),
        )
        self.callbacks.tell("on_update", update)
        self._log_metrics(now_or_never=False)
        steps = self.config.steps
        if self._own_loop or steps is None or self.steps < steps:  # the last version is left to `finish`
            self._evaluations.start_if_due(self.snapshot)
        if self._checkpointer:
            self._checkpointer.save_if_due()

    def finish(self) -> Result:
        """Evaluates the final policy, saves the run, and returns its result."""
        self._coordinator.stop_sampling()
        self.source.inbox.close()
        self._count(self.source.inbox.take_uncounted())
        if self._store and self.start.needs_new_score and self.start.changes:
            self._store.adopt_settings(self.start.changes, self.steps)
        if self._keras:
            self._keras.note_finishing()
        if not (self._keras and self._keras.have_stopped):  # those may put other weights back first
            self._evaluate_final(again=self.start.needs_new_score)
        if self._keras:
            with self.updating():
                if self._keras.end():
                    self.publish({})
            self._evaluate_final(again=False)
        with self.interrupts.deferred():
            self._count_restarts()
            self._log_metrics(now_or_never=True)
            if self._checkpointer:
                self._checkpointer.save_final()
                self._log_metrics(now_or_never=True)  # what on_checkpoint has logged
            result = self._reporter.report(self._evaluations, self.snapshot, self._store)
        if not self._own_loop:
            self._reporter.log_summary(result, self._evaluations, self._symptoms)
        return result

    def _evaluate_final(self, again: bool) -> None:
        """Scores the newest policy on fresh episodes, unless that has been done and it is not asked for `again`."""
        self._evaluations.start_final(self.snapshot, again)
        self._wait_for_evaluations(lambda: self._evaluations.are_done)

    def _wait_for_evaluations(self, is_over: Callable[[], bool]) -> None:
        if not is_over():
            self._tasks.before_work()
        with self.interrupts.deferred(), self.statistics.waiting("evaluation"):
            self._coordinator.wait_for(lambda: is_over() or None, self._while_waiting)

    def _while_waiting(self) -> None:
        self.interrupts.raise_held()
        self._record_evaluations()

    def _record_evaluations(self) -> None:
        if self._coordinator.scheduler.evaluations.is_ready:  # only this thread takes the result
            with self.interrupts.deferred():
                self._evaluations.go_on(self._coordinator.take_episodes())

    def _count_restarts(self) -> None:
        since_start = self._coordinator.membership.worker_restarts
        self.statistics.counters.worker_restarts = self.statistics.earlier_restarts + since_start

    def _log_metrics(self, now_or_never: bool) -> None:
        if (row := self.statistics.row(now_or_never)) and self._store:
            self._store.log_metrics(row)

    # Ending

    def close(self, error: BaseException | None = None) -> None:
        """Stops everything that the run has started. `error` is what ended the run, unless it has finished."""
        if self.is_closed:
            return
        self.is_closed = True
        if isinstance(error, Exception):
            self._outcome = ("failed", str(error))
            self.log.debug(f"Failed: {error}")
        elif error:
            self._outcome = ("stopped", "")
            self.log.debug("Interrupted.")
        with closing(self.log), closing(self.interrupts), self.interrupts.deferred(), self._stack:
            if error and self._checkpointer and not self._is_half_updated:
                self._save_after(error, self._checkpointer)

    def _save_after(self, error: BaseException, checkpointer: Checkpointer) -> None:
        try:
            self._count_restarts()
            self.source.inbox.close()
            checkpointer.save_after_failure(error)
        except TfdistError as failure:
            if str(failure) != str(error):
                self.log.warning(str(failure))

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)
