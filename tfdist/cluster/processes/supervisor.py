"""The supervisor: a process that starts a run's tasks, restarts those that crash, and stops them when its parent ends.

The supervisor imports TensorFlow once and then forks each task. It runs no op and starts no thread, because neither a
TensorFlow runtime nor a thread survives a fork. It reads a `SupervisorPlan` from standard input, and later any new
lists of children. It writes events to standard output as lines of JSON.
"""

import contextlib
import gc
import importlib
import json
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tfdist.cluster.processes import child as child_module
from tfdist.cluster.processes.child import Child, Exit, Kind, ProcessState, import_tensorflow_alone, open_log
from tfdist.cluster.processes.resources import allow_open_files

SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)

_POLL_SECONDS = 0.1
_STOPPING_POLL_SECONDS = 0.02
_HEARTBEAT_SECONDS = 0.5
_RESTART_SECONDS = 0.2
_MOST_FRAMES = 8

MAX_LOG_BYTES = 4 * 2**20
NEW_CHILDREN = b"+"
"""The byte on the supervisor's standard input that announces a pickle of the children which should run from now on."""


@dataclass(frozen=True)
class SupervisorPlan:
    """The children that a supervisor should run, and the settings for running them."""

    children: tuple[Child, ...]
    fork: bool
    logs: str | None
    """The folder for the children's output, or None to send the output to standard error."""
    frozen_seconds: float
    """The time for which a child may be suspended, as by SIGSTOP, before it is killed."""
    scratch: Path
    """The temporary folder that holds the children's event files."""
    state: ProcessState
    learners_environment: dict[str, str]
    """The environment variables for a child that learns. Other children get the supervisor's own."""

    def log_of(self, child: Child) -> str | None:
        return self.logs and os.path.join(self.logs, f"{child.name}.log")


def python_command(module: str) -> list[str]:
    """Returns a command that runs `module.main()` with the interpreter flags and `sys.path` of the user's process."""
    code = f"import json, os, sys; sys.path[:] = json.loads(os.environ['TFDIST_PATH']); import {module} as m; m.main()"
    return [sys.executable, *subprocess._args_from_interpreter_flags(), "-u", "-c", code]  # type: ignore[attr-defined]


def python_path() -> dict[str, str]:
    """Returns the environment variable that gives `python_command` this process's `sys.path`."""
    return {"TFDIST_PATH": json.dumps([os.path.abspath(entry) for entry in sys.path])}


def process_status(pid: int) -> str:
    """Returns Linux's state letter for a process, such as T (stopped) or Z (zombie), or "" if there is none."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode()
    except OSError:
        return ""


def kill_group(pid: int) -> None:
    """Kills a task's process group, which includes the simulators that the task has started."""
    with contextlib.suppress(OSError, AttributeError):
        os.killpg(pid, SIGKILL)


class ChildProcess:
    """The supervisor's handle on one running child."""

    def __init__(
        self,
        child: Child,
        plan: SupervisorPlan,
        tell_parent: Callable[..., None],
        unshared: Sequence[int],
        shared: Sequence[int],
    ) -> None:
        """Starts the child process. The child closes the file descriptors `unshared`, and is given `shared`."""
        self.child = child
        self._plan = plan
        self._tell_parent = tell_parent
        plan.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)  # the system may delete it during a long run
        if os.name == "posix" and plan.scratch.lstat().st_uid != os.getuid():
            raise PermissionError(f"another user has taken the name of the temporary folder {plan.scratch}")
        self._path = plan.scratch / uuid.uuid4().hex
        # Both files stay open, so that they can still be read after the temporary folder has been cleaned.
        self._events = self._path.with_suffix(".events").open("x+b", buffering=0)
        self._stacks = self._path.with_suffix(".stacks").open("x+b", buffering=0)
        self.descriptors = (self._events.fileno(), self._stacks.fileno())
        self._partial_event = b""
        self._env_threads: set[int] = set()
        self._verdict: tuple[Kind, str] | None = None
        self._deadline: tuple[float, str] | None = None  # when to kill the child, and the warning to give
        self._frozen_since: float | None = None
        self.is_stopping = False
        arguments = (child, self._path, plan.log_of(child), os.getpid(), plan.state, shared)
        self._popen: Any = None
        if plan.fork and not child.learns:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the child has a handler of its own
            self.pid = os.fork()
            if self.pid == 0:
                for descriptor in (*unshared, *self.descriptors):
                    os.close(descriptor)
                child_module.run_child(*arguments)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        else:
            environment = plan.learners_environment if child.learns else None
            self._popen = subprocess.Popen(
                python_command(child_module.__name__), stdin=subprocess.PIPE, pass_fds=shared, env=environment
            )
            self.pid = self._popen.pid
            with contextlib.suppress(OSError):  # if the child has died, `poll` reports that
                pickle.dump(arguments, self._popen.stdin)
                self._popen.stdin.flush()

    def poll(self) -> Exit | None:
        """Forwards the child's events and enforces its deadline. Returns an `Exit` once the child has ended."""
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
            self._tell_parent(name=self.child.name, warning=f"while it closed, it {_describe_crash(code, dump, ())}")
        kind, reason = self._verdict or ("crashed", _describe_crash(code, dump, self._env_threads))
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
        """Sends the child SIGTERM, and sets a deadline after which it is killed."""
        self.is_stopping = True
        if not self._deadline:
            self._expect_end()
        os.kill(self.pid, signal.SIGTERM)
        if hasattr(signal, "SIGCONT"):
            os.kill(self.pid, signal.SIGCONT)


