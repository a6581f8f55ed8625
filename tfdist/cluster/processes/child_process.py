"""The supervisor's handle on one process of a task."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfdist.cluster.processes import child as child_module
from tfdist.cluster.processes.child import Child
from tfdist.cluster.processes.exits import Exit, Kind, describe_crash
from tfdist.cluster.processes.process_state import ProcessState
from tfdist.cluster.processes.scratch import restore_scratch

SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)


@dataclass(frozen=True)
class Plan:
    """What a supervisor is told."""

    children: tuple[Child, ...]
    fork: bool
    logs: str | None
    """A folder for the children's output. With none, it goes to standard error."""
    frozen_seconds: float
    scratch: Path
    """A folder for the children's events."""
    state: ProcessState

    def log_of(self, child: Child) -> str | None:
        return self.logs and os.path.join(self.logs, f"{child.name}.log")


def python_command(module: str) -> list[str]:
    """Runs `module.main()` with the flags and `sys.path` of the run's first process, and without its script."""
    code = f"import json, os, sys; sys.path[:] = json.loads(os.environ['TFDIST_PATH']); import {module} as m; m.main()"
    return [sys.executable, *subprocess._args_from_interpreter_flags(), "-u", "-c", code]  # type: ignore[attr-defined]


def process_status(pid: int) -> str:
    """Linux's letter for it, such as T for stopped or Z for ended. Empty if it is gone, or on another system."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode()
    except OSError:
        return ""


def kill_group(pid: int) -> None:
    """Ends a task with the simulators that it has started."""
    with contextlib.suppress(OSError, AttributeError):
        os.killpg(pid, SIGKILL)


class ChildProcess:
    def __init__(self, child: Child, plan: Plan, tell_parent: Callable[..., None], unshared: Sequence[int]) -> None:
        """`unshared` are the file descriptors that a fork must close."""
        self.child, self._plan, self._tell_parent = child, plan, tell_parent
        restore_scratch(plan.scratch)
        self._path = plan.scratch / uuid.uuid4().hex
        # Both stay open, so that they can still be read after the temporary folder has been cleaned.
        self._events = self._path.with_suffix(".events").open("x+b", buffering=0)
        self._stacks = self._path.with_suffix(".stacks").open("x+b", buffering=0)
        self.descriptors = (self._events.fileno(), self._stacks.fileno())
        self._partial_event = b""
        self._env_threads: set[int] = set()
        self._verdict: tuple[Kind, str] | None = None
        self._deadline: tuple[float, str] | None = None  # when it is killed, and the warning then
        self._frozen_since: float | None = None
        self.is_stopping = False
        arguments = (child, self._path, plan.log_of(child), os.getpid(), plan.state)
        self._popen: Any = None
        if plan.fork:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the child has a handler of its own
            self.pid = os.fork()
            if self.pid == 0:
                for descriptor in (*unshared, *self.descriptors):
                    os.close(descriptor)
                child_module.run_child(*arguments)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        else:
            self._popen = subprocess.Popen(python_command(child_module.__name__), stdin=subprocess.PIPE)
            self.pid = self._popen.pid
            with contextlib.suppress(OSError):  # `poll` tells of its death
                pickle.dump(arguments, self._popen.stdin)
                self._popen.stdin.flush()

    def poll(self) -> Exit | None:
        """Passes on what it has said, holds it to its deadline, and says how it ended if it has."""
        if self._popen:
            code = self._popen.poll()
        else:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            code = os.waitstatus_to_exitcode(status) if pid else None
        self._read_events()
        if code is None:
            if self._deadline and time.monotonic() > self._deadline[0]:
                self._tell_parent(name=self.child.name, warning=self._deadline[1])
                self._deadline = None
                os.kill(self.pid, SIGKILL)
            return None
        kill_group(self.pid)
        dump = self._stacks.read().decode("utf-8", "replace")
        for file in (self._stacks, self._events):
            file.close()
            Path(file.name).unlink(missing_ok=True)
        if self._verdict and self._deadline and code < 0:
            self._tell_parent(name=self.child.name, warning=f"while it closed, it {describe_crash(code, dump, ())}")
        kind, reason = self._verdict or ("crashed", describe_crash(code, dump, self._env_threads))
        return Exit(self.child.name, self.pid, kind, reason)

    def _read_events(self) -> None:
        *lines, self._partial_event = (self._partial_event + self._events.read()).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):  # torn by a full disk
                self._take(json.loads(line))

    def _take(self, event: dict[str, Any]) -> None:
        if "kind" in event:
            self._verdict = (event["kind"], event["reason"])
            self._expect_end()
        elif "env_thread" in event:
            self._env_threads.add(event["env_thread"])
        elif event.get("deadline"):
            self._deadline = (time.monotonic() + event["deadline"], event["overdue"])
        elif "deadline" in event:
            self._deadline = None
            if self.is_stopping or self._verdict:
                self._expect_end()
        else:
            self._tell_parent(name=self.child.name, **event)

    def _expect_end(self) -> None:
        seconds = self.child.closing_seconds
        overdue = f"it did not stop within {seconds:g} s, so it was killed before it had cleaned up."
        self._deadline = (time.monotonic() + seconds, overdue)

    def kill_if_frozen(self) -> None:
        self._frozen_since = (self._frozen_since or time.monotonic()) if process_status(self.pid) == "T" else None
        if self._frozen_since and time.monotonic() - self._frozen_since > self._plan.frozen_seconds:
            self._verdict = ("crashed", "was frozen for longer than timeouts.lease")
            os.kill(self.pid, SIGKILL)

    def stop(self) -> None:
        self.is_stopping = True
        if not self._deadline:
            self._expect_end()
        os.kill(self.pid, signal.SIGTERM)
        if hasattr(signal, "SIGCONT"):
            os.kill(self.pid, signal.SIGCONT)
