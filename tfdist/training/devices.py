"""Chooses what a run learns on: the chief's CPU or GPU, several of its devices, or learner tasks."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import TYPE_CHECKING

from tfdist.cluster.control.coordinator import Coordinator
from tfdist.cluster.launch.manifests import GPUS_VARIABLE
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.core.quiet import import_tensorflow, silenced

if TYPE_CHECKING:
    from tfdist.policy.sharding import Learners


def choose_device(config: Config, own_loop: bool = False) -> str:
    """Hides the GPUs if `device` is cpu, and returns a sentence on what learns. Raises if a wanted GPU is missing."""
    tf = import_tensorflow()
    with silenced():
        gpus = tf.config.get_visible_devices("GPU")
    asked = os.environ.get(GPUS_VARIABLE, "")
    if asked.isdecimal() and len(gpus) < int(asked):
        raise ConfigError(
            f"--gpus asked for {asked}, but TensorFlow finds {len(gpus)}. Build the image with --build-arg "
            "PACKAGES='tensorflow[and-cuda]' and check the node's NVIDIA driver, or leave --gpus out."
        )
    if config.device == "cpu" and gpus:
        try:
            tf.config.set_visible_devices(gpus := [], "GPU")
        except RuntimeError:
            raise ConfigError(
                "device=cpu, but this process already uses a GPU. Before its first op, call "
                'tf.config.set_visible_devices([], "GPU").'
            ) from None
    if config.cluster.learner and not own_loop:
        return f"{len(config.cluster.learner)} learner tasks share each update."
    if config.device == "gpu" and not gpus:
        raise ConfigError("device=gpu, but TensorFlow finds none. Install tensorflow[and-cuda], and check the driver.")
    if config.learners > 1 and not own_loop:
        return f"The chief learns on {config.learners} {'GPUs' if gpus else 'logical CPUs'}."
    if not gpus:
        return "The chief learns on the CPU."
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unknown model")
    others = f" To use all {len(gpus)}, set learners={len(gpus)}." if len(gpus) > 1 and not own_loop else ""
    return f"The chief learns on GPU 0 ({name}).{others}"


def open_learners(
    coordinator: Coordinator, interrupts: Interrupts, log: logging.Logger, cleanup: contextlib.ExitStack
) -> Learners | None:
    """Returns the learners that share each update of the coordinator's run, or None if the chief learns alone."""
    from tfdist.cluster.learners.processes import ProcessLearners
    from tfdist.cluster.learners.sessions import DeviceLearners

    config = coordinator.plan.config
    if config.cluster.learner:
        return cleanup.enter_context(contextlib.closing(ProcessLearners(coordinator, interrupts, log)))
    return cleanup.enter_context(contextlib.closing(DeviceLearners(config.learners))) if config.learners > 1 else None
