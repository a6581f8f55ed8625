"""Starts a supervisor from the user's process, and receives the events of the children that it runs."""

import contextlib
import json
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfdist.cluster.processes import supervisor
from tfdist.cluster.processes.child import Child, Exit, ProcessState, SupervisorLink
from tfdist.cluster.processes.supervisor import (
    NEW_CHILDREN,
    SupervisorPlan,
    kill_group,
    process_status,
    python_command,
    python_path,
)
from tfdist.config.sections import TimeoutSettings
from tfdist.core.errors import ClusterError, ConfigError, EnvCrash, EnvError, TfdistError, Warn

_WATCH_SECONDS = 0.25
_LEAST_FROZEN_SECONDS = 5.0  # a busy machine can delay the supervisor for a few seconds
_LEAST_START_SECONDS = 60.0  # a short timeouts.join must not cut off the start of Python on a busy machine
_DEFAULTS = {
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # gRPC's fork handlers pause every call, and can hang an env's own child
    "PYTHONHASHSEED": "0",  # so that sets of strings have one order in every worker
}
_ENVIRONMENT = {
    # One thread, so that forking is safe, and so that each worker takes one core.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # no quicker for acting, and the chief's choice must not change a run's actions
}
_ENV_GPUS_VARIABLE = "TFDIST_ENV_GPUS"
"""The environment variable that lists the GPUs which envs may use. Unless it is set, all GPUs are the learner's."""

_LONGEST_PARENT = 70  # the whole path of a Unix socket must fit in about 100 bytes
_SHORT_PARENT = "/tmp"

Work = Callable[[SupervisorLink, contextlib.ExitStack], Iterator[Any]]
"""The type of a generator function that `IsolatedCalls` runs in a process of its own. It yields JSON data.

Whatever it puts on its `ExitStack` argument is closed only after the other functions of that call have finished too.
"""

_ERRORS: dict[str, type[TfdistError]] = {"crashed": EnvCrash, "failed": EnvError, "unfit": ConfigError}


def forks(start_method: str | None) -> bool:
    """Returns True if tasks are forked under this `start_method` setting, and False if each is started afresh."""
    return start_method == "fork" or (start_method is None and sys.platform == "linux")


