"""The chief's working copy of the policy: a model, the parts that it lacks, and how it acts."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.config.sections import ModelSettings
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.experience import Experience, Nest, as_one_column
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Leaf
from tfdist.policy import inspection, user_models, user_outputs
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.distributions import Distribution, centre_and_radius, noise_for
from tfdist.policy.inputs import plan_inputs
from tfdist.policy.keras_backend import as_without_gpu, keras, require_tensorflow_backend
from tfdist.policy.models import DefaultModel, Head, Memory, Style, ValueModel
from tfdist.policy.normalizer import ObservationNormalizer
from tfdist.policy.program import Noise
from tfdist.policy.quick_calls import call_quickly
from tfdist.policy.strategies import scope_of
from tfdist.policy.user_models import Variable

__all__ = ["Blueprint", "Network", "Outputs"]


class Outputs(NamedTuple):
    parameters: list[dict[str, tf.Tensor]]
    """For each leaf of the action space: `logits`, `q_values`, or `mean` and `log_std`, with flat last axes."""
    value: tf.Tensor | None
    state: tf.Tensor | None
    named: dict[str, Nest] | None = None
    """If asked for, every output by its name, with the model's extra heads."""


class Parts(NamedTuple):
    """How a network is put together, for code that stores it or rebuilds it as one Keras model."""

    head: Head
    needs_value: bool
    call_model: user_models.ModelCaller
    log_stds: dict[str, tf.Variable]
    """Those that tfdist added, by the name of the action leaf."""
    value_model: ValueModel | None
    probability_leaves: set[str]
    """The action leaves for which the model returns probabilities instead of logits."""


