"""What a task's process is told when it starts, and how the chief or a host starts its tasks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tfdist.cluster.child import Child
from tfdist.cluster.exits import Exit
from tfdist.cluster.spec import Task
from tfdist.cluster.supervised_tasks import SupervisedTasks
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.wire.client import Client
from tfdist.wire.connection import Connection
from tfdist.wire.credentials import Credentials

OPEN_PS = (
    "the parameter server is open to the network, and TensorFlow's server runs any graph that it is sent. "
    "Keep the cluster on a private network, or set a token."
)
SECURED_PS = "a ps task cannot check a token or use TLS, so leave it out of the cluster; the chief then runs its own"


class PackedEnv(NamedTuple):
    """An env factory that may hold Python objects."""

    pickled: bytes
    text: str
    """The same as names and plain data, as a welcome has it. Empty if it has no such form."""

    @classmethod
    def of(cls, factory: EnvFactory) -> PackedEnv:
        return cls(factory.pickled(), factory.to_text() or "")


@dataclass(frozen=True)
class Launch:
    task: Task
    chief: str
    host_id: str
    credentials: Credentials
    private: bool = True
    """Whether a parameter server is held to loopback."""
    env: PackedEnv | None = None
    """From the chief to its own children. Other members get names from the chief."""

    def new_client(self) -> Client:
        return Client(self.chief, self.credentials)

    def connect(self) -> Connection:
        task = self.task
        index = -1 if task.label and task.job == "worker" else task.index
        return Connection(self.new_client(), self.host_id, task.name, task.job, index)


def start_tasks(
    launches: Sequence[Launch], config: Config, on_exit: Callable[[Exit], None], log: logging.Logger, logs: Path | None
) -> SupervisedTasks:
    """The tasks print into files under `logs`, or with none, to this process's standard error."""
    if any(launch.task.job == "ps" and not launch.private for launch in launches):
        log.warning(OPEN_PS)
    return SupervisedTasks(
        [_child(launch, config.timeouts.close) for launch in launches],
        on_exit,
        start_method=config.start_method,
        logs=logs,
        frozen_seconds=config.timeouts.lease,
        start_seconds=config.timeouts.join,
        on_warning=log.warning,
    )


def _child(launch: Launch, close_seconds: float) -> Child:
    if launch.task.job == "ps":
        return Child(launch.task.name, "tfdist.tasks.weights.ps:main", launch, stops_last=True)
    return Child(launch.task.name, "tfdist.tasks.worker.main:main", launch, close_seconds)
