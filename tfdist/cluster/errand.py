"""Runs one generator in a supervised process, so that a simulator's crash or hang becomes an error with a reason."""

from __future__ import annotations

import contextlib
import json
import math
import queue
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tfdist.cluster.child import Child, Exit
from tfdist.cluster.crew import Crew
from tfdist.errors import ConfigError, EnvError

_LOOK_SECONDS = 0.05


class Crashed(EnvError):
    """The process died or hung, which it may not do another time."""


def errand(work: Callable[..., Iterator[Any]], *arguments: Any) -> Iterator[Any]:
    """Yields the JSON data that `work(stacks, *arguments)` yields. `stacks` is the file for its `Watchdog`."""
    exits: queue.SimpleQueue[Exit] = queue.SimpleQueue()
    # A file, because the end of a pipe would never come if a process that the simulator forked held it open.
    with tempfile.TemporaryDirectory(prefix="tfdist-") as folder:
        path = Path(folder, "said")
        path.touch()
        child = Child("errand", f"{__name__}:main", (path, work, arguments))
        crew = Crew([child], exits.put, start_method="exec", logs=None, frozen_seconds=math.inf)
        with contextlib.closing(crew), path.open(encoding="ascii") as file:
            text = ""
            while True:
                ended = not exits.empty()
                *lines, text = (text + file.read()).split("\n")
                for line in lines:
                    if not line:
                        return
                    yield json.loads(line)
                if ended:
                    exit = exits.get()
                    raise {"crashed": Crashed, "failed": EnvError, "unfit": ConfigError}[exit.kind](exit.reason)
                time.sleep(_LOOK_SECONDS)


def main(task: tuple[Path, Any, Any], stacks: IO[str], cleanup: contextlib.ExitStack) -> None:
    """Writes a line for each message, and then an empty one."""
    path, work, arguments = task
    begun = path.with_name("begun")
    if not begun.exists():  # the supervisor starts a crashed process again, but that is for the caller to decide
        begun.touch()
        with path.open("w", encoding="ascii", buffering=1) as file:
            for message in work(stacks, *arguments):
                print(json.dumps(message), file=file)
            print(file=file)
    while True:
        time.sleep(60)
