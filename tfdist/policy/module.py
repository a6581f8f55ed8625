"""The `tf.Module` through which a user's own `tf.train.Checkpoint` saves and restores a run's policies."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from tfdist.policy.inspection import tensorflow_variable
from tfdist.policy.network import Network
from tfdist.policy.user_models import Variable


class PolicyModule(tf.Module):
    """Holds every variable of a run's policies: the model's, and those that tfdist adds, such as a normaliser's."""

    def __init__(self, networks: Mapping[str, Network], on_restore: Callable[[], None]) -> None:
        """Tracks the variables of each policy's network. A checkpoint that restores them also calls `on_restore`."""
        super().__init__(name="policy")
        self._networks = tuple(networks.values())
        # By position, since Keras numbers its layers' names in the order in which a program makes them.
        self.policies = {name: list(map(tensorflow_variable, network.variables)) for name, network in networks.items()}
        self._restore_listener = _RestoreListener(on_restore)

    @property
    def variables(self) -> list[Variable]:
        return [variable for network in self._networks for variable in network.variables]

    @property
    def trainable_variables(self) -> list[Variable]:
        return [variable for network in self._networks for variable in network.trainable_variables]


class _RestoreListener(tf.train.experimental.PythonState):
    """An empty entry of a TensorFlow checkpoint, which calls a function when that checkpoint is restored."""

    def __init__(self, on_restore: Callable[[], None]) -> None:
        self._on_restore = on_restore

    def serialize(self) -> str:
        return ""

    def deserialize(self, string_value: str) -> None:
        self._on_restore()
