"""Runs the parts of a user's model that work only with `training=True`, for the policy-gradient algorithms.

A policy gradient is right only for the policy that acted, and workers act with `training=False`. So these algorithms
compute their losses with `training=False` too. What a model does only in training is done here, in separate passes.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfdist.core.experience import Experience
from tfdist.policy import user_models
from tfdist.policy.network import Network
from tfdist.policy.user_models import Variable


class TrainingMode:
    """Applies what a model does only with `training=True`: its extra losses, and updates of its moving statistics."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.statistics: list[Variable] = []
        """The variables that a call in training changes, such as the moving mean of batch normalisation."""
        self._adds_losses = False
        if not network.is_default:
            self._probe()

    def _probe(self) -> None:
        """Calls the model once in each mode, to find the losses and the variables that only training changes."""
        model = self._network.model
        variables = list(model.variables)
        before = [np.array(variable.numpy()) for variable in variables]
        self._network(*self._network.example())
        acting_losses = len(getattr(model, "losses", ()))
        try:
            self._network(*self._network.example(), training=True)
        except Exception as error:
            raise user_models.tracing_error(model, error) from error
        self._adds_losses = len(getattr(model, "losses", ())) > acting_losses
        for variable, value in zip(variables, before, strict=True):
            if not np.array_equal(variable.numpy(), value):
                variable.assign(value)
                if value.dtype.kind == "f":  # the others are seeds and counters
                    self.statistics.append(variable)

    def penalty(self, batch: Experience) -> tf.Tensor | float:
        """Returns the model's regularisation losses. The network must have just run on `batch`."""
        if self._adds_losses:
            with self._restoring_statistics():
                self._network.unroll(batch, training=True)
        return self._network.penalty()

    def update_statistics(self, batch: Experience) -> None:
        """Updates the model's moving statistics from `batch`, as one step of `fit` does after its gradient step."""
        if self.statistics:
            self._network.unroll(batch, training=True)

    def statistics_changes(self, batch: Experience) -> list[tf.Tensor]:
        """Returns how much training on `batch` would change each of the model's moving statistics, and changes none."""
        with self._restoring_statistics() as before:
            self.update_statistics(batch)
            return [tf.convert_to_tensor(variable) - old for variable, old in zip(self.statistics, before, strict=True)]

    @contextlib.contextmanager
    def _restoring_statistics(self) -> Iterator[list[tf.Tensor]]:
        before = [tf.identity(tf.convert_to_tensor(variable)) for variable in self.statistics]
        yield before
        for variable, value in zip(self.statistics, before, strict=True):
            variable.assign(value)
