"""Makes a fork safe while an agent is open, by first bringing the agent's background threads to rest.

A child inherits each library's locks as they were at the fork, with no thread left to release them. gRPC is safe only
if it has shut down, which its own threads do a moment after the last channel is closed. A fork in that moment can hang
the parent or the child.
"""

import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from google.protobuf.message import Message

from tfdist.cluster.wire.client import LONG_SECONDS, Client
from tfdist.cluster.wire.credentials import Credentials
from tfdist.core.errors import ConfigError

_PATIENT_SECONDS = 0.25
_LONGEST_SECONDS = 20.0  # enough for an import of TensorFlow
_GRPC_STOP_SECONDS = 0.25  # short, since a fork waits for all of it if the program has gRPC channels of its own
_GRPC_THREAD_NAMES = (b"grpc_", b"event_engine", b"lifeguard")


class ForkBarrier:
    """A background thread's `with` block on this object holds up any fork, and waits while a fork is under way."""

    def __init__(self, hurry: Callable[[], None] = lambda: None) -> None:
        """`hurry` is called before each fork, once the block has ended or has had a moment to."""
        self._lock = threading.RLock()
        self._hurry = hurry
        _barriers.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def shut(self) -> bool:
        """Waits for the thread to leave its block, and keeps it out. Returns False if it does not leave in time."""
        is_shut = self._lock.acquire(timeout=_PATIENT_SECONDS)
        self._hurry()
        if not is_shut and (is_shut := self._lock.acquire(timeout=_LONGEST_SECONDS)):
            self._hurry()
        return is_shut


class ForkSafeClient(Client):
    """A connection to a trainer that is closed before each fork, and opened again by the next call."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        super().__init__(address, credentials)
        self.barrier = ForkBarrier(self._disconnect)

    def call(self, name: str, request: Message, timeout: float | None = LONG_SECONDS) -> Any:
        with self.barrier:
            return super().call(name, request, timeout)

    def _close_channel(self) -> None:
        global _channel_closed_at
        super()._close_channel()
        _channel_closed_at = time.monotonic()


def close_in_children(file: IO[bytes]) -> IO[bytes]:
    """Has each forked child close its copy of `file`, so that a lock on the file ends with this process."""
    _unshared_files.add(file)
    return file


def require_fork_support() -> None:
    """Raises `ConfigError` if gRPC has been told not to prepare for forks, since each call would then hang."""
    if os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1").lower() in ("0", "false", "no", "f", "n"):
        raise ConfigError(
            "this Agent was made before a fork, and GRPC_ENABLE_FORK_SUPPORT is off, so it cannot reach its trainer. "
            "Unset that variable, or make the Agent after the fork."
        )


restarting = threading.Lock()
"""Held while an agent starts again in a forked child. Each child gets a new one, so name it through the module."""
has_parents_tensorflow = False
"""True in a child whose parent had imported TensorFlow. Its thread pools are gone, so that an op may wait for ever."""

_barriers: weakref.WeakSet[ForkBarrier] = weakref.WeakSet()
_unshared_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
_forking = threading.local()
_channel_closed_at = -math.inf


def _before_fork() -> None:
    _forking.shut = [barrier for barrier in list(_barriers) if barrier.shut()]
    _wait_for_grpc_to_stop()


def _wait_for_grpc_to_stop() -> None:
    while time.monotonic() < _channel_closed_at + _GRPC_STOP_SECONDS and _may_have_grpc_threads():
        time.sleep(0.001)


def _may_have_grpc_threads() -> bool:
    try:
        names = [(thread / "comm").read_bytes() for thread in Path("/proc/self/task").iterdir()]
    except OSError:  # there is no /proc, or a thread has just ended, perhaps after starting one that was not listed
        return True
    return any(name.startswith(_GRPC_THREAD_NAMES) for name in names)


def _after_fork_in_parent() -> None:
    for barrier in getattr(_forking, "shut", ()):
        barrier.__exit__()
    _forking.shut = []


def _after_fork_in_child() -> None:
    global restarting, has_parents_tensorflow
    restarting = threading.Lock()
    has_parents_tensorflow = "tensorflow" in sys.modules
    _barriers.clear()
    for file in list(_unshared_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
