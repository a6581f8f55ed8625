"""Describes how a supervised process ended, and why."""

from __future__ import annotations

import re
import signal
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from tfdist.core.errors import ClusterError, ConfigError, EnvError, TfdistError

Kind = Literal["crashed", "failed", "unfit", "lost"]

_MOST_FRAMES = 8


@dataclass(frozen=True)
class Exit:
    """A report that a supervised process has ended."""

    name: str
    pid: int
    kind: Kind
    """The kind of ending: `crashed` (the process is restarted), `failed` (an error that would recur), `unfit` (an error
    in its settings), or `lost` (the supervisor itself has ended).
    """
    reason: str


def error_for(exit: Exit, where: str) -> TfdistError:
    """Returns the error that a run raises for an exit which a restart cannot fix."""
    kinds: dict[str, type[TfdistError]] = {"unfit": ConfigError, "lost": ClusterError}
    return kinds.get(exit.kind, EnvError)(f"{where}: {exit.reason}")


def describe_crash(code: int, dump: str, env_threads: Collection[int]) -> str:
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
