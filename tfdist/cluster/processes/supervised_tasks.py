"""The parent's handle on a supervisor and the tasks under it."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfdist.cluster.processes import supervisor
from tfdist.cluster.processes.child import Child
from tfdist.cluster.processes.child_process import Plan, kill_group, process_status, python_command
from tfdist.cluster.processes.exits import Exit
from tfdist.cluster.processes.process_state import ProcessState
from tfdist.cluster.processes.scratch import make_scratch
from tfdist.core.errors import ConfigError

_LOOK_SECONDS = 0.25
_LEAST_FROZEN_SECONDS = 5.0  # a busy machine can hold the supervisor up for a few
_DEFAULTS = {
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # its fork handlers pause every call, and can hang an env's own child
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
    "CUDA_VISIBLE_DEVICES": "-1",  # the GPU is the chief's
}


class SupervisedTasks:
    """Starts `children`, and starts again any that crashes. The callbacks are called from another thread."""

    def __init__(
        self,
        children: Sequence[Child],
        on_exit: Callable[[Exit], None],
        *,
        start_method: str | None,
        logs: Path | None,
        frozen_seconds: float,
        start_seconds: float = 600.0,
        learner: bool = False,
        scratch: Path | None = None,
        on_warning: Callable[[str], None] = lambda text: None,
        on_message: Callable[[str, Any], None] = lambda name, message: None,
    ) -> None:
        """A `learner` keeps the GPU and its threads. The `scratch` folder is made unless given, and removed at the end.

        The supervisor may take `start_seconds` to import TensorFlow, and then be silent for `frozen_seconds`.
        """
        if start_method == "fork" and not hasattr(os, "fork"):
            raise ConfigError("start_method: this system cannot fork; set start_method=exec")
        fork = start_method == "fork" or (start_method is None and sys.platform == "linux")
        state = ProcessState.capture()
        scratch = scratch or make_scratch()
        self._plan = Plan(tuple(children), fork, str(logs) if logs else None, frozen_seconds, scratch, state)
        self._on_exit, self._on_warning, self._on_message = on_exit, on_warning, on_message
        self._pids: set[int] = set()
        self._silence, self._longest_silence = 0.0, start_seconds
        self._closing, self._was_frozen = False, False
        self._ended = threading.Event()
        path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        self._process: Any = subprocess.Popen(
            python_command(supervisor.__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_DEFAULTS, **os.environ, **({} if learner else _ENVIRONMENT), "TFDIST_PATH": path},
            start_new_session=True,  # Ctrl-C goes to the parent alone, which saves before it stops them
        )
        for target in (self._listen, self._watch):
            threading.Thread(target=target, name="tfdist-supervisor", daemon=True).start()

    def _listen(self) -> None:
        try:
            with contextlib.suppress(OSError):
                pickle.dump(self._plan, self._process.stdin)
                self._process.stdin.flush()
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
        self._silence, self._longest_silence = 0.0, max(self._plan.frozen_seconds, _LEAST_FROZEN_SECONDS)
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
        """It counts its own turns, and not the clock, so that a parent that was frozen too blames no one."""
        while not self._ended.wait(_LOOK_SECONDS):
            self._silence += _LOOK_SECONDS
            if self._silence > self._longest_silence:
                self._was_frozen = True
                self._process.kill()
                self._process.wait()
                return

    def close(self) -> None:
        """Returns once every task has ended. The supervisor gives each a deadline, and `_watch` gives it one."""
        self._closing, self._longest_silence = True, _LEAST_FROZEN_SECONDS
        self._process.terminate()
        self._process.wait()
        if self._ended.wait(2):
            self._process.stdout.close()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
        self._end_orphans()
        shutil.rmtree(self._plan.scratch, ignore_errors=True)

    def _end_orphans(self) -> None:
        """Tasks whose supervisor was killed have had SIGTERM, and may be closing their envs."""
        deadline = time.monotonic() + max(child.closing_seconds for child in self._plan.children)
        while self._pids:
            pid = self._pids.pop()
            while process_status(pid) not in ("", "Z", "T") and time.monotonic() < deadline:
                time.sleep(0.05)
            kill_group(pid)
