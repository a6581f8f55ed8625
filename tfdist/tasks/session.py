"""One start of a chief, from its directory and cluster to its last checkpoint."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tfdist.cluster.resources import tune_tensorflow
from tfdist.cluster.spec import Placement
from tfdist.config.schema import Config
from tfdist.config.unused import unused_settings
from tfdist.envs.factories import EnvFactory
from tfdist.envs.spaces import Spaces
from tfdist.errors import ConfigError, TfdistError
from tfdist.experience import Delivery
from tfdist.quiet import import_tensorflow
from tfdist.run.console import Console
from tfdist.run.directory import OWN_LOOP, RunDirectory, fresh_directory
from tfdist.run.events import Callback, Result, Saved
from tfdist.run.files import WriteError
from tfdist.run.interrupts import Interrupts
from tfdist.run.pins import Pins
from tfdist.run.record import Record, WarmStart
from tfdist.tasks.device import describe_device
from tfdist.tasks.dispatch import Dispatch
from tfdist.tasks.fleet import Fleet, pack_envs
from tfdist.tasks.inbox import Inbox
from tfdist.tasks.membership import Identity
from tfdist.tasks.quotas import Order, Pass, Round, Stream
from tfdist.tasks.sizes import refuse_oversized_batch, refuse_oversized_report

if TYPE_CHECKING:
    from tfdist.policy.network import Network

T = TypeVar("T")


class Session:
    """Call `start`, `spaces` and `begin` in turn, and `finish` or `abort` whatever happens."""

    record: Record

    def __init__(self, config: Config, placement: Placement, callbacks: Sequence[Callback]) -> None:
        resolved = {"envs_per_worker": placement.envs_per_worker, "max_policy_lag": config.policy_lag}
        if config.cluster.worker is None and config.env is not None:
            resolved["workers"] = len(placement.tasks("worker"))
        self._given, self.config = config, config.model_copy(update=resolved)
        self._placement, self._callbacks = placement, callbacks
        self._stack = ExitStack()
        self._fleet: Fleet | None = None
        self._begun = self._half_updated = self.closed = False
        self.console = Console(verbose=bool(config.progress))
        self.interrupts = Interrupts()
        self.meanwhile: Callable[[], None] | None = None
        """Called once, when the workers have been asked for their first batch."""

    def start(self, algorithm: str, *, needs_directory: bool, replaces_chief: bool) -> None:
        config, placement, console = self.config, self._placement, self.console
        envs = pack_envs(config, placement)
        env_name, directory = EnvFactory.for_training(config).name, None
        if config.directory or needs_directory:
            path = config.directory or fresh_directory(env_name)
            # A chief's replacement may start before it has gone.
            patience = config.timeouts.join if replaces_chief or not placement.private else 0
            directory = RunDirectory(path, {"algorithm": algorithm, "env": env_name}, patience, console.warn)
            self._stack.callback(directory.close)
            self.config = config = config.model_copy(update={"directory": path})
        self._directory = directory
        own_loop = algorithm == OWN_LOOP
        derived = [key for key in ("workers", "envs_per_worker") if getattr(self._given, key) is None]
        self.record = Record(config, derived, directory, console, self._callbacks, own_loop)
        logs = directory.logs if directory and not self.record.origin.finished else None
        if logs:
            console.log_to(logs / "chief.log")
        for warning in unused_settings(self._given, own_loop):
            console.warn(warning)
        run_id, starts = (directory.run_id, directory.starts) if directory else (uuid.uuid4().hex, 0)
        self._identity = Identity(run_id, starts, uuid.uuid4().hex[:16])
        self._fleet = Fleet(config, placement, envs, self._identity, self.record, console, logs, self._stack)
        self._coordinator = self._fleet.coordinator
        console.note(_introduction(config, placement, algorithm, env_name, self._fleet.address))
        tune_tensorflow()
        import_tensorflow()  # while the supervisor does the same
        console.note(describe_device())

    def spaces(self) -> Spaces:
        """The chief makes no env of its own: the first worker says what the spaces are."""
        origin = self.record.origin
        if origin.resumed and origin.has_all_steps:  # then its workers may be gone for good
            return origin.resumed.program.spaces
        return self._wait(lambda _: self._coordinator.spaces, "starting")

    def begin(
        self, network: Network, tracked: Mapping[str, Any], on_policy: bool, warm_start: WarmStart | None
    ) -> None:
        from tfdist.policy.tracing import trace_policy

        record, fleet = self.record, self._running()
        if self.config.env is None and network.state_size:
            raise ConfigError("model: a live agent's policy cannot be recurrent; put the history in the observation")
        record.restore(network, tracked, self._identity.session, warm_start)
        fleet.publish(record.snapshot)
        program = trace_policy(network, record.snapshot.weights, self.config.inference, self.console.note)
        record.begin(program)
        if self.config.env is None:
            folder = self._directory.checkpoints if self._directory else None
            pins = Pins(program, record.snapshot, folder, record.store.about if record.store else {})
            inbox = Inbox(self.config.policy_lag, on_policy, paused=pins.pinned is not None)
            self._coordinator.serve_agents(inbox, pins, record.origin.network_revision)
        self._coordinator.offer_program(program)
        self._queue_evaluations(record.schedule.pending)
        self._begun, fleet.state = True, "running"

    @property
    def address(self) -> str:
        return self._running().address

    def _running(self) -> Fleet:
        if self.closed or not self._fleet:
            raise ConfigError("this Chief is closed; use it inside its `with` block, or make a new one")
        return self._fleet

    def _wait(self, look: Callable[[Dispatch], T | None], activity: str) -> T:
        """Returns the first thing that `look` finds. The fleet's clock fails the run if nobody can provide it."""
        self._running()
        stopwatch = self.record.journal.stopwatch
        stopwatch.switch(activity if self.record.journal.has_updated else "starting")
        try:
            if activity == "sampling" and (meanwhile := self.meanwhile):
                self.meanwhile = None
                with self.interrupts.deferred():
                    self._half_updated = True
                    meanwhile()
                    self._half_updated = False
            while True:
                self.interrupts.raise_held()
                self._take_evaluations()
                if (found := self._coordinator.poll(look, 0.1)) is not None:
                    return found
        finally:
            stopwatch.switch("learning" if self.record.journal.has_updated else "starting")

    def _take_evaluations(self) -> None:
        dispatch = self._coordinator.membership.dispatch
        while dispatch.evaluated:  # only this thread removes from it
            with self.interrupts.deferred():
                self.record.evaluated(*dispatch.evaluated.pop(0))

    def may_sample(self) -> bool:
        """Waits while too many evaluations are due. False once the run has been told to stop."""
        self._running()
        self._take_evaluations()
        if self.record.schedule.full:
            self._wait(lambda _: self.record.stopped or not self.record.schedule.full or None, "evaluation")
        return not self.record.stopped

    def unroll_bytes(self, order: Order, unrolls: int) -> int:
        """About how much of a report each unroll takes. Raises if a report would be over the limit."""
        envs, steps = min(self._placement.envs_per_worker, unrolls), order.unroll_steps or 0
        if order.function:
            return sum(spec.nbytes for spec in order.function.outputs) // envs
        spaces = self.record.program.spaces
        if self.config.env is not None:
            refuse_oversized_report(spaces, envs, steps)
        refuse_oversized_batch(spaces, "batch_steps", steps * unrolls)
        return (steps + 1) * spaces.frame_bytes

    def collect_round(self, tickets: Round) -> list[tuple[Pass, Delivery]]:
        self._running()
        if self.config.env is None:
            raise ConfigError("this Chief has no env, so it has only what live agents send; use batches()")
        with self._coordinator.changing() as dispatch:
            dispatch.round = tickets
        try:
            done = self._wait(lambda _: tickets.take(), "sampling")
        finally:
            with self._coordinator.changing() as dispatch:
                dispatch.round = None
        self.record.count([delivery for _, delivery in done])
        return done

    def collect_stream(self, stream: Stream) -> list[Delivery]:
        self._running()
        if self.config.env is None:
            take = partial(self._coordinator.inbox.take, steps=stream.order.unroll_steps or 1, columns=stream.size)
        else:
            take = partial(stream.take)
            with self._coordinator.changing() as dispatch:
                dispatch.stream = stream
        deliveries = self._wait(lambda _: take(self.record.version), "sampling")
        self.record.count(deliveries)
        return [delivery for delivery in deliveries if not delivery.dropped]

    def learn(self, update: Callable[[], Mapping[str, float]]) -> None:
        """Runs `update`, and publishes the variables that it leaves, with no interruption in between."""
        with self.interrupts.deferred():
            self._half_updated = True
            self.publish(update())

    def publish(self, metrics: Mapping[str, float]) -> None:
        fleet = self._running()
        with self.interrupts.deferred():
            fleet.publish(self.record.advance(metrics))
            self._half_updated = False
            fleet.count_restarts()
            self.record.published(metrics, self._queue_evaluations)

    def _queue_evaluations(self, due: Sequence[Any]) -> None:
        if due:
            with self._coordinator.changing() as dispatch:
                dispatch.evaluations.extend(due)

    def finish(self, summarize: Callable[[Result], str] | None = None) -> Result:
        """Evaluates the final policy, saves, and stops everything."""
        try:
            with self._coordinator.changing() as dispatch:
                dispatch.stream = None
            if self._begun:
                self._queue_evaluations(self.record.final_evaluations())
                self._wait(lambda _: not self.record.schedule.pending or None, "evaluation")
            with self.interrupts.deferred():
                self._running().count_restarts()
                result = self.record.finish()
            if summarize:
                self.console.note(summarize(result))
        except BaseException as error:
            self.abort(error)
            raise
        self._close("finished", "")
        return result

    def abort(self, error: BaseException) -> None:
        """Saves what is whole, and stops everything."""
        if self.closed:
            return
        interrupted = not isinstance(error, Exception)
        try:
            self.console.record("Interrupted." if interrupted else f"Failed: {error}")
            if self._begun and not self._half_updated:
                with self.interrupts.deferred():
                    self._running().count_restarts()
                    if saved := self.record.save_after_failure():
                        self._say_how_to_resume(saved, error)
        except TfdistError as failure:
            if str(failure) != str(error):
                self.console.warn(str(failure))
        finally:
            self._close("stopped" if interrupted else "failed", "" if interrupted else str(error))

    def _say_how_to_resume(self, saved: Saved, error: BaseException) -> None:
        assert self._directory
        run = saved.path.parent.parent
        if run != self._directory.path:
            self.console.warn(f"step {saved.steps:,} is saved in {run} instead. Move that to a safe place, and resume.")
            return
        text = f"Saved step {saved.steps:,}. To resume, run it again with directory={str(self.config.directory)!r}."
        if isinstance(error, WriteError):
            self.console.warn(f"a last attempt to save has worked. {text}")
        else:
            self.console.note(text)

    def _close(self, state: str, reason: str) -> None:
        self.closed = True
        with closing(self.console), closing(self.interrupts), self.interrupts.deferred(), self._stack:
            if self._fleet:
                self._fleet.end(state, reason)


def _introduction(config: Config, placement: Placement, algorithm: str, env: str, address: str) -> str:
    workers = placement.tasks("worker")
    envs = sum(placement.envs[task] for task in workers)
    who = f"{len(workers)} worker{'s' * (len(workers) != 1)} with {envs} env{'s' * (envs != 1)} in all"
    where = f" Results go to {config.directory}." if config.directory else ""
    who = f": {who}" if workers else "" if config.env is None else ": workers may join"
    return f"Training {algorithm} on {env}{who}, chief at {address}.{where}"