class _Supervisor:
    """Starts each child when it is due, polls the running ones, and passes their events to the parent."""

    def __init__(self, plan: SupervisorPlan, events: IO[str], parent: int) -> None:
        self._plan = plan
        self._events = events
        self._parent = parent
        self._running: list[ChildProcess] = []
        self._due = [(0.0, child) for child in plan.children]
        self._relay_sockets = [end.detach() for end in socket.socketpair()] if os.name == "posix" else []
        self._stopping = False
        self._next_heartbeat = 0.0

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        try:
            while not self._stopping and self._hear_parent():
                # A child that is stopping may hold a port or a licence which a new one needs.
                may_start = not any(process.is_stopping for process in self._running)
                if may_start and self._due and self._due[0][0] <= time.monotonic():
                    self._start()
                else:
                    self._poll()
                    time.sleep(_POLL_SECONDS)
        finally:
            self._stop_all()

    def _hear_parent(self) -> bool:
        """Takes any new list of children from standard input. Returns False if the parent has ended."""
        while (first := sys.stdin.buffer.read(1)) == NEW_CHILDREN:
            os.set_blocking(0, True)
            try:
                children = pickle.load(sys.stdin.buffer)
            except (EOFError, pickle.UnpicklingError):
                return False
            os.set_blocking(0, False)
            self._run_only(children)
        return first is None and os.getppid() == self._parent  # a process that the parent forked may hold the pipe open

    def _run_only(self, children: Sequence[Child]) -> None:
        names = {child.name for child in children}
        for process in self._running:
            if process.child.name not in names and not process.is_stopping:
                process.stop()
        staying = {process.child.name for process in self._running if not process.is_stopping}
        self._due = [(0.0, child) for child in children if child.name not in staying]
        _prepare_for(children, self._plan.fork)

    def _tell_parent(self, **event: Any) -> None:
        with contextlib.suppress(OSError):
            print(json.dumps(event), file=self._events, flush=True)

    def _start(self) -> None:
        unshared = [self._events.fileno(), *(number for other in self._running for number in other.descriptors)]
        process = ChildProcess(self._due.pop(0)[1], self._plan, self._tell_parent, unshared, self._relay_sockets)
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
                _rotate_log(log)
            if exit:
                self._running.remove(process)
                self._tell_parent(exit=vars(exit), asked=process.is_stopping)
                if exit.kind == "crashed" and process.child.restarts and not process.is_stopping:
                    self._due.append((time.monotonic() + _RESTART_SECONDS, process.child))

    def _stop_all(self) -> None:
        """Stops every child and waits. The wait is bounded, because `stop` gives each child a deadline."""
        for last in (False, True):
            stopping = [process for process in self._running if process.child.stops_last == last]
            for process in stopping:
                process.stop()
            while any(process in self._running for process in stopping):
                time.sleep(_STOPPING_POLL_SECONDS)
                self._poll()


def _import_for_children() -> None:
    gc.disable()
    import_tensorflow_alone()
    with contextlib.suppress(ImportError):
        importlib.import_module("ai_edge_litert.interpreter")
    gc.freeze()
    gc.enable()


def _prepare_for(children: Sequence[Child], fork: bool) -> None:
    allow_open_files(2 * len(children) + 256)
    if fork:
        for module in {child.target.partition(":")[0] for child in children}:
            importlib.import_module(module)
        gc.freeze()  # or each child's collector would write to, and so copy, the shared pages


def main() -> None:
    """Runs the supervisor until its parent ends or sends SIGTERM."""
    parent = os.getppid()
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that an env's output is never read as an event
    try:
        plan: SupervisorPlan = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        return  # the parent has died already
    os.set_blocking(0, False)
    if plan.fork:
        _import_for_children()
    _prepare_for(plan.children, plan.fork)
    _Supervisor(plan, events, parent).run()
    shutil.rmtree(plan.scratch, ignore_errors=True)
    os._exit(0)  # unloading TensorFlow takes a second


def _rotate_log(path: str) -> None:
    """Moves the end of an oversized log to `PATH.1`, and empties the log.

    The file is truncated in place, because the task and its simulators keep it open for appending.
    """
    with contextlib.suppress(OSError):
        if os.path.getsize(path) > MAX_LOG_BYTES:
            with open(path, "r+b") as log:
                log.seek(-MAX_LOG_BYTES, os.SEEK_END)
                tail = log.read(2 * MAX_LOG_BYTES)
                log.truncate(0)
            with open_log(f"{path}.1", "wb") as older:
                older.write(tail[-MAX_LOG_BYTES:])


def _describe_crash(code: int, dump: str, env_threads: Collection[int]) -> str:
    """Explains a crash in words, from the exit `code` (negative for a signal) and faulthandler's stack `dump`."""
    if dump.startswith("Timeout ("):
        stacks = _hung_stacks(dump, env_threads)
        return f"hung in its env for longer than timeouts.env; raise that if the env is only slow:\n{stacks}"
    if code >= 0:
        return f"exited with code {code}"
    reason = f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"
    if -code == getattr(signal, "SIGKILL", None):
        reason += ", perhaps for lack of memory"
    return f"{reason}:\n{frames}" if (frames := _innermost_frames(dump)) else reason


def _innermost_frames(stack: str) -> str:
    frames = [line for line in stack.splitlines() if line.startswith("  File")]
    return "\n".join(frames[:_MOST_FRAMES])


def _hung_stacks(dump: str, env_threads: Collection[int]) -> str:
    """Returns the stacks of the threads that step envs, rarest first, since one env hangs while the others wait."""
    threads = re.findall(r"hread 0x([0-9a-f]+) .*?:\n((?:  .*\n?)*)", dump)
    stacks = Counter(_innermost_frames(stack) for ident, stack in threads if int(ident, 16) in env_threads)
    return "\n\n".join(sorted(stacks, key=stacks.__getitem__)[:3])
