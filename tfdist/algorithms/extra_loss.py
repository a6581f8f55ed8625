"""Checks and runs `algorithm.extra_loss`, the user's function whose terms are added to the policy's loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tfdist.config.algorithms import BuiltInSettings
from tfdist.config.values import import_object
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.experience import Experience, Nest, unflatten
from tfdist.policy import inspection
from tfdist.policy.keras_backend import keras
from tfdist.policy.network import Network
from tfdist.policy.tracing import experience_specs
from tfdist.policy.user_models import with_autograph

_KEY = "algorithm.extra_loss"


class _FrozenVariables(keras.StatelessScope):
    """A Keras scope that records which non-trainable Keras variables are read inside it.

    The record is needed because TensorFlow reports such variables as trainable.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if not variable.trainable:
            self.ids.add(id(variable._value))
        return super().get_current_value(variable)


class ExtraLoss:
    """The user's extra loss function, checked and ready to trace. The object is false if the setting is unset."""

    def __init__(self, settings: BuiltInSettings, network: Network, steps: int, columns: int | None) -> None:
        """Loads the user's loss function, and traces it on a `[steps, columns]` minibatch to find mistakes early."""
        self._function = _load(settings.extra_loss)
        self._network = network
        self.names: list[str] = []
        """The metric name of each term of the extra loss."""
        if self._function is not None:
            graph = self._trace(steps, columns)
            own = {id(inspection.tensorflow_variable(variable)) for variable in network.variables}
            outside = [variable for variable in graph.variables if id(variable) not in own]
            if settings.needs_workers:
                _require_portable(graph, outside, settings.name)
            if trainable := [variable for variable in outside if variable.trainable]:
                self._refuse_untrained(trainable, steps, columns)

    def __bool__(self) -> bool:
        return self._function is not None

    def __call__(self, batch: Experience, outputs: dict[str, Nest] | None) -> dict[str, tf.Tensor]:
        """Calls the user's function, and returns each of its terms under a metric name such as `loss/extra`."""
        if self._function is None or outputs is None:
            return {}
        try:
            found = with_autograph(self._function)(batch, dict(outputs))
        except Exception as error:
            shapes = tf.nest.map_structure(lambda output: str(output.shape), outputs)
            raise ConfigError(
                f"{_KEY}: it failed while it was traced. It takes (batch, outputs), which hold tensors, so use only "
                f"TensorFlow or Keras ops. batch.rewards has shape {batch.rewards.shape}, and outputs is {shapes}.\n"
                f"{type(error).__name__}: {error}"
            ) from error
        terms = found if isinstance(found, Mapping) else {"extra": found}
        if not terms:
            raise ConfigError(f"{_KEY}: it returned an empty dict; return a number, or a dict of numbers")
        return {f"loss/{name}": _one_number(f"loss/{name}", term) for name, term in terms.items()}

    def _trace(self, steps: int, columns: int | None) -> tf.types.experimental.ConcreteFunction:
        network = self._network
        template, specs = experience_specs(network, steps, columns)
        without_gradient: list[str] = []

        def call(*arrays: tf.Tensor) -> None:
            batch = unflatten(template, arrays)
            terms = self(batch, network.unroll(batch, named=True).named)
            self.names = list(terms)
            without_gradient[:] = [name for name, term in terms.items() if not inspection.reads_a_variable(term)]

        graph = tf.function(call, autograph=False).get_concrete_function(*specs)
        if without_gradient:
            network.warn(
                f"{_KEY}: {', '.join(without_gradient)} does not depend on the model, so it is logged but trains "
                "nothing. Compute it from `outputs`."
            )
        return graph

    def _refuse_untrained(self, outside: list[tf.Variable], steps: int, columns: int | None) -> None:
        """Raises ConfigError if the extra loss has a gradient for a trainable variable that is outside the model."""
        template, specs = experience_specs(self._network, steps, columns)
        untrained: list[str] = []

        def find_untrained(*arrays: tf.Tensor) -> None:
            batch = unflatten(template, arrays)
            outputs = self._network.unroll(batch, named=True).named
            with _FrozenVariables() as frozen, tf.GradientTape() as tape:
                terms = self(batch, outputs)
            for variable, gradient in zip(outside, tape.gradient(terms, outside), strict=True):
                if gradient is not None and id(variable) not in frozen.ids:
                    untrained.append(variable.name)

        tf.function(find_untrained, autograph=False).get_concrete_function(*specs)
        if untrained:
            raise ConfigError(
                f"{_KEY}: it uses trainable variables outside the model, which would be neither trained nor saved: "
                f"{', '.join(untrained):.200}. To train them, make them a head of the model. To keep them fixed, set "
                "trainable=False, or put tf.stop_gradient round what they compute."
            )

    def require_finite(self, metrics: Mapping[str, tf.Tensor | float]) -> None:
        """Raises TfdistError if an extra loss term in `metrics` is NaN or infinite while the weights are finite.

        If the weights are not finite either, the chief undoes the update, and its error names the same terms.
        """
        bad = [name for name in self.names if not np.isfinite(metrics.get(name, 0.0))]
        if bad and not self._network.snapshot("", 0).non_finite():
            raise not_finite(bad)


def _require_portable(
    graph: tf.types.experimental.ConcreteFunction, outside: list[tf.Variable], algorithm: str
) -> None:
    """Raises ConfigError if workers could not run `graph`, the user's traced loss.

    `outside` lists the variables that the loss uses and that are not part of the model.
    """
    graph_def = graph.graph.as_graph_def()
    if outside:
        cause = f"uses {outside[0].name}, which is not in the model"
    elif inspection.calls_python(graph_def):
        cause = "calls back into Python"
    elif inspection.writes_a_variable(graph_def):
        cause = "changes a variable"
    else:
        return
    raise ConfigError(
        f"{_KEY}: it {cause}, but {algorithm} computes the loss on workers, which get only a graph and the model's "
        "variables. Change that, or use ppo or impala."
    )


def not_finite(names: list[str]) -> TfdistError:
    return TfdistError(
        f"{_KEY}: {', '.join(names)} is NaN or infinite, so this update was not saved. Check it for a division by 0, "
        "or the log or root of a number that is not positive."
    )


def _load(source: str | Callable[..., object] | None) -> Callable[..., object] | None:
    if not isinstance(source, str):
        return source
    try:
        function = import_object(source)
    except ImportError as error:
        raise ConfigError(f"{_KEY}: cannot import {source}: {error}") from error
    if not callable(function):
        raise ConfigError(f"{_KEY}: {source} is {function!r:.100}; name a function of (batch, outputs)")
    return function


def _one_number(name: str, term: object) -> tf.Tensor:
    if not (tf.is_tensor(term) or isinstance(term, int | float | np.number | np.ndarray)):
        raise ConfigError(f"{_KEY}: it must return a number or a dict of numbers, but {name} is {term!r:.100}")
    tensor = tf.convert_to_tensor(term)
    if tensor.shape.rank not in (0, None):
        raise ConfigError(f"{_KEY}: {name} must be one number, but has shape {tensor.shape}; use tf.reduce_mean")
    return tf.cast(tf.ensure_shape(tensor, []), tf.float32)
