"""Starts the chief's background threads, and reports their errors."""

from __future__ import annotations

import threading
from collections.abc import Callable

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
