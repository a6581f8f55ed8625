"""Threads whose errors must not go unseen."""

from __future__ import annotations

import threading
from collections.abc import Callable

OnError = Callable[[str, BaseException], None]
"""Takes what failed, in words, and its error."""


def start_thread(name: str, target: Callable[[], None], on_error: OnError) -> threading.Thread:
    def run() -> None:
        try:
            target()
        except Exception as error:
            on_error(f"the chief's {name} thread", error)

    thread = threading.Thread(target=run, name=f"tfdist-{name}", daemon=True)
    thread.start()
    return thread