class Network:
    """Acts by sampling from the model's distribution. A subclass may act otherwise, by `noise` and `act`."""

    default_hidden: tuple[int, ...] = (64, 64)
    default_activation = "tanh"
    orthogonal = True
    batch_norm = False

    def __init__(self, blueprint: Blueprint, *, head: Head = "policy", value: bool = False) -> None:
        self.spaces, self._head, self._needs_value = blueprint.spaces, head, value
        settings, layout = blueprint.model_settings, blueprint.spaces.observation
        self.is_default = isinstance(blueprint.model, ModelSettings)
        self.inputs = plan_inputs(layout, blueprint.revision, blueprint.normalize_observations)
        self.has_images = any(given.is_image for given in self.inputs)
        hidden = (() if self.has_images else self.default_hidden) if settings.hidden is None else settings.hidden
        generator = np.random.default_rng(blueprint.seed)
        activation = settings.activation or self.default_activation
        self.style = Style(hidden, activation, generator, self.orthogonal, self.batch_norm)
        self._log_stds: dict[str, tf.Variable] = {}
        self._value_model: ValueModel | None = None
        self.q_scale: tf.Variable | None = None
        """What the default network's Q-values are multiplied by, so that it learns numbers of one size in any env."""
        self.warnings: list[str] = []
        """For the user. The chief prints and clears it at the start, and after each update."""
        self._probabilities: set[str] = set()  # the leaves whose output is not yet logits
        with user_models.seeded_globals(blueprint.seed), warnings.catch_warnings(), as_without_gpu():
            warnings.filterwarnings("ignore", message="`build\\(\\)` was called on layer")
            if self.is_default:
                require_tensorflow_backend()
                memory = Memory(settings.memory, settings.memory_size, self.style) if settings.memory else None
                self.model = DefaultModel(self.inputs, self.spaces.action, self.style, head, value, memory)
                if head in ("q_values", "dueling") and blueprint.revision >= 3:
                    self.q_scale = tf.Variable(1.0, trainable=False, name="q_scale")
            else:
                self.model = user_models.make_model(blueprint.model, self.spaces)
                if value or isinstance(self.model, keras.Layer):
                    require_tensorflow_backend()
            self._call = user_models.ModelCaller(self.model, layout.space)
            self.state_size: int = self._call.state_size
            with scope_of(self.model):
                outputs = self._build_model()
                self._add_normalizer(blueprint)
                self._add_missing_parts(outputs, blueprint)
        user_models.refuse_bfloat16_variables(self.variables)

    def example(self) -> tuple[Nest, tf.Tensor | None]:
        """A batch of two blank observations, and their state."""
        observations = self.spaces.observation.nest([tf.constant(spec.zeros(2)) for spec in self.spaces.frame_specs])
        return observations, tf.zeros([2, self.state_size]) if self.state_size else None

    def _build_model(self) -> Nest:
        """Makes the model's variables, notes what its graph shows, and returns its outputs for the example."""
        observations, state = self.example()
        leaves = self.spaces.action.leaves

        def note_probabilities(observations: Nest, state: tf.Tensor | None) -> None:
            outputs = self._call(observations, state, False)
            for leaf in leaves:
                if not isinstance(leaf.space, Box) and self._head == "policy":
                    squash = "Softmax" if leaf.choices else "Sigmoid"
                    if inspection.last_op(self._main_output(outputs, leaf)) == squash:
                        self._probabilities.add(leaf.name)

        try:
            outputs = self._call(observations, state, False)  # eagerly, which builds the variables
            traced = tf.function(note_probabilities, autograph=False).get_concrete_function(observations, state)
        except TfdistError:
            raise
        except Exception as error:
            raise user_models.untraceable(self.model, error) from error
        global_float16 = keras.config.dtype_policy().compute_dtype == "float16"  # which the added parts follow
        self.uses_float16 = global_float16 or inspection.computes_in_float16(traced.graph.as_graph_def())
        return outputs

    def _add_normalizer(self, blueprint: Blueprint) -> None:
        layout, enabled = self.spaces.observation, blueprint.normalize_observations
        if enabled and not self.is_default:
            indices = inspection.leaves_read_as_integers(lambda x: self._call(x, self.example()[1], False), layout)
            self.inputs = plan_inputs(layout, blueprint.revision, enabled, indices)
        rescales = not self.is_default and inspection.rescales_its_input(self.model)
        self.normalizer = ObservationNormalizer(layout, self.inputs, blueprint.revision, self._warn, rescales)
        if enabled and not self.normalizer.variables and not self.is_default:
            self._warn(
                "algorithm.normalize_observations has no effect, because no part of the observation can be "
                "normalised: choices, flags, large uint8 images and integers that are read as indices stay as they are."
            )
        elif self.normalizer.variables and user_models.is_model(blueprint.model):
            self._warn(
                "model: algorithm.normalize_observations keeps its statistics outside your model, so your instance "
                "alone will act differently on raw observations. tfdist.load_model(directory, model=...) gives a "
                "Keras model with them inside. result.policy and `tfdist export` hold them too."
            )

    def _warn(self, warning: str) -> None:
        self.warnings.append(warning)

    def _add_missing_parts(self, outputs: Nest, blueprint: Blueprint) -> None:
        leaves, initial_log_std = self.spaces.action.leaves, blueprint.model_settings.initial_log_std
        for index, leaf in enumerate(leaves):
            if isinstance(leaf.space, Box) and user_outputs.find_output(outputs, leaf, "log_std", False) is None:
                scale = np.log(centre_and_radius(leaf)[1]) if self._head == "policy" else np.zeros(leaf.size)
                self._log_stds[leaf.name] = tf.Variable(
                    scale + initial_log_std, dtype=tf.float32, name=f"log_std_{index}"
                )
        if self._needs_value and not (isinstance(outputs, dict) and "value" in outputs):
            self._value_model = ValueModel(self.inputs, self.style, "value")
        added = ["log_std"] * bool(self._log_stds) + ["value"] * bool(self._value_model)
        if added and not blueprint.reads_extra_outputs and (unread := user_outputs.unread_outputs(outputs, leaves)):
            self.warnings.append(
                f"model: nothing reads its output {', '.join(map(repr, unread))}, and tfdist adds its own "
                f"{' and '.join(map(repr, added))}. If that is what the output is, rename it."
            )
        self(*self.example())

    @property
    def trainable_variables(self) -> list[Variable]:
        added = self._value_model.trainable_variables if self._value_model else []
        return [*self.model.trainable_variables, *self._log_stds.values(), *added]

    @property
    def variables(self) -> list[Variable]:
        """All that a snapshot holds, in its order."""
        added = self._value_model.variables if self._value_model else []
        scales = [] if self.q_scale is None else [self.q_scale]
        return [*self.model.variables, *self._log_stds.values(), *added, *self.normalizer.variables, *scales]

    @property
    def parts(self) -> Parts:
        return Parts(self._head, self._needs_value, self._call, self._log_stds, self._value_model, self._probabilities)

    def snapshot(self, session: str, version: int) -> Snapshot:
        names, read = self._reader
        return Snapshot.pack(session, version, names, [np.asarray(value) for value in call_quickly(read)])

    @cached_property
    def _reader(self) -> tuple[list[str], tf.types.experimental.ConcreteFunction]:
        """One call reads every variable, several times quicker than one call each."""
        variables = self.variables
        read = tf.function(lambda: [tf.convert_to_tensor(variable) for variable in variables], autograph=False)
        return [getattr(variable, "path", variable.name) for variable in variables], read.get_concrete_function()

    def __call__(
        self, observations: Nest, state: tf.Tensor | None = None, training: bool = False, named: bool = False
    ) -> Outputs:
        """Runs the model on raw observations with any leading dimensions, one step each."""
        layout = self.spaces.observation
        specs = self.spaces.frame_specs
        arrays = [tf.cast(array, spec.dtype) for array, spec in zip(layout.flatten(observations), specs, strict=False)]
        rank = arrays[0].shape.rank - len(specs[0].shape)
        if rank == 1:
            return self._forward(layout.nest(arrays), state, training, named)
        leading = tf.shape(arrays[0])[:rank]
        flat = [tf.reshape(array, [-1, *spec.shape]) for array, spec in zip(arrays, specs, strict=False)]
        outputs = self._forward(
            layout.nest(flat), None if state is None else tf.reshape(state, [-1, self.state_size]), training, named
        )
        return tf.nest.map_structure(lambda x: None if x is None else _with_leading(x, leading), outputs)

    def unroll(self, batch: Experience, training: bool = False, named: bool = False) -> Outputs:
        """Runs the model along a time-major batch. `state` is what follows each step, before any reset."""
        if not self.state_size:
            return self(batch.observations, training=training, named=named)
        layout = self.spaces.observation
        arrays = [tf.convert_to_tensor(array) for array in layout.flatten(batch.observations)]
        going = 1 - tf.cast(tf.logical_or(batch.terminated, batch.truncated), tf.float32)[..., None]

        def step(state: tf.Tensor | None, row: Sequence[tf.Tensor]) -> list[Nest]:
            outputs = self(layout.nest(row), state, training, named)
            value, penalty = ([] if x is None else [x] for x in (outputs.value, user_models.total_loss(self.model)))
            return [outputs.parameters, value, outputs.state, penalty, outputs.named or {}]

        first = step(tf.convert_to_tensor(batch.initial_state), [array[0] for array in arrays])
        steps = tf.nest.map_structure(lambda x: x[None], first)
        if arrays[0].shape[0] != 1:
            rest = tf.scan(
                lambda last, x: step(last[2] * x[1], x[0]), ([array[1:] for array in arrays], going[:-1]), first
            )
            steps = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), steps, rest)
        if steps[3]:
            user_models.set_total_loss(self.model, tf.reduce_mean(steps[3][0]))
        return Outputs(steps[0], steps[1][0] if steps[1] else None, steps[2], steps[4] or None)

    def along(self, experience: Experience, training: bool = False) -> Outputs:
        """`unroll`, for a batch or for one episode, which has no axis of columns."""
        if not self.state_size or len(experience.rewards.shape) == 2:
            return self.unroll(experience, training)
        outputs = self.unroll(as_one_column(experience, tf.expand_dims), training)
        return tf.nest.map_structure(lambda x: None if x is None else x[:, 0], outputs)

    def _forward(self, observations: Nest, state: tf.Tensor | None, training: bool, named: bool = False) -> Outputs:
        observations = self.normalizer(observations)
        outputs = self._call(observations, state, training)
        parameters = [self._parameters(outputs, leaf) for leaf in self.spaces.action.leaves]
        value = None
        if self._value_model:
            value = self._value_model(observations, extra=state)
        elif isinstance(outputs, dict) and "value" in outputs:
            value = _as_rows(outputs["value"], "value", 1)[:, 0]
        if self.state_size:
            if not (isinstance(outputs, dict) and "state" in outputs):
                raise ConfigError("model: it takes `state`, so it must return a dict that holds the next `state`")
            state = _as_rows(outputs["state"], "state", self.state_size)
        if not named:
            return Outputs(parameters, value, state)
        rows = self.spaces.observation.flatten(observations)[0]
        by_name = user_outputs.name_outputs(outputs, self.spaces.action.leaves, parameters, rows)
        by_name |= {key: tensor for key, tensor in (("value", value), ("state", state)) if tensor is not None}
        return Outputs(parameters, value, state, by_name)

    def _main_output(self, outputs: Nest, leaf: Leaf) -> tf.Tensor:
        key = user_outputs.main_key(leaf, self._head in ("q_values", "dueling"))
        found = user_outputs.find_output(outputs, leaf, key, True)
        if found is None:
            got = tf.nest.map_structure(lambda x: f"tensor {list(x.shape[1:])}" if tf.is_tensor(x) else x, outputs)
            raise ConfigError(
                f"model: it returns {got}, but {leaf.name} needs {key!r} of {sum(leaf.choices) or leaf.size} numbers. "
                f"Return one tensor, or a dict such as {{{key!r}: ..., 'value': ...}}; nest the {key} as the action "
                "space is nested."
            )
        return found

    def _parameters(self, outputs: Nest, leaf: Leaf) -> dict[str, tf.Tensor]:
        key = user_outputs.main_key(leaf, self._head in ("q_values", "dueling"))
        main = _as_rows(self._main_output(outputs, leaf), f"{key} of {leaf.name}", sum(leaf.choices) or leaf.size)
        if leaf.name in self._probabilities:
            log = tf.math.log(tf.maximum(main, 1e-30))
            main = log if leaf.choices else log - tf.math.log(tf.maximum(1 - main, 1e-30))
        if key != "mean":
            return {key: main if self.q_scale is None else main * self.q_scale}
        log_std = self._log_stds.get(leaf.name)
        if log_std is None:
            log_std = tf.convert_to_tensor(user_outputs.find_output(outputs, leaf, "log_std", False))
            if log_std.shape.rank == len(leaf.shape) + 1:
                log_std = tf.reshape(log_std, [-1, int(np.prod(log_std.shape[1:]))])
            else:
                log_std = tf.reshape(log_std, [-1])  # one for all observations
        return {"mean": main, "log_std": tf.cast(log_std, tf.float32) + tf.zeros_like(main)}

    def distribution(self, outputs: Outputs, masks: tf.Tensor | None = None) -> Distribution:
        return Distribution(self.spaces.action, outputs.parameters, masks)

    def penalty(self) -> tf.Tensor | float:
        """The model's regularisation losses, after a call. Those of a recurrent model are the mean over its steps."""
        total = user_models.total_loss(self.model)
        return 0.0 if total is None else total

    @property
    def noise(self) -> Noise:
        return noise_for(self.spaces.action)

    def act(self, outputs: Outputs, masks: tf.Tensor | None, noise: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        """An action for each leaf, and their joint log-probability. Zero noise must give the greedy action."""
        distribution = self.distribution(outputs, masks)
        actions = distribution._sample(noise)
        return actions, distribution.log_prob(self.spaces.action.nest(actions))


def _with_leading(tensor: tf.Tensor, leading: tf.Tensor) -> tf.Tensor:
    """Reshapes its first axis into the dimensions `leading`."""
    rest = tensor.shape[1:]
    sizes = tf.constant(list(rest), tf.int32) if rest.is_fully_defined() else tf.shape(tensor)[1:]
    return tf.reshape(tensor, tf.concat([leading, sizes], 0))


def _as_rows(tensor: tf.Tensor, name: str, width: int) -> tf.Tensor:
    found = tensor.shape[1:].num_elements()
    if found not in (width, None) or tensor.shape.rank == 0:
        raise ConfigError(
            f"model: the {name} should have {width} numbers for each observation, but has shape "
            f"{tuple(tensor.shape[1:])}. Change the size of that output layer."
        )
    return tf.cast(tf.reshape(tensor, [-1, width]), tf.float32)
