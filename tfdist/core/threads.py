"""Starts tfdist's background threads, and keeps them out of TensorFlow while Python shuts down.

During the shutdown, Python ends a daemon thread that asks for the GIL, and inside TensorFlow that aborts the process.
"""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterator

OnError = Callable[[str, BaseException], None]
"""A callback that receives a description of what failed, and the exception."""


def start_thread(name: str, target: Callable[[], None], on_error: OnError) -> threading.Thread:
    """Runs `target` in a daemon thread, and passes any exception that it raises to `on_error`."""

    def run() -> None:
        try:
            target()
        except Exception as error:
            on_error(f"the chief's {name} thread", error)

    thread = threading.Thread(target=run, name=f"tfdist-{name}", daemon=True)
    thread.start()
    return thread


_MOST_SECONDS = 15.0  # longer than the timeout of a call to a ps

_inside: set[threading.Thread] = set()
_exiting = threading.Event()


@contextlib.contextmanager
def holding_exit() -> Iterator[None]:
    """Delays Python's exit until the `with` block ends.

    Once the exit has begun, a daemon thread that enters or leaves such a block waits there for ever.
    """
    thread = threading.current_thread()
    _inside.add(thread)
    try:
        if not (thread.daemon and _exiting.is_set()):
            yield
    finally:
        _inside.discard(thread)
        if thread.daemon and _exiting.is_set():
            threading.Event().wait()


@atexit.register
def _wait_for_threads() -> None:
    _exiting.set()
    deadline = time.monotonic() + _MOST_SECONDS
    while any(thread.is_alive() for thread in _inside.copy()) and time.monotonic() < deadline:  # a fork keeps none
        time.sleep(0.01)
