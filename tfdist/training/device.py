"""Which device the chief learns on."""

from __future__ import annotations

import os

from tfdist.cluster.launch.manifests import GPUS_VARIABLE
from tfdist.core.errors import ConfigError
from tfdist.core.quiet import import_tensorflow, silenced


def describe_device() -> str:
    """Raises if the pod was given GPUs that TensorFlow cannot see."""
    tf = import_tensorflow()
    with silenced():
        gpus = tf.config.get_visible_devices("GPU")
    asked = os.environ.get(GPUS_VARIABLE, "")
    if asked.isdecimal() and len(gpus) < int(asked):
        raise ConfigError(
            f"--gpus asked for {asked}, but TensorFlow finds {len(gpus)}. Build the image with --build-arg "
            "PACKAGES='tensorflow[and-cuda]' and check the node's NVIDIA driver, or leave --gpus out."
        )
    if not gpus:
        return "The chief learns on the CPU."
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unknown model")
    others = f", and leaves the other {len(gpus) - 1} unused" if len(gpus) > 1 else ""
    return f"The chief learns on GPU 0 ({name}){others}."
