"""Runs generators in supervised processes, so that a simulator's crash or hang becomes an error with a reason."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfdist.cluster.processes.child import Child, Supervised
from tfdist.cluster.processes.exits import Exit
from tfdist.cluster.processes.supervised_tasks import SupervisedTasks
from tfdist.config.sections import TimeoutSettings
from tfdist.core.errors import ClusterError, ConfigError, EnvCrash, EnvError, TfdistError

Work = Callable[[Supervised, contextlib.ExitStack], Iterator[Any]]
"""Yields JSON data. What it puts on the stack is closed only once every other `Work` has finished too."""

_ERRORS: dict[str, type[TfdistError]] = {"crashed": EnvCrash, "failed": EnvError, "unfit": ConfigError}


class IsolatedCalls:
    """Each `Work` starts at once, in a process of its own, and is not started again."""

    def __init__(
        self,
        works: Mapping[str, Work],
        start_method: str | None,
        timeouts: TimeoutSettings,
        warn: Callable[[str], None],
    ) -> None:
        self._names = set(works)
        self._events: queue.Queue[tuple[str, Any]] = queue.Queue()
        self._tasks = SupervisedTasks(
            [Child(name, f"{__name__}:main", work, timeouts.close, restarts=False) for name, work in works.items()],
            lambda exit: self._events.put((exit.name, exit)),
            start_method=start_method,
            logs=None,
            frozen_seconds=timeouts.lease,
            start_seconds=timeouts.join,
            on_warning=warn,
            on_message=lambda name, message: self._events.put((name, message)),
        )

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Each name with what it yields, and with a `TfdistError` if it fails, until all have finished."""
        working = set(self._names)
        while working:
            name, event = self._events.get()
            if isinstance(event, Exit) and event.kind == "lost":
                raise ClusterError(f"the supervisor {event.reason}")
            if isinstance(event, Exit):
                yield name, _ERRORS[event.kind](event.reason)
            elif event is not None:
                yield name, event
                continue
            working.discard(name)

    def close(self) -> None:
        self._tasks.close()


def main(work: Work, process: Supervised, cleanup: contextlib.ExitStack) -> None:
    for message in work(process, cleanup):
        process.send(message)
    process.send(None)
    while True:
        time.sleep(60)
