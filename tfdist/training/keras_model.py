"""The object that Keras callbacks see as `self.model`, in place of the model that `fit` would give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.algorithms.base import Algorithm
from tfdist.algorithms.optimizer import Optimizer
from tfdist.config.algorithms import BuiltInSettings
from tfdist.config.values import Schedule
from tfdist.core.errors import ConfigError
from tfdist.policy.keras_backend import keras
from tfdist.policy.network import Network, as_keras_model
from tfdist.store import tracked
from tfdist.store.trackables import is_object_graph, parts_with_state
from tfdist.training.learner import AlgorithmLearner, Learner


class ModelForCallbacks:
    """Shows a run's policies to Keras callbacks. Its weights are all the variables, also those that tfdist has added.

    Any other attribute of a Keras model, such as `predict` or `save`, is that of the policy as one whole Keras model.
    """

    metrics = ()
    train_function = None  # the TensorBoard callback of Keras 3.12 asks for it

    def __init__(self, learner: Learner) -> None:
        self._networks = list(learner.networks.values())
        self.stop_training = False
        self.layers = [network.model for network in self._networks if isinstance(network.model, keras.Layer)]
        self.weights = [variable for network in self._networks for variable in network.variables]
        self.rate = LearningRateLink(learner)
        self.optimizer = self.rate.optimizer

    def get_weights(self) -> list[np.ndarray]:
        return [np.array(variable.numpy()) for variable in self.weights]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        tracked.assign("model", self.weights, weights, "set_weights")
        for network in self._networks:
            tracked.refresh_layers(network)

    def holds(self, weights: Sequence[np.ndarray]) -> bool:
        return all(map(np.array_equal, self.get_weights(), weights))

    def obstacle_to_saving(self, weights_only: bool) -> str | None:
        """Returns why the policy cannot be written as a Keras file, or None if it can."""
        if len(self._networks) > 1:
            return "the run trains several policies, and a Keras file holds one"
        if not isinstance(self._networks[0].model, keras.Model):
            return "the policy is not a Keras 3 model"
        if weights_only and not _is_users_model_alone(self._networks[0]):
            return "a file of weights alone needs a model of your own, with no normaliser of tfdist's"
        return None

    def save_weights(self, *arguments: Any, **options: Any) -> None:
        if obstacle := self.obstacle_to_saving(weights_only=True):
            raise ConfigError(f"callbacks: model.save_weights cannot be used, because {obstacle}")
        self._whole_model().save_weights(*arguments, **options)

    def _whole_model(self) -> keras.Model:
        if len(self._networks) > 1:
            raise ConfigError("callbacks: the run trains several policies, so `self.model` has only their weights")
        (network,) = self._networks
        # The second kind holds a copy of the normaliser's statistics, so it is built anew each time.
        return network.model if _is_users_model_alone(network) else as_keras_model(network)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._whole_model()(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(keras.Model, name):
            raise AttributeError(f"the model that tfdist gives to callbacks has no attribute {name!r}")
        return getattr(self._whole_model(), name)


def _is_users_model_alone(network: Network) -> bool:
    """Returns True if the policy is a Keras model of the user's that takes raw observations."""
    return isinstance(network.model, keras.Model) and not network.is_default and not network.normalizer.variables


class LearningRateLink:
    """Gives Keras callbacks an optimizer whose learning rate is the run's, and applies their changes to that rate.

    For a `Chief`, that is the user's own optimizer. A built-in algorithm sets its optimizers' rates at each step, so
    callbacks get a spare optimizer, and a rate that they give it becomes the algorithm's setting.
    """

    def __init__(self, learner: Learner) -> None:
        self._algorithm: Any = None
        self._shown_rate = 0.0
        self.obstacle: str | None = None
        """Why callbacks cannot change the learning rate, or None if they can."""
        own = []
        if isinstance(learner, AlgorithmLearner):
            self.obstacle = _obstacle_to_a_new_rate(list(learner.algorithms.values()))
            self._algorithm = None if self.obstacle else next(iter(learner.algorithms.values()))
        elif len(own := _optimizers_of(learner)) != 1:
            self.obstacle = "it needs the optimizer of your loop; give exactly one Keras optimizer in `track`"
        self._is_spare = len(own) != 1
        self.optimizer = keras.optimizers.SGD(0.0) if self._is_spare else own[0]

    @property
    def current(self) -> float:
        """The learning rate of the optimizer that Keras callbacks see, or 0 for a `MultiOptimizer`, which has none."""
        return float(getattr(self.optimizer, "learning_rate", 0.0))

    def show(self, steps: int, updates: int, logged_rate: float | None) -> None:
        """Copies the run's learning rate and update count into the stand-in optimizer that Keras callbacks see."""
        if self._is_spare:
            algorithm = self._algorithm
            rate = algorithm.optimizer.learning_rate(algorithm.scheduled(steps)) if algorithm else logged_rate
            self.optimizer.learning_rate = self._shown_rate = float(np.float32(rate or 0.0))
            self.optimizer.iterations.assign(updates)

    def changed_rate(self) -> float | None:
        """Returns the learning rate that a Keras callback has set on `model.optimizer`, or None if none has set one."""
        rate = self.current if self._is_spare else self._shown_rate
        return None if rate == self._shown_rate else rate

    def hold(self, rate: float | None = None) -> None:
        """Makes the algorithm keep one learning rate, in place of its schedule: `rate`, or else the present one."""
        if self._algorithm:
            rate = self._shown_rate if rate is None else rate
            constant = Schedule(start=rate, end=rate)
            self._algorithm.settings = self._algorithm.settings.model_copy(update={"learning_rate": constant})
            self.optimizer.learning_rate = self._shown_rate = float(np.float32(rate))


def _optimizers_of(learner: Learner) -> list[keras.optimizers.Optimizer]:
    """Returns the Keras optimizers that a `Chief` tracks, or else those with which its models were compiled."""
    objects = list(learner.tracked.values())
    objects += [part for one in objects if is_object_graph(one) for part in parts_with_state(one).values()]
    compiled = [getattr(network.model, "optimizer", None) for network in learner.networks.values()]
    found = ([one for one in group if isinstance(one, keras.optimizers.Optimizer)] for group in (objects, compiled))
    return list(dict.fromkeys(next(filter(None, found), [])))


def _obstacle_to_a_new_rate(algorithms: Sequence[Algorithm]) -> str | None:
    if len(algorithms) > 1:
        return "the run trains several policies, each at its own rate; set algorithm.learning_rate instead"
    settings = algorithms[0].settings
    optimizer = getattr(algorithms[0], "optimizer", None)
    if not (isinstance(settings, BuiltInSettings) and isinstance(optimizer, Optimizer)):
        return "an algorithm of your own sets its own learning rate; give its optimizer a schedule instead"
    rate = settings.learning_rate
    is_users_schedule = rate and rate.start != rate.end and rate != type(settings).model_fields["learning_rate"].default
    if is_users_schedule or not optimizer.has_one_plain_rate:
        return "the learning rate already follows a schedule, or is one of several; set it to one number"
    return None
