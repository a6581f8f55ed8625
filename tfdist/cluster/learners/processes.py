"""The chief's side of `cluster.learner`. It runs each update on those tasks, and again if one of them is lost."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np
import tensorflow as tf

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.control.members import Member
from tfdist.cluster.learners.main import GROUP_LEADER
from tfdist.cluster.learners.sessions import Function, LearnerSession, session_config
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.ps.variables import bypass_proxy
from tfdist.config.values import split_address
from tfdist.core.errors import ClusterError, ConfigError, TfdistError, one_line
from tfdist.core.threads import holding_exit
from tfdist.envs.pool import CRASH_LOOP
from tfdist.policy.sharding import LearnersGone

T = TypeVar("T")

_SLOWEST_SHARE = 10
"""An update is given up once it has taken this many times as long as the slowest before it, and a lease more."""


class _Lost(Exception):
    """A learner has left the run, or its server has failed."""


class ProcessLearners:
    """Learners that are processes on any hosts, each of which runs a bare TensorFlow server."""

    def __init__(self, coordinator: Coordinator, interrupts: Interrupts, log: logging.Logger) -> None:
        self._config = coordinator.plan.config
        self._addresses = self._config.cluster.learner or ()
        self.count = len(self._addresses)
        self.restarts = 0
        self._coordinator = coordinator
        self._interrupts = interrupts
        self._log = log
        self._members: list[Member] = []
        self._sessions: list[LearnerSession] = []
        self._slowest: dict[Function, float] = {}

    def run(self, function: Function, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self._try_until_done(function, arrays)
        except TfdistError as error:  # the learners have failed, or the run has, as by an env's error
            with self._coordinator.changing():
                self._coordinator.membership.fail(error)  # the next wait raises it, once the update is whole
            raise LearnersGone from error

    def _give_up_if_stopping(self) -> None:
        if self._interrupts.is_holding:
            raise LearnersGone

    def _try_until_done(self, function: Function, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        for attempt in range(1, CRASH_LOOP + 1):
            try:
                return self._try(function, arrays)
            except _Lost as lost:
                reason = str(lost)
            # A server's collectives stay dead after a failure, so every learner needs a new process.
            self.close()
            self.restarts += 1
            with self._coordinator.changing():
                self._coordinator.membership.dismiss(self._members)
            if attempt < CRASH_LOOP:
                self._log.warning(f"the learners start again, and will repeat the update: {reason}")
        raise ClusterError(f"the learners failed at one update {CRASH_LOOP} times. The last time: {reason}")

    def _try(self, function: Function, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        timeouts = self._config.timeouts
        if not self._sessions:
            self._members = self._coordinator.wait_for_learners(self._give_up_if_stopping)
            self._sessions = self._on_each([partial(self._connect, rank) for rank in range(self.count)])
            self._slowest.clear()
        for session in self._sessions:
            session.prepare(function)
        slowest = self._slowest.get(function)
        seconds = timeouts.join if slowest is None else _SLOWEST_SHARE * slowest + timeouts.lease
        began = time.monotonic()
        results = self._on_each([partial(session.run, function, arrays, seconds) for session in self._sessions])
        self._slowest[function] = max(time.monotonic() - began, slowest or 0.0)
        return results[0]

    def _connect(self, rank: int) -> LearnerSession:
        task = f"/job:learner/replica:0/task:{rank}"
        config = session_config(device_filters=[task], isolate_session_state=True)
        config.operation_timeout_in_ms = int(1000 * self._config.timeouts.lease)
        config.experimental.collective_group_leader = GROUP_LEADER
        bypass_proxy(split_address(self._addresses[rank])[0])
        config.rpc_options.disable_session_connection_sharing = True
        session = tf.compat.v1.Session(f"grpc://{self._addresses[rank]}", tf.Graph(), config)
        has_gpu = any(device.device_type == "GPU" for device in session.list_devices())
        kind = "GPU" if has_gpu and self._config.device != "cpu" else "CPU"
        if kind == "CPU" and self._config.device == "gpu":
            raise ConfigError(f"device=gpu, but TensorFlow finds none in learner-{rank}; check its driver and CUDA")
        self._log.info(f"learner-{rank} learns on its {kind}.")
        return LearnerSession(session, {rank: f"{task}/device:{kind}:0"})

    def _on_each(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Makes each call in a thread of its own. Raises `_Lost` as soon as one fails, or a learner leaves the run."""
        coordinator = self._coordinator
        futures = [_in_thread(call) for call in calls]

        def wake() -> None:
            with coordinator.locked():
                coordinator.wake_learner()

        for future in futures:
            future.add_done_callback(lambda _: wake())

        def look() -> list[T] | None:
            for member, future in zip(self._members, futures, strict=True):
                if member.id not in coordinator.members.by_id:
                    raise _Lost(f"{member} was lost.")
                if future.done() and (error := future.exception()):
                    is_servers = isinstance(error, tf.errors.OpError)
                    raise (
                        _Lost(f"{member} gave {type(error).__name__}: {one_line(error):.600}") if is_servers else error
                    )
            return [future.result() for future in futures] if all(future.done() for future in futures) else None

        return coordinator.wait_for(look, lambda: None)

    def close(self) -> None:
        for session in self._sessions:  # a frozen server keeps that thread waiting for a lease
            _in_thread(session.close)
        self._sessions = []


def _in_thread(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        with holding_exit():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="tfdist-learner", daemon=True).start()
    return future