class SupervisedTasks:
    """Runs child processes under a new supervisor, which restarts any that crashes. Callbacks come from another thread.

    Args:
        frozen_seconds: How long the supervisor or a child may be unresponsive before it is killed.
        start_seconds: How long the supervisor may take to import TensorFlow. It gets at least a minute.
        scratch: The temporary folder, which is made unless given. `close` removes it.
    """

    def __init__(
        self,
        children: Sequence[Child],
        on_exit: Callable[[Exit], None],
        *,
        start_method: str | None,
        logs: Path | None,
        frozen_seconds: float,
        start_seconds: float = 600.0,
        scratch: Path | None = None,
        on_warning: Warn = lambda text: None,
        on_message: Callable[[str, Any], None] = lambda name, message: None,
    ) -> None:
        if start_method == "fork" and not hasattr(os, "fork"):
            raise ConfigError("start_method: this system cannot fork; set start_method=exec")
        fork = forks(start_method)
        state = ProcessState.capture()
        scratch = scratch or make_scratch()
        environment = {**_DEFAULTS, **os.environ, **python_path()}
        self._plan = SupervisorPlan(
            tuple(children), fork, str(logs) if logs else None, frozen_seconds, scratch, state, environment
        )
        self._closing_seconds = max((child.closing_seconds for child in children), default=0.0)
        self._orders: queue.Queue[bytes | None] = queue.Queue()
        self._orders.put(pickle.dumps(self._plan))
        self._on_exit = on_exit
        self._on_warning = on_warning
        self._on_message = on_message
        self._pids: set[int] = set()
        self._silence = 0.0
        self._longest_silence = max(start_seconds, _LEAST_START_SECONDS)
        self._closing = False
        self._was_frozen = False
        self._ended = threading.Event()
        self._process: Any = subprocess.Popen(
            python_command(supervisor.__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**environment, **_ENVIRONMENT, "CUDA_VISIBLE_DEVICES": os.environ.get(_ENV_GPUS_VARIABLE, "-1")},
            start_new_session=True,  # Ctrl-C goes to the parent alone, which saves before it stops them
        )
        for target in (self._send, self._listen, self._watch):
            threading.Thread(target=target, name="tfdist-supervisor", daemon=True).start()

    def run_only(self, children: Sequence[Child]) -> None:
        """Makes `children` the only running children: the supervisor stops all others, and starts missing ones."""
        self._closing_seconds = max([self._closing_seconds, *(child.closing_seconds for child in children)])
        self._orders.put(NEW_CHILDREN + pickle.dumps(tuple(children)))

    def _send(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # the supervisor has ended, which `_listen` reports
            while order := self._orders.get():
                self._process.stdin.write(order)
                self._process.stdin.flush()

    def _listen(self) -> None:
        try:
            for line in self._process.stdout:
                self._take(json.loads(line))
            code = self._process.wait()
            reason = f"ended with code {code}, and its tasks with it; see its output above, or check the memory limit"
        except Exception:
            self._process.kill()
            reason = f"was stopped, because the thread that listens to it failed:\n{traceback.format_exc()}"
        if self._was_frozen:
            reason = f"was frozen for {self._longest_silence:g} s, so it was killed, and its tasks with it"
        self._ended.set()
        if not self._closing:
            self._on_exit(Exit("supervisor", self._process.pid, "lost", reason))

    def _take(self, event: dict[str, Any]) -> None:
        self._silence = 0.0
        self._longest_silence = max(self._plan.frozen_seconds, _LEAST_FROZEN_SECONDS)
        if "started" in event:
            self._pids.add(event["started"])
        elif "warning" in event:
            self._on_warning(f"{event['name']}: {event['warning']}")
        elif "message" in event:
            self._on_message(event["name"], event["message"])
        elif "exit" in event:
            self._pids.discard(event["exit"]["pid"])
            exit = Exit(**event["exit"])
            if not event["asked"]:
                self._on_exit(exit)

    def _watch(self) -> None:
        """Kills the supervisor if it has sent nothing for too long.

        Time is counted in turns of a loop, so a period in which this process was also suspended does not count.
        """
        while not self._ended.wait(_WATCH_SECONDS):
            self._silence += _WATCH_SECONDS
            if self._silence > self._longest_silence:
                self._was_frozen = True
                self._process.kill()
                self._process.wait()
                return

    def close(self) -> None:
        """Stops the supervisor and its children, and returns once all have ended or been killed."""
        self._closing = True
        self._orders.put(None)
        self._longest_silence = _LEAST_FROZEN_SECONDS
        self._process.terminate()
        self._process.wait()
        if self._ended.wait(2):
            self._process.stdout.close()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
        self._end_orphans()
        shutil.rmtree(self._plan.scratch, ignore_errors=True)

    def _end_orphans(self) -> None:
        """Gives the children of a killed supervisor time to close their envs, and then kills them."""
        deadline = time.monotonic() + self._closing_seconds
        while self._pids:
            pid = self._pids.pop()
            while process_status(pid) not in ("", "Z", "T") and time.monotonic() < deadline:
                time.sleep(0.05)
            kill_group(pid)


def make_scratch() -> Path:
    """Makes a private temporary folder for a supervisor's event files and its children's Unix sockets."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT and os.access(_SHORT_PARENT, os.W_OK):
        parent = _SHORT_PARENT
    os.makedirs(parent, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="tfdist-", dir=parent))


class IsolatedCalls:
    """Runs each of several generator functions once, in its own process, so that a crash or hang becomes an error."""

    def __init__(
        self, works: Mapping[str, Work], start_method: str | None, timeouts: TimeoutSettings, warn: Warn
    ) -> None:
        self._working = set(works)
        self._events: queue.Queue[tuple[str, Any]] = queue.Queue()
        self._tasks = SupervisedTasks(
            [Child(name, f"{__name__}:run_work", work, timeouts.close, restarts=False) for name, work in works.items()],
            lambda exit: self._events.put((exit.name, exit)),
            start_method=start_method,
            logs=None,
            frozen_seconds=timeouts.lease,
            start_seconds=timeouts.join,
            on_warning=warn,
            on_message=lambda name, message: self._events.put((name, message)),
        )

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Yields `(name, value)` for each value that a function yields, or `(name, TfdistError)` if it fails."""
        while self._working:
            name, event = self._events.get()
            if isinstance(event, Exit) and event.kind == "lost":
                raise ClusterError(f"the supervisor {event.reason}")
            if isinstance(event, Exit):
                yield name, _ERRORS[event.kind](event.reason)
            elif event is not None:
                yield name, event
                continue
            self._working.discard(name)

    def close(self) -> None:
        self._tasks.close()


def run_work(work: Work, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    """Runs a generator function in a child process, sends the parent what it yields, and waits to be stopped."""
    for message in work(process, cleanup):
        process.send(message)
    process.send(None)
    while True:
        time.sleep(60)
