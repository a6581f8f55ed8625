"""A clean process that imports TensorFlow once, runs no op, and forks a run's tasks.

A TensorFlow runtime does not survive a fork, so each task makes its own afterwards. This process stays
single-threaded for the same reason. It reads a `Plan` from standard input, writes each `Exit` to standard
output, and ends every task when its parent does.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from tfdist.cluster import child as child_process
from tfdist.cluster.child import Child, Exit
from tfdist.quiet import import_tensorflow

_POLL_SECONDS = 0.02
_RESTART_SECONDS = 0.2


@dataclass(frozen=True)
class Plan:
    children: tuple[Child, ...]
    fork: bool
    logs: str | None
    """A folder for the children's output. With none, it goes to standard error."""
    frozen_seconds: float

    @property
    def closing_seconds(self) -> int:
        return max(child.closing_seconds for child in self.children)


def python_command(module: str) -> list[str]:
    """Runs `module.main()` with the `sys.path` of the run's first process, and without its `__main__`."""
    code = f"import json, os, sys; sys.path[:] = json.loads(os.environ['TFDIST_PATH']); import {module} as m; m.main()"
    return [sys.executable, "-u", "-c", code]


class _Process:
    """One life of a child."""

    def __init__(self, child: Child, plan: Plan, folder: str, events: IO[str]) -> None:
        self.child = child
        self._last_words = Path(folder, child.name)
        self._last_words.unlink(missing_ok=True)
        self._frozen_since: float | None = None
        self._was_frozen = False
        log = plan.logs and os.path.join(plan.logs, f"{child.name}.log")
        arguments = (child, str(self._last_words), log, os.getpid())
        self._popen: Any = None
        if plan.fork:
            self.pid = os.fork()
            if self.pid == 0:
                os.close(events.fileno())
                child_process.live(*arguments)
        else:
            self._popen = subprocess.Popen(python_command(child_process.__name__), stdin=subprocess.PIPE)
            self.pid = self._popen.pid
            with contextlib.suppress(OSError):  # `poll` tells of its death
                pickle.dump(arguments, self._popen.stdin)
                self._popen.stdin.flush()

    def poll(self) -> Exit | None:
        if self._popen:
            code = self._popen.poll()
        else:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            code = os.waitstatus_to_exitcode(status) if pid else None
        if code is None:
            return None
        self._kill_group()
        words = self._last_words.read_text("utf-8", "replace") if self._last_words.exists() else ""
        exit = child_process.explain(self.child.name, self.pid, code, words)
        return replace(exit, reason="was frozen for longer than timeouts.lease") if self._was_frozen else exit

    def kill_if_frozen(self, seconds: float) -> None:
        try:
            frozen = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
        except OSError:
            return
        self._frozen_since = (self._frozen_since or time.monotonic()) if frozen else None
        if self._frozen_since and time.monotonic() - self._frozen_since > seconds:
            self._was_frozen = True
            self.kill()

    def terminate(self) -> None:
        os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _kill_group(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            os.killpg(self.pid, signal.SIGKILL)


class _Supervisor:
    def __init__(self, plan: Plan, events: IO[str], parent: int) -> None:
        self._plan, self._events, self._parent = plan, events, parent
        self._running: list[_Process] = []
        self._due = [(0.0, child) for child in plan.children]
        self._stopping = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        with tempfile.TemporaryDirectory(prefix="tfdist-") as folder:
            try:
                next_look = 0.0
                while not self._stopping and self._parent_lives():
                    now = time.monotonic()
                    if self._due and self._due[0][0] <= now:
                        self._running.append(_Process(self._due.pop(0)[1], self._plan, folder, self._events))
                        continue
                    for process in self._running if now > next_look else ():
                        process.kill_if_frozen(self._plan.frozen_seconds)
                        next_look = now + 0.5
                    self._reap()
                    time.sleep(5 * _POLL_SECONDS)
            finally:
                self._stop_all()

    def _parent_lives(self) -> bool:
        try:
            os.read(0, 1)  # returns only at the end of the pipe
        except BlockingIOError:
            return os.getppid() == self._parent  # a process that the parent forked may hold the pipe open
        return False

    def _reap(self) -> None:
        for process in list(self._running):
            if exit := process.poll():
                self._running.remove(process)
                if self._stopping:
                    continue
                if exit.kind == "crashed":
                    self._due.append((time.monotonic() + _RESTART_SECONDS, process.child))
                with contextlib.suppress(OSError):
                    print(json.dumps(vars(exit)), file=self._events, flush=True)

    def _stop_all(self) -> None:
        self._stopping = True
        for end in (_Process.terminate, _Process.kill):
            for process in self._running:
                end(process)
            deadline = time.monotonic() + self._plan.closing_seconds
            while self._running and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                self._reap()


def main() -> None:
    parent = os.getppid()
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what an env prints must not pass for an event
    try:
        plan: Plan = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        return  # the parent has died already
    os.set_blocking(0, False)
    if plan.fork:
        gc.disable()
        # TensorFlow imports Keras if it can, which takes seconds, and tasks have no model code to use it for.
        sys.modules["keras"] = None  # type: ignore[assignment]
        import_tensorflow()
        del sys.modules["keras"]
        for module in {child.target.partition(":")[0] for child in plan.children}:
            importlib.import_module(module)
        with contextlib.suppress(ImportError):
            importlib.import_module("ai_edge_litert.interpreter")
        gc.freeze()  # or each child's collector would write to, and so copy, the shared pages
        gc.enable()
    _Supervisor(plan, events, parent).run()
    os._exit(0)  # unloading TensorFlow takes a second
