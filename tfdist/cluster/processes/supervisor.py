"""A clean process that imports TensorFlow once, runs no op, and forks a run's tasks.

A TensorFlow runtime does not survive a fork, so each task makes its own afterwards. This process stays
single-threaded for the same reason. It reads a `Plan` from standard input, writes events to standard output as lines
of JSON, and ends every task when its parent does.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import pickle
import shutil
import signal
import sys
import time
from typing import IO, Any

from tfdist.cluster.processes.child_process import ChildProcess, Plan
from tfdist.cluster.processes.logs import rotate
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.core.quiet import import_tensorflow

_POLL_SECONDS = 0.1
_STOPPING_POLL_SECONDS = 0.02
_HEARTBEAT_SECONDS = 0.5
_RESTART_SECONDS = 0.2
# TensorFlow imports these if it can, which loads all of Keras and takes seconds. An env that uses Keras loads it.
_EAGER_KERAS = ("keras.src.optimizers", "tf_keras.src.optimizers")


class _Supervisor:
    def __init__(self, plan: Plan, events: IO[str], parent: int) -> None:
        self._plan, self._events, self._parent = plan, events, parent
        self._running: list[ChildProcess] = []
        self._due = [(0.0, child) for child in plan.children]
        self._stopping, self._next_heartbeat = False, 0.0

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        try:
            while not self._stopping and self._parent_lives():
                if self._due and self._due[0][0] <= time.monotonic():
                    self._start()
                else:
                    self._poll()
                    time.sleep(_POLL_SECONDS)
        finally:
            self._stop_all()

    def _parent_lives(self) -> bool:
        try:
            os.read(0, 1)  # returns only at the end of the pipe
        except BlockingIOError:
            return os.getppid() == self._parent  # a process that the parent forked may hold the pipe open
        return False

    def _tell_parent(self, **event: Any) -> None:
        with contextlib.suppress(OSError):
            print(json.dumps(event), file=self._events, flush=True)

    def _start(self) -> None:
        unshared = [self._events.fileno(), *(number for other in self._running for number in other.descriptors)]
        process = ChildProcess(self._due.pop(0)[1], self._plan, self._tell_parent, unshared)
        self._running.append(process)
        self._tell_parent(started=process.pid)

    def _poll(self) -> None:
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
            self._tell_parent()
            for process in self._running:
                process.kill_if_frozen()
        for process in list(self._running):
            exit = process.poll()
            if log := self._plan.log_of(process.child):
                rotate(log)
            if exit:
                self._running.remove(process)
                self._tell_parent(exit=vars(exit), asked=process.is_stopping)
                if exit.kind == "crashed" and process.child.restarts:
                    self._due.append((time.monotonic() + _RESTART_SECONDS, process.child))

    def _stop_all(self) -> None:
        """Each process has a deadline from its `stop` on, so this ends."""
        for last in (False, True):
            stopping = [process for process in self._running if process.child.stops_last == last]
            for process in stopping:
                process.stop()
            while any(process in self._running for process in stopping):
                time.sleep(_STOPPING_POLL_SECONDS)
                self._poll()


def _import_for_children(plan: Plan) -> None:
    gc.disable()
    sys.modules.update(dict.fromkeys(_EAGER_KERAS))  # type: ignore[arg-type]
    import_tensorflow()
    for name in _EAGER_KERAS:
        del sys.modules[name]
    for module in {child.target.partition(":")[0] for child in plan.children}:
        importlib.import_module(module)
    with contextlib.suppress(ImportError):
        importlib.import_module("ai_edge_litert.interpreter")
    gc.freeze()  # or each child's collector would write to, and so copy, the shared pages
    gc.enable()


def main() -> None:
    parent = os.getppid()
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an env prints must not pass for an event
    try:
        plan: Plan = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        return  # the parent has died already
    os.set_blocking(0, False)
    allow_open_files(2 * len(plan.children) + 256)
    if plan.fork:
        _import_for_children(plan)
    _Supervisor(plan, events, parent).run()
    shutil.rmtree(plan.scratch, ignore_errors=True)
    os._exit(0)  # unloading TensorFlow takes a second
