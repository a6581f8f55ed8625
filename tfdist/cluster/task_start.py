"""Starts the processes of tasks for the chief or a host, and defines the arguments that each task is given."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from tfdist.cluster.processes.child import Child, Exit
from tfdist.cluster.processes.supervised_tasks import SupervisedTasks
from tfdist.cluster.spec import Slot, Task
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.connection import Connection
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.server import LOOPBACK
from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.envs.factories import EnvFactory
from tfdist.envs.wrappers import WrapperRules

CHIEF_SOCKET = "chief"
"""The file name of the chief's Unix socket in its temporary folder. A parameter server's has the name of its task."""
OPEN_WARNING = (
    "security.open is set, so no token is checked, and nothing is encrypted. Whoever can reach the ps, as any user of "
    "its machine can, may read and write your files."
)


class PackedEnv(NamedTuple):
    """An env factory, packed so that the chief can send it to its own child processes."""

    pickled: bytes
    text: str
    """The factory's import path and arguments, as JSON. It is empty if the factory needs a pickle."""

    @classmethod
    def of(cls, factory: EnvFactory) -> PackedEnv:
        return cls(factory.pickled(), factory.to_text() or "")


class WorkerSetup(pydantic.BaseModel, frozen=True):
    """The settings by which a worker or an evaluator makes its envs. The chief sends them when the task joins."""

    trains: bool
    """True for a worker, and false for an evaluator."""
    session: str
    env: str
    """The import path and arguments of the env's factory, as JSON. It is empty if the factory needs a pickle."""
    slots: list[Slot]
    run_seed: tuple[int, int]
    """The run's seed and its number of earlier starts. Each env's seed is derived from these and the env's identity."""
    global_seed: tuple[int, ...]
    """The seed for Python's and NumPy's global random generators in the task's process."""
    wrapper_rules: WrapperRules
    env_threads: bool
    fixed_rows: bool = False
    """True if no env's actions may depend on which other envs its worker has."""
    first_position: int = 0
    """The position of an evaluator's first env among the envs of all the evaluators."""
    is_chosen_by_timing: bool = False
    """True if the worker's envs were chosen by timing, on the grounds that other envs would give the same weights."""
    env_state: dict[str, str] = {}
    """The attributes to set on each env before its first reset, as JSON."""
    env_timeout_seconds: float
    close_timeout_seconds: float

    @property
    def env_indices(self) -> list[int]:
        return [slot.index for slot in self.slots]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The arguments with which the process of one task starts."""

    task: Task
    chief: str
    host_id: str
    credentials: Credentials
    scratch: Path
    """The private temporary folder of the process that supervises this task."""
    ps_host: str
    """The host name at which this task reaches a parameter server that the chief has started itself."""
    ps_listen_hosts: tuple[str, ...] = (LOOPBACK,)
    """The host names or IP addresses at which a parameter server listens if it has no address of its own."""
    health_port: int | None = None
    """The port at which a parameter server answers Kubernetes' health probes."""
    is_chiefs_child: bool = False
    env: PackedEnv | None = None
    """The packed env factory, if the task is a child process of the chief. Others get the env's name on joining."""

    def new_client(self) -> Client:
        if not self.is_chiefs_child:
            return Client(self.chief, self.credentials)
        return Client(self.chief, self.credentials.without_own_certificates(), unix_socket=self.scratch / CHIEF_SOCKET)

    def connect(self) -> Connection:
        task = self.task
        index = -1 if task.label and task.job == "worker" else task.index
        return Connection(self.new_client(), self.host_id, task.name, task.job, index)


def supervise(
    children: Sequence[Child],
    scratch: Path,
    config: Config,
    on_exit: Callable[[Exit], None],
    log: logging.Logger,
    logs: Path | None,
    on_message: Callable[[str, Any], None] = lambda name, message: None,
) -> SupervisedTasks:
    """Starts a supervisor for `children`, which each print into a file in `logs`, or else to standard error."""
    return SupervisedTasks(
        children,
        on_exit,
        start_method="exec" if children and all(child.learns for child in children) else config.start_method,
        logs=logs,
        frozen_seconds=config.timeouts.lease,
        start_seconds=config.timeouts.join,
        on_warning=log.warning,
        on_message=on_message,
        scratch=scratch,
    )


def children_for(launches: Sequence[Launch], close_seconds: float) -> list[Child]:
    """Describes the processes of one host's tasks for a supervisor. If any task has envs, the host's relay is added."""
    children = [_child(launch, close_seconds) for launch in launches]
    if not (with_envs := [launch for launch in launches if launch.task.has_envs]):
        return children
    if os.name != "posix":
        raise ConfigError("workers need Unix sockets, which this system lacks; use WSL2, or set workers=0")
    return [
        Child("relay", "tfdist.cluster.relay.main:main", replace(with_envs[0], env=None), stops_last=True),
        *children,
    ]


def _child(launch: Launch, close_seconds: float) -> Child:
    if launch.task.job == "ps":
        return Child(launch.task.name, "tfdist.cluster.ps.main:main", launch, stops_last=True)
    if launch.task.job == "learner":
        return Child(launch.task.name, "tfdist.cluster.learners.main:main", launch, learns=True)
    return Child(launch.task.name, "tfdist.cluster.worker.main:main", launch, close_seconds)
