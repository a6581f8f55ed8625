"""Runs the chief's own child processes, which may change as a run chooses its layout, and from one run to the next."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tfdist.cluster.env_timing import EnvTiming
from tfdist.cluster.processes.child import Child, Exit
from tfdist.cluster.spec import Task
from tfdist.cluster.task_start import Launch, PackedEnv, WorkerSetup, children_for, supervise
from tfdist.config.schema import Config

OnTimed = Callable[[EnvTiming | None], None]
"""A function that receives an env's timing, or None if the env failed while it was timed."""

_TIMING = "timing"


class LocalTasks:
    """Starts and stops the tasks that the chief runs itself, and the process that times an env."""

    def __init__(
        self,
        launch: partial[Launch],
        config: Config,
        on_exit: Callable[[Exit], None],
        log: logging.Logger,
        logs: Path | None,
    ) -> None:
        """Starts a supervisor with no children. `launch` makes a task's arguments, given the task and its env."""
        self.timings: dict[str | bytes, EnvTiming | None] = {}
        """The timing of each env that has been timed, so that the runs of a sweep time it only once."""
        self._launch = launch
        self._close_seconds = config.timeouts.close
        self._on_exit = on_exit
        self._log = log
        self._children: list[Child] = []
        self._timing: EnvTiming | None = None
        self._on_timed: OnTimed = lambda _: None
        self._supervised = supervise([], launch.keywords["scratch"], config, self._note_exit, log, logs, self._note)

    def run(self, tasks: Sequence[Task], envs: Mapping[str, PackedEnv]) -> None:
        """Stops the tasks that are not listed, and then starts those that are not running. `envs` is by job."""
        launches = [self._launch(task=task, env=envs.get(task.job)) for task in tasks]
        self._run_only(children_for(launches, self._close_seconds))

    def runs(self, name: str) -> bool:
        """Returns True if the task of this name is meant to be running."""
        return any(child.name == name for child in self._children)

    def time_env(self, env: PackedEnv, setups: Sequence[WorkerSetup], on_timed: OnTimed) -> None:
        """Starts a process that times an env. Once that process has ended, another thread calls `on_timed`."""
        self._timing = None
        self._on_timed = on_timed
        timer = Child(_TIMING, "tfdist.cluster.env_timing:main", (env, setups), self._close_seconds, restarts=False)
        self._run_only([*self._children, timer])

    def _run_only(self, children: list[Child]) -> None:
        has_changed = [child.name for child in children] != [child.name for child in self._children]
        self._children = children
        if has_changed:
            self._supervised.run_only(children)

    def _note(self, name: str, timing: Any) -> None:
        self._timing = EnvTiming.model_validate(timing)

    def _note_exit(self, exit: Exit) -> None:
        if exit.name != _TIMING:
            self._on_exit(exit)
            return
        if self._timing is None:  # the workers report a fault of the env themselves, if they meet it too
            self._log.debug(f"The env could not be timed: {exit.reason}")
        self._children = [child for child in self._children if child.name != _TIMING]
        self._on_timed(self._timing)

    def close(self) -> None:
        self._supervised.close()
