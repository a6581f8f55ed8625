"""Closes what a program has left open, when it exits.

Python waits for every thread of a pool before it runs `atexit` handlers, and the threads of a server that is still open
never end. Only `threading`'s own handlers run earlier, the latest first.
"""

import concurrent.futures.thread  # noqa: F401  # registers the wait for the pools, which so runs after ours
import contextlib
import os
import threading
from collections.abc import Callable

_closers: dict[Callable[[], None], None] = {}  # an ordered set


def close_at_exit(close: Callable[[], None]) -> None:
    """Has `close` called when this process exits, before all that were given earlier, unless it is forgotten first."""
    _closers[close] = None


def forget_at_exit(close: Callable[[], None]) -> None:
    _closers.pop(close, None)


def _close_all() -> None:
    with contextlib.ExitStack() as stack:  # each is called, even if another raises
        for close in list(_closers):
            stack.callback(close)


threading._register_atexit(_close_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_closers.clear)
