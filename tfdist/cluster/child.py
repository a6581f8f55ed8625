"""The life of one task's process, and the last words by which its supervisor learns how it ended."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import pickle
import re
import signal
import sys
import threading
import traceback
from collections import Counter
from dataclasses import dataclass
from typing import IO, Any, Literal, NoReturn

from tfdist.config.names import import_object
from tfdist.errors import ConfigError, EnvError, TfdistError

Kind = Literal["crashed", "failed", "unfit"]

_PR_SET_PDEATHSIG = 1
_MARK = "\0"
_CALLS_ENVS = re.compile(r'tfdist.envs.(serial|vector)\.py"')


@dataclass(frozen=True)
class Child:
    name: str
    target: str
    """A function, as `module:name`, of `argument`, the file for stack dumps, and an `ExitStack` for clean-up."""
    argument: Any
    closing_seconds: int = 3
    """How long it may take to end, once it is asked to."""


@dataclass(frozen=True)
class Exit:
    name: str
    pid: int
    kind: Kind
    """After `crashed` it is started again. `failed` is an error that would recur; `unfit`, one in its set-up."""
    reason: str


class Stopped(BaseException):
    """SIGTERM arrived. Unlike SystemExit, it is never blamed on the env."""


def live(child: Child, last_words: str, log: str | None, parent: int) -> NoReturn:
    """Runs the target in this process, which is new, and ends it."""
    try:
        _die_with(parent)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if log:
            with contextlib.suppress(OSError), open(log, "ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        with open(last_words, "w", encoding="utf-8", errors="replace") as file, contextlib.ExitStack() as stack:
            faulthandler.enable(file, all_threads=False)
            signal.signal(signal.SIGTERM, _stop)
            _run(child, file, stack)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if hasattr(signal, "alarm"):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(child.closing_seconds)
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)


def _run(child: Child, file: IO[str], stack: contextlib.ExitStack) -> None:
    try:
        import_object(child.target)(child.argument, file, stack)
    except Stopped:
        kind, reason = "crashed", "was stopped by SIGTERM"
    except TfdistError as error:
        kind, reason = "unfit" if isinstance(error, ConfigError) else "failed", str(error)
    except BaseException:
        kind, reason = "failed", traceback.format_exc().rstrip()
    file.write(f"{_MARK}{kind}{_MARK}{reason}{_MARK}")
    file.flush()


def _stop(*_: Any) -> None:
    raise Stopped


def _die_with(parent: int) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # so that the simulators that it starts can be ended with it
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    else:
        pipe = os.dup(0)
        threading.Thread(target=lambda: (os.read(pipe, 1), os._exit(1)), daemon=True).start()


def explain(name: str, pid: int, code: int, last_words: str) -> Exit:
    """How a child ended, from its exit code (negative for a signal) and what it wrote."""
    stack, *said = last_words.split(_MARK)
    if len(said) >= 2:
        kind: Any = said[0]
        return Exit(name, pid, kind, said[1])
    if stack.startswith("Timeout ("):
        reason = f"hung in its env for longer than timeouts.env; raise that if the env is only slow:\n{_hung(stack)}"
    elif code < 0:
        known = -code in list(signal.Signals)
        reason = f"was killed by {signal.Signals(-code).name if known else f'signal {-code}'}"
        reason += ", perhaps for lack of memory" if -code == getattr(signal, "SIGKILL", None) else ""
        reason += ":\n" + "\n".join(frames[:8]) if (frames := _users_frames(stack)) else ""
    else:
        reason = f"exited with code {code}"
    return Exit(name, pid, "crashed", reason)


def _users_frames(stack: str) -> list[str]:
    """Innermost first, up to where tfdist called the env; or all of them, if it was in no env."""
    frames = [line for line in stack.splitlines() if line.startswith("  File")]
    called = next((depth for depth, frame in enumerate(frames) if _CALLS_ENVS.search(frame)), 0)
    return frames[:called] or frames


def _hung(dump: str) -> str:
    """The stacks of the threads that are in an env, the rarest first; or else the main thread's."""
    threads = dump.strip().split("\n\n")
    in_envs = [thread for thread in threads if _CALLS_ENVS.search(thread)] or threads[-1:]
    stacks = Counter("\n".join(_users_frames(thread)) for thread in in_envs)
    return "\n\n".join(sorted(stacks, key=stacks.__getitem__)[:3])


def error_for(exit: Exit, where: str) -> TfdistError:
    """What a run raises when a task ends in a way that starting it again cannot mend."""
    return (ConfigError if exit.kind == "unfit" else EnvError)(f"{where}: {exit.reason}")


def main() -> None:
    """The entry of a child that was started by exec."""
    live(*pickle.load(sys.stdin.buffer))
