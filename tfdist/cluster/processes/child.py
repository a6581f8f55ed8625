"""The code that runs inside a supervised child process: its start, its reports to the supervisor, and its exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import json
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import IO, Any, Literal, NoReturn

import numpy as np

from tfdist.config.values import import_object
from tfdist.core.errors import ClusterError, ConfigError, EnvCrash, EnvError, TfdistError, is_debugger_quit
from tfdist.core.quiet import hide_from_tensorflow, import_tensorflow

_PR_SET_PDEATHSIG = 1
_EAGER_KERAS = ("keras.src.optimizers", "tf_keras.src.optimizers")  # TensorFlow imports these if it can

Kind = Literal["crashed", "failed", "unfit", "lost"]
"""Says how a process has ended: `crashed` (it is restarted), `failed` (an error that would recur), `unfit` (an error in
its settings), or `lost` (the supervisor itself has ended).
"""


@dataclass(frozen=True)
class Exit:
    """A report that a supervised process has ended."""

    name: str
    pid: int
    kind: Kind
    reason: str


def error_for(exit: Exit, where: str) -> TfdistError:
    """Returns the exception to raise when a child process has ended in a way that a restart cannot fix."""
    kinds: dict[str, type[TfdistError]] = {"unfit": ConfigError, "lost": ClusterError}
    return kinds.get(exit.kind, EnvError)(f"{where}: {exit.reason}")


@dataclass(frozen=True)
class Child:
    """A description of a process that a supervisor should run."""

    name: str
    target: str
    """The `module:name` of the function to run.

    It is called with `Child.argument`, a `SupervisorLink` and an `ExitStack`.
    """
    argument: Any
    closing_seconds: float = 3
    """The time that the child gets to exit after it is told to stop, unless it sets a deadline of its own."""
    restarts: bool = True
    """True if the supervisor starts the child again after a crash."""
    stops_last: bool = False
    """True if the child is stopped only after the other children, which may need it while they stop."""
    learns: bool = False
    """True if the child may use the GPUs and every core. It is then started afresh, and never forked."""


class Stopped(BaseException):
    """Raised in a child that receives SIGTERM. Unlike SystemExit, it is never reported as an error of the env."""


class SupervisorLink:
    """A child's channel to its supervisor: one file for events, and one for stack dumps.

    Files are used because a pipe would stay open in each process that a simulator forks.
    """

    def __init__(self, path: Path, relay_sockets: Sequence[int]) -> None:
        """`relay_sockets` are the two ends of a socket that all the children share, and that has no address."""
        for descriptor in relay_sockets:
            os.set_inheritable(descriptor, False)
        if relay_sockets:
            self.to_relay, self.from_lanes = (socket.socket(fileno=descriptor) for descriptor in relay_sockets)
        self.stacks: IO[str] = path.with_suffix(".stacks").open("w", encoding="utf-8")
        self._events = os.open(path.with_suffix(".events"), os.O_WRONLY | os.O_APPEND)

    def send(self, message: Any) -> None:
        """Sends JSON data to the process that started the supervisor."""
        self._write(message=message)

    def warn(self, text: str) -> None:
        self._write(warning=text)

    def note_env_thread(self) -> None:
        """Marks the calling thread as one that steps envs, so that its stack is shown if an env hangs."""
        self._write(env_thread=threading.get_ident())

    def set_deadline(self, seconds: float | None, overdue: str = "") -> None:
        """Tells the supervisor to kill this child in `seconds`, and then to log the text `overdue` as a warning.

        If `seconds` is None, the deadline is cancelled.
        """
        self._write(deadline=seconds, overdue=overdue)

    def note_exit(self, kind: Kind, reason: str) -> None:
        """Tells the supervisor why this child is about to exit."""
        self._write(kind=kind, reason=reason)

    def _write(self, **event: Any) -> None:
        with contextlib.suppress(OSError):  # with a full disk, the exit code must do
            os.write(self._events, f"{json.dumps(event)}\n".encode())


def run_child(
    child: Child, path: Path, log: str | None, parent: int, state: ProcessState, relay_sockets: Sequence[int]
) -> NoReturn:
    """Sets up a new child process, runs the child's target function in it, cleans up, and exits."""
    pid = os.getpid()
    try:
        stop_on_sigterm()
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        _end_with(parent)
        _redirect(log)
        state.apply()
        process = SupervisorLink(path, relay_sockets)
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
    if is_debugger_quit(error):  # pdb quits at once, since a child's standard input is empty
        return "unfit", "reached a breakpoint(), but has no terminal to prompt in. To debug an env, set workers=0."
    if isinstance(error, EnvCrash):
        return "crashed", str(error)
    if isinstance(error, TfdistError):
        return "unfit" if isinstance(error, ConfigError) else "failed", str(error)
    return "failed", "".join(traceback.format_exception(error)).rstrip()


