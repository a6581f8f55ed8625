"""The parent's handle on a supervisor and the tasks under it."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfdist.cluster import supervisor
from tfdist.cluster.child import Child, Exit
from tfdist.errors import ConfigError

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


class Crew:
    """Starts `children`, and starts again any that crashes. `on_exit` is called from another thread."""

    def __init__(
        self,
        children: Sequence[Child],
        on_exit: Callable[[Exit], None],
        *,
        start_method: str | None,
        logs: Path | None,
        frozen_seconds: float,
        learner: bool = False,
    ) -> None:
        """A `learner` keeps the GPU and its threads."""
        if start_method == "fork" and not hasattr(os, "fork"):
            raise ConfigError("start_method: this system cannot fork; set start_method=exec")
        fork = start_method == "fork" or (start_method is None and sys.platform == "linux")
        plan = supervisor.Plan(tuple(children), fork, logs and str(logs), frozen_seconds)  # type: ignore[arg-type]
        path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        self._closing, self._closing_seconds = False, plan.closing_seconds
        self._process: Any = subprocess.Popen(
            supervisor.python_command(supervisor.__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"GRPC_VERBOSITY": "NONE", **os.environ, **({} if learner else _ENVIRONMENT), "TFDIST_PATH": path},
            start_new_session=True,  # Ctrl-C goes to the parent alone, which saves before it stops them
        )
        self._listener = threading.Thread(target=self._listen, args=(plan, on_exit), name="tfdist-crew", daemon=True)
        self._listener.start()

    def _listen(self, plan: supervisor.Plan, on_exit: Callable[[Exit], None]) -> None:
        with contextlib.suppress(OSError):
            pickle.dump(plan, self._process.stdin)
            self._process.stdin.flush()
        for line in self._process.stdout:
            on_exit(Exit(**json.loads(line)))
        code = self._process.wait()
        if not self._closing:
            reason = f"ended with code {code}, and its tasks with it; see its output above, or check the memory limit"
            on_exit(Exit("supervisor", self._process.pid, "failed", reason))

    def close(self) -> None:
        self._closing = True
        self._process.terminate()
        try:
            self._process.wait(2 * self._closing_seconds + 1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._listener.join(2)
        if not self._listener.is_alive():
            self._process.stdout.close()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
