"""A task's process from its start to its end, and how it talks to its supervisor."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

from tfdist.cluster.processes.exits import Kind
from tfdist.cluster.processes.logs import open_log
from tfdist.cluster.processes.process_state import ProcessState
from tfdist.config.names import import_object
from tfdist.core.errors import ConfigError, EnvCrash, TfdistError

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Child:
    name: str
    target: str
    """A function, as `module:name`, of `argument`, a `Supervised`, and an `ExitStack` for clean-up."""
    argument: Any
    closing_seconds: float = 3
    """How long it may take to end once it is asked to, beside the time for which it sets deadlines itself."""
    restarts: bool = True
    """Whether it is started again after a crash."""
    stops_last: bool = False
    """Whether the others may still need it while they stop."""


class Stopped(BaseException):
    """SIGTERM arrived. Unlike SystemExit, it is never blamed on the env."""


class Supervised:
    """This process's side of two files that its supervisor reads: one for stack dumps, and one for events.

    They are files because a pipe would stay open in each process that a simulator forks.
    """

    def __init__(self, path: Path) -> None:
        self.stacks: IO[str] = path.with_suffix(".stacks").open("w", encoding="utf-8")
        self._events = os.open(path.with_suffix(".events"), os.O_WRONLY | os.O_APPEND)

    def send(self, message: Any) -> None:
        """Passes JSON data on to the supervisor's parent."""
        self._write(message=message)

    def warn(self, text: str) -> None:
        self._write(warning=text)

    def note_env_thread(self) -> None:
        """If an env hangs, this thread's stack is among those shown."""
        self._write(env_thread=threading.get_ident())

    def set_deadline(self, seconds: float | None, overdue: str = "") -> None:
        """The supervisor kills this process, and warns with `overdue`, unless this is called again in time."""
        self._write(deadline=seconds, overdue=overdue)

    def note_exit(self, kind: Kind, reason: str) -> None:
        self._write(kind=kind, reason=reason)

    def _write(self, **event: Any) -> None:
        with contextlib.suppress(OSError):  # with a full disk, the exit code must do
            os.write(self._events, f"{json.dumps(event)}\n".encode())


def run_child(child: Child, path: Path, log: str | None, parent: int, state: ProcessState) -> NoReturn:
    """Runs the target in this process, which is new, and ends it."""
    pid = os.getpid()
    try:
        stop_on_sigterm()
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        _end_with(parent)
        _redirect(log)
        state.apply()
        process = Supervised(path)
        faulthandler.enable(process.stacks, all_threads=False)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_restore_default_handlers)
        with contextlib.ExitStack() as cleanup:
            try:
                import_object(child.target)(child.argument, process, cleanup)
            except BaseException as error:
                if os.getpid() != pid:  # a fork by the env, which has ended by raising
                    os._exit(_exit_code(error))
                signal.signal(signal.SIGTERM, _ignore)
                process.note_exit(*_classify(error))
        process.set_deadline(child.closing_seconds, "its atexit handlers did not finish")
        atexit._run_exitfuncs()  # many envs stop their simulator in one
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        if os.getppid() != parent and hasattr(os, "killpg"):  # no supervisor is left to end the simulators
            os.killpg(pid, signal.SIGKILL)
        os._exit(1)


def _classify(error: BaseException) -> tuple[Kind, str]:
    if isinstance(error, Stopped):
        return "crashed", "was stopped by SIGTERM"
    if isinstance(error, EnvCrash):
        return "crashed", str(error)
    if isinstance(error, TfdistError):
        return "unfit" if isinstance(error, ConfigError) else "failed", str(error)
    return "failed", "".join(traceback.format_exception(error)).rstrip()


def _exit_code(error: BaseException) -> int:
    cause = error.__cause__ or error
    return (cause.code or 0) if isinstance(cause, SystemExit) and isinstance(cause.code, int | None) else 1


def stop_on_sigterm() -> None:
    """Call it again after making envs, since a simulator may have put in a handler of its own."""
    signal.signal(signal.SIGTERM, _stop)


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, _ignore)  # a second one must not cut the clean-up short
    raise Stopped


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, this does not pass to the programs that an env starts while it closes."""


def _restore_default_handlers() -> None:
    faulthandler.disable()
    if signal.getsignal(signal.SIGTERM) in (_stop, _ignore):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _redirect(log: str | None) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if log:
        with contextlib.suppress(OSError), open_log(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)


def _end_with(parent: int) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # so that the simulators that it starts can be ended with it
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
        if os.getppid() != parent:
            os._exit(1)
    else:
        pipe = os.dup(0)
        threading.Thread(target=lambda: (os.read(pipe, 1), signal.raise_signal(signal.SIGTERM)), daemon=True).start()


def main() -> None:
    """The entry of a child that was started by exec."""
    run_child(*pickle.load(sys.stdin.buffer))