def _exit_code(error: BaseException) -> int:
    cause = error.__cause__ or error
    return (cause.code or 0) if isinstance(cause, SystemExit) and isinstance(cause.code, int | None) else 1


def import_tensorflow_alone() -> Any:
    """Imports TensorFlow without Keras, which would take seconds more. An env that uses Keras can still import it."""
    hide_from_tensorflow(*_EAGER_KERAS)
    return import_tensorflow()


def stop_on_sigterm() -> None:
    """Makes SIGTERM raise `Stopped`. Call this again after making envs, since a simulator may replace the handler."""
    signal.signal(signal.SIGTERM, _stop)


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, _ignore)  # a second one must not cut the clean-up short
    raise Stopped


def _ignore(*_: object) -> None:
    """Ignores a signal. Unlike SIG_IGN, this handler is not inherited by programs that an env starts as it closes."""


def _restore_default_handlers() -> None:
    faulthandler.disable()
    if signal.getsignal(signal.SIGTERM) in (_stop, _ignore):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def open_log(path: str, mode: str) -> IO[bytes]:
    """Opens a child's log file. A new file gets its folder's permissions for owner and group, and none for others."""
    access = os.stat(os.path.dirname(path)).st_mode & 0o660
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, access))


def _redirect(log: str | None) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if log:
        with contextlib.suppress(OSError), open_log(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)


def _end_with(parent: int) -> None:
    """Arranges for this process to receive SIGTERM when its parent dies."""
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
    """Runs a child that was started by exec, reading its arguments from standard input."""
    run_child(*pickle.load(sys.stdin.buffer))


@dataclass(frozen=True)
class ProcessState:
    """Interpreter settings that are copied from the user's process to each child, so that envs behave alike in both.

    The working directory, the environment and `sys.path` are left out, because a child is started with those.
    """

    argv: list[str]
    main_file: str | None
    main_module: str | None
    start_method: str | None
    authkey: bytes
    log_levels: dict[str, int]
    numpy_errors: dict[str, str]
    recursion_limit: int

    @classmethod
    def capture(cls) -> ProcessState:
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise ConfigError(
                "multiprocessing is importing this script, which would start the run again. "
                'Put the call to tfdist under `if __name__ == "__main__":`.'
            )
        main = sys.modules["__main__"]
        main_file = getattr(main, "__file__", None)
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        return cls(
            argv=list(sys.argv),
            main_file=os.path.abspath(main_file) if main_file and os.path.isfile(main_file) else None,
            main_module=getattr(getattr(main, "__spec__", None), "name", None),
            start_method=multiprocessing.get_start_method(allow_none=True),
            authkey=bytes(multiprocessing.current_process().authkey),
            log_levels={name: level for name, logger in loggers.items() if (level := getattr(logger, "level", 0))},
            numpy_errors=dict(np.geterr()),  # type: ignore[arg-type]
            recursion_limit=sys.getrecursionlimit(),
        )

    def apply(self) -> None:
        sys.argv = self.argv
        # The script is never run here. A process that an env spawns imports it by these, as it would anywhere.
        main = sys.modules["__main__"]
        if self.main_file:
            main.__file__ = self.main_file
        if self.main_module:
            main.__spec__ = ModuleSpec(self.main_module, None)
        multiprocessing.set_start_method(self.start_method, force=True)
        multiprocessing.current_process().authkey = self.authkey
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        if logging.lastResort:  # handlers stay behind, so all that is enabled goes to the task's log
            logging.lastResort.setLevel(logging.NOTSET)
        np.seterr(**self.numpy_errors)  # type: ignore[arg-type]
        sys.setrecursionlimit(self.recursion_limit)
