"""Starts the trainer of `Agent.local`, as a supervised child process."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Callable

import cloudpickle

from tfdist.cluster.processes.child import Child, Exit, Stopped, SupervisorLink
from tfdist.cluster.processes.supervised_tasks import SupervisedTasks
from tfdist.config.schema import Config
from tfdist.config.sections import ClusterSettings
from tfdist.core.errors import ConfigError
from tfdist.core.sets import SetRules
from tfdist.core.spaces import Spaces
from tfdist.training.learner import check_algorithm
from tfdist.training.loop import run_training
from tfdist.training.setup import with_training_defaults

_SAVING_SECONDS = 60


def local_config(config: Config, has_fallback: bool) -> Config:
    """Validates and completes a local trainer's config. It fixes an address, which the trainer keeps on restart."""
    if config.env is not None:
        raise ConfigError("an agent has no env; give observation_space and action_space instead")
    if config.algorithm.is_offline:
        raise ConfigError(
            f"algorithm: {config.algorithm.name} learns from data alone. Train it first, with tfdist.train, and "
            "give the agent that run as warm_start."
        )
    update: dict[str, object] = {"progress": bool(config.progress)}
    if not (has_fallback or config.deployment or config.data):  # there will be no gate, so the usual default holds
        update["algorithm"] = config.algorithm
    config = with_training_defaults(config.model_copy(update=update))
    check_algorithm(config, Spaces.live(config.observation_space, config.action_space, SetRules.of(config)))
    if not config.directory:
        raise ConfigError(
            'directory: Agent.local needs one, such as directory="runs/my-service". Without it, each restart of the '
            "service would forget all that was learned."
        )
    cluster = config.cluster
    if not cluster.chief:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = ClusterSettings(chief=(f"127.0.0.1:{probe.getsockname()[1]}",))
    return config.model_copy(update={"directory": config.directory.absolute(), "cluster": cluster})


def start_trainer(config: Config, complain: Callable[[str], None]) -> SupervisedTasks:
    """Starts the trainer's process. `complain` is called with a message each time that the process ends."""
    try:
        pickled = cloudpickle.dumps(config)
    except Exception as error:
        raise ConfigError(
            f"the model, optimizer or extra loss cannot be sent to the trainer ({error}); pass a factory that makes it"
        ) from error

    def on_exit(exit: Exit) -> None:
        fate = "it is being started again" if exit.kind == "crashed" else "the agent serves on without learning"
        complain(f"the trainer has ended, and {fate}: {exit.reason}")

    child = Child("trainer", f"{__name__}:main", pickled, closing_seconds=_SAVING_SECONDS)
    return SupervisedTasks(
        [child], on_exit, start_method="exec", logs=None, frozen_seconds=config.timeouts.lease, learner=True
    )


def main(pickled: bytes, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    """Runs the trainer inside its child process."""
    if hasattr(os, "nice"):
        os.nice(10)  # the service comes first
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that the chief handles the signal, and saves
    try:
        run_training(cloudpickle.loads(pickled), replaces_chief=True)  # the service's last process may still be saving
    except SystemExit:
        raise Stopped from None
    raise ConfigError("it has reached `steps`; raise that to train on")
