"""Builds the network that the chief trains: a model, the observation normaliser, and the parts that the model lacks."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box, Discrete

from tfdist.config.sections import ModelSettings
from tfdist.core.critic_only import without_parts
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.experience import Experience, Nest, as_one_column
from tfdist.core.formats import LAST_PLAIN_Q_REVISION
from tfdist.core.snapshot import ADDED_VALUE, Snapshot
from tfdist.core.spaces import Layout, Leaf, Spaces, centre_and_radius
from tfdist.policy import inspection, user_models
from tfdist.policy.blueprint import Blueprint, plan_inputs
from tfdist.policy.choices import ChoiceTable
from tfdist.policy.critic_inputs import CriticInputs
from tfdist.policy.distributions import Distribution, noise_for
from tfdist.policy.keras_backend import as_without_gpu, keras, require_tensorflow_backend
from tfdist.policy.models import DefaultModel, Memory, Style, ValueModel, group_by_name
from tfdist.policy.normalizer import ObservationNormalizer
from tfdist.policy.program import Q_HEADS, Architecture, Head, Noise
from tfdist.policy.quick_calls import call_quickly
from tfdist.policy.set_layers import forbid_padding
from tfdist.policy.sharding import split_rows
from tfdist.policy.symbolic import functional_model, ops_for
from tfdist.policy.user_models import Variable

_LAST_UNSCALED_Q_REVISION = 2
"""The last network revision whose default Q-network has no `q_scale`."""


class Outputs(NamedTuple):
    """The results of running a network on a batch of observations."""

    parameters: list[dict[str, tf.Tensor]]
    """A dict for each part of the action, with `logits`, `q_values`, or `mean` and `log_std`. The last axis is flat."""
    value: tf.Tensor | None
    state: tf.Tensor | None
    named: dict[str, Nest] | None = None
    """Holds every output by name, including the model's extra outputs, if the network was called with `named=True`."""


class _ScanStep(NamedTuple):
    """The outputs of one step of a recurrent network. `tf.scan` cannot carry None, so a missing tensor is `[]`."""

    parameters: list[dict[str, tf.Tensor]]
    value: list[tf.Tensor]
    state: tf.Tensor
    penalty: list[tf.Tensor]
    named: dict[str, Nest]


class Network:
    """A trainable policy: the default model or a user's, with a normaliser and any missing value head or `log_std`.

    A network samples its actions from the model's distribution. To act in another way, override `noise` and `act`.
    """

    default_hidden: tuple[int, ...] = (64, 64)
    default_activation = "tanh"
    orthogonal = True
    batch_norm = False

    def __init__(self, blueprint: Blueprint, *, head: Head = "policy", value: bool = False) -> None:
        """Builds the network and its variables. With `value`, the network also estimates each observation's value."""
        settings = blueprint.model_settings
        self.info_keys = blueprint.info_keys
        self.critic_only = blueprint.critic_only
        self.env_spaces = blueprint.spaces
        self.spaces = without_parts(blueprint.spaces, blueprint.critic_only)
        """The spaces of the policy, which lack the parts of the env's observation that only critics see."""
        layout = self.spaces.observation
        self.head = head
        self.output_layout = self.spaces.action
        """The structure of the model's action outputs: that of the action space, or one flat row for Q-values."""
        if head in Q_HEADS:
            self._lay_out_q_values(None)
        self.is_default = isinstance(blueprint.model, ModelSettings)
        self.inputs = plan_inputs(layout, blueprint.revision, blueprint.normalize_observations)
        self.has_images = any(plan.is_image for plan in self.inputs)
        hidden = (() if self.has_images else self.default_hidden) if settings.hidden is None else settings.hidden
        generator = np.random.default_rng(blueprint.seed)
        activation = settings.activation or self.default_activation
        layer_norm = head in Q_HEADS and blueprint.revision > LAST_PLAIN_Q_REVISION
        self.style = Style(hidden, activation, generator, self.orthogonal, self.batch_norm, layer_norm)
        self.q_scale: tf.Variable | None = None
        """A factor on the default model's Q-values, so that the model's raw outputs have a similar size in any env."""
        self.warn = cache(blueprint.warn)
        """Shows the user a warning about this network, unless it has been shown before."""
        self._needs_value = value
        self._value_model: ValueModel | None = None
        self._value_normalizers: list[ObservationNormalizer] = []
        self._log_stds: dict[str, tf.Variable] = {}  # by the name of the action leaf
        self._probability_leaves: set[str] = set()  # for these, the model returns probabilities instead of logits
        with user_models.seeded_globals(blueprint.seed), warnings.catch_warnings(), as_without_gpu():
            warnings.filterwarnings("ignore", message="`build\\(\\)` was called on layer")
            self.model = self._make_model(blueprint)
            self._call = user_models.ModelCaller(self.model, layout.space)
            self.state_size: int = self._call.state_size
            with user_models.scope_of(self.model):
                outputs = self._build_model()
                if head in Q_HEADS and not self.is_default:
                    self._follow_own_q_values(outputs)
                self._add_normalizer(blueprint)
                self._add_missing_parts(outputs, blueprint)
        user_models.refuse_bfloat16_variables(self.variables)

    def _lay_out_q_values(self, width: int | None) -> None:
        self.choices = ChoiceTable(self.spaces.action, width)
        if not isinstance(self.spaces.action.space, Discrete):
            self.output_layout = Layout(Discrete(self.choices.width), "action")

    def _follow_own_q_values(self, outputs: Nest) -> None:
        """Decides from their count whether a user's Q-values are one per whole action, or per value of each element."""
        width = self._main_output(outputs, self.output_layout.leaves[0]).shape[1:].num_elements()
        table = self.choices
        if width not in (table.combinations, table.options) and len(table.counts) > 1:
            raise ConfigError(
                f"model: it gives {width} q_values. Give one for each of the {table.options:,} options of the action's "
                f"choices, or to learn choices that depend on each other, for all {table.combinations:,} combinations."
            )
        self._lay_out_q_values(width if len(table.counts) > 1 else None)

    def example(self) -> tuple[Nest, tf.Tensor | None]:
        """Returns a batch of two all-zero observations, and a zero state for them if the model is recurrent."""
        observations = self.spaces.observation.nest([tf.constant(spec.zeros(2)) for spec in self.spaces.frame_specs])
        return observations, tf.zeros([2, self.state_size]) if self.state_size else None

    def _make_model(self, blueprint: Blueprint) -> user_models.Model:
        if not self.is_default:
            model = user_models.make_model(blueprint.model, self.spaces)
            if self._needs_value or isinstance(model, keras.Layer):
                require_tensorflow_backend()
            return model
        require_tensorflow_backend()
        if self.head in Q_HEADS and blueprint.revision > _LAST_UNSCALED_Q_REVISION:
            self.q_scale = tf.Variable(1.0, trainable=False, name="q_scale")
        settings = blueprint.model_settings
        memory = Memory(settings.memory, settings.memory_size, self.style) if settings.memory else None
        spaces = self.spaces
        if self.output_layout is not spaces.action:
            spaces = Spaces(spaces.observation.space, self.output_layout.space)
        membership = self.choices.membership if self.head in Q_HEADS and self.choices.is_joint else None
        return DefaultModel(self.inputs, spaces, self.style, self.head, self._needs_value, memory, membership)

    def _build_model(self) -> Nest:
        """Creates the model's variables by calling it on `example()`, and returns the outputs of that call.

        A trace of the model then shows which outputs are probabilities, and whether it computes in float16.
        """
        observations, state = self.example()
        leaves = self.output_layout.leaves

        def note_probabilities(observations: Nest, state: tf.Tensor | None) -> None:
            outputs = self._call(observations, state, False)
            for leaf in leaves:
                if not isinstance(leaf.space, Box) and self.head == "policy":
                    squash = "Softmax" if leaf.choices else "Sigmoid"
                    if inspection.last_op(self._main_output(outputs, leaf)) == squash:
                        self._probability_leaves.add(leaf.name)

        try:
            outputs = self._call(observations, state, False)  # eagerly, which builds the variables
            traced = tf.function(note_probabilities, autograph=False).get_concrete_function(observations, state)
        except TfdistError:
            raise
        except Exception as error:
            raise user_models.tracing_error(self.model, error) from error
        global_float16 = keras.config.dtype_policy().compute_dtype == "float16"  # which the added parts follow
        self.uses_float16 = global_float16 or inspection.computes_in_float16(traced.graph.as_graph_def())
        return outputs

    def _add_normalizer(self, blueprint: Blueprint) -> None:
        layout = self.spaces.observation
        enabled = blueprint.normalize_observations
        if enabled and not self.is_default:
            indices = inspection.leaves_read_as_integers(lambda x: self._call(x, self.example()[1], False), layout)
            self.inputs = plan_inputs(layout, blueprint.revision, enabled, indices)
        rescales = not self.is_default and inspection.rescales_its_input(self.model)
        self.normalizer = ObservationNormalizer(layout, self.inputs, blueprint.revision, self.warn, rescales)
        if enabled and not self.normalizer.variables and not self.is_default:
            self.warn(
                "algorithm.normalize_observations has no effect, because no part of the observation can be "
                "normalised: choices, flags, large uint8 images and integers that are read as indices stay as they are."
            )
        elif self.normalizer.variables and user_models.is_model(blueprint.model):
            self.warn(
                "model: algorithm.normalize_observations keeps its statistics outside your model, so your instance "
                "alone will act differently on raw observations. tfdist.load_model(directory, model=...) gives a "
                "Keras model with them inside. result.policy and `tfdist export` hold them too."
            )

    def _add_missing_parts(self, outputs: Nest, blueprint: Blueprint) -> None:
        """Adds a `log_std` for each Box action, and a value model, where the model's outputs lack them."""
        leaves = self.output_layout.leaves
        initial_log_std = blueprint.model_settings.initial_log_std
        for index, leaf in enumerate(leaves):
            if isinstance(leaf.space, Box) and user_models.find_output(outputs, leaf, "log_std") is None:
                scale = np.log(centre_and_radius(leaf)[1]) if self.head == "policy" else np.zeros(leaf.size)
                self._log_stds[leaf.name] = tf.Variable(
                    scale + initial_log_std, dtype=tf.float32, name=f"log_std_{index}"
                )
        if self._needs_value and user_models.find_value(outputs, leaves) is None:
            of_policy = replace(blueprint, spaces=self.spaces, critic_only=())
            inputs = CriticInputs(of_policy, self.inputs, self.normalizer, ADDED_VALUE)
            self._value_model = ValueModel(inputs.plans, self.style, ADDED_VALUE)
            self._value_normalizers = inputs.own_normalizers
        added = ["log_std"] * bool(self._log_stds) + ["value"] * bool(self._value_model)
        if added and not blueprint.reads_extra_outputs and (unread := user_models.unread_outputs(outputs, leaves)):
            self.warn(
                f"model: nothing reads its output {', '.join(map(repr, unread))}, and tfdist adds its own "
                f"{' and '.join(map(repr, added))}. If that is what the output is, rename it."
            )
        self(*self.example())

    @property
    def critic_style(self) -> Style:
        """The style of a separate critic. It has hidden layers even if the policy has none, as after a CNN."""
        return replace(self.style, hidden=self.style.hidden or self.default_hidden)

    @property
    def normalizers(self) -> list[ObservationNormalizer]:
        """Returns each normaliser that must see the training observations. The policy's own comes last."""
        return [*self._value_normalizers, self.normalizer]

    @property
    def trainable_variables(self) -> list[Variable]:
        added = self._value_model.trainable_variables if self._value_model else []
        return [*self.model.trainable_variables, *self._log_stds.values(), *added]

    @property
    def variables(self) -> list[Variable]:
        """Returns every variable of the network, in the order in which a snapshot stores them."""
        added = self._value_model.variables if self._value_model else []
        scales = [] if self.q_scale is None else [self.q_scale]
        statistics = [variable for one in (*self._value_normalizers, self.normalizer) for variable in one.variables]
        return [*self.model.variables, *self._log_stds.values(), *added, *statistics, *scales]

    @property
    def architecture(self) -> Architecture:
        """Returns the description from which `RebuiltNetwork` builds a network with the same variables."""
        memory = self.model.memory if self.is_default else None
        return Architecture(
            head=self.head,
            needs_value=self._needs_value,
            is_default=self.is_default,
            hidden=tuple(self.style.hidden),
            activation=self.style.activation,
            memory=memory.kind if memory else None,
            memory_size=memory.units if memory else 0,
            normalizes=bool(self.normalizer.variables),
            revision=self.normalizer.revision,
            batch_norm=self.style.batch_norm,
        )

    def snapshot(self, session: str, version: int) -> Snapshot:
        names, read = self._reader
        return Snapshot.pack(session, version, names, [np.asarray(value) for value in call_quickly(read)])

    @cached_property
    def _reader(self) -> tuple[list[str], tf.types.experimental.ConcreteFunction]:
        """Returns the variables' names, and one function that reads them all, which is quicker than a call for each."""
        variables = self.variables
        read = tf.function(lambda: [tf.convert_to_tensor(variable) for variable in variables], autograph=False)
        return [getattr(variable, "path", variable.name) for variable in variables], read.get_concrete_function()

    def __call__(
        self, observations: Nest, state: tf.Tensor | None = None, training: bool = False, named: bool = False
    ) -> Outputs:
        """Runs the network for one step on raw observations, which may have any leading dimensions."""
        layout = self.spaces.observation
        specs = self.spaces.frame_specs
        arrays = [tf.cast(array, spec.dtype) for array, spec in zip(layout.flatten(observations), specs, strict=False)]
        rank = arrays[0].shape.rank - len(specs[0].shape)

        def forward(inputs: tuple[list[tf.Tensor], tf.Tensor | None]) -> Outputs:
            return self._forward(layout.nest(inputs[0]), inputs[1], training, named)

        if rank == 1:
            return split_rows(forward, (arrays, state))
        leading = tf.shape(arrays[0])[:rank]
        flat = [tf.reshape(array, [-1, *spec.shape]) for array, spec in zip(arrays, specs, strict=False)]
        outputs = split_rows(forward, (flat, None if state is None else tf.reshape(state, [-1, self.state_size])))
        return tf.nest.map_structure(lambda x: None if x is None else _with_leading(x, leading), outputs)

    def unroll(self, batch: Experience, training: bool = False, named: bool = False) -> Outputs:
        """Runs the network over a time-major batch, and carries a recurrent state from each step to the next.

        The returned `state` is the state after each step, before the end of an episode resets it.
        """
        if not self.state_size:
            return self(batch.observations, training=training, named=named)
        arrays = [tf.convert_to_tensor(array) for array in self.spaces.observation.flatten(batch.observations)]
        continues = 1 - tf.cast(tf.logical_or(batch.terminated, batch.truncated), tf.float32)[..., None]
        inputs = (arrays, continues, tf.convert_to_tensor(batch.initial_state)[None])
        return split_rows(lambda own: self._scan(own[0], own[1], own[2], training, named), inputs, axis=1)

    def _scan(
        self, arrays: list[tf.Tensor], continues: tf.Tensor, initial_state: tf.Tensor, training: bool, named: bool
    ) -> Outputs:
        """Runs a recurrent network over `[T, B, ...]` observations, from a `[1, B, size]` state."""
        layout = self.spaces.observation

        def step(state: tf.Tensor | None, row: Sequence[tf.Tensor]) -> _ScanStep:
            outputs = self(layout.nest(row), state, training, named)
            value, penalty = ([] if x is None else [x] for x in (outputs.value, user_models.total_loss(self.model)))
            return _ScanStep(outputs.parameters, value, outputs.state, penalty, outputs.named or {})

        def next_step(previous: _ScanStep, inputs: tuple[list[tf.Tensor], tf.Tensor]) -> _ScanStep:
            row, keeps_state = inputs
            return step(previous.state * keeps_state, row)

        first = step(initial_state[0], [array[0] for array in arrays])
        steps = tf.nest.map_structure(lambda x: x[None], first)
        if arrays[0].shape[0] != 1:
            rest = tf.scan(next_step, ([array[1:] for array in arrays], continues[:-1]), first)
            steps = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), steps, rest)
        if steps.penalty:
            user_models.set_total_loss(self.model, tf.reduce_mean(steps.penalty[0]))
        return Outputs(steps.parameters, steps.value[0] if steps.value else None, steps.state, steps.named or None)

    def along(self, experience: Experience, training: bool = False) -> Outputs:
        """Runs the network over a time-major batch, or over one episode, whose arrays have no axis for envs."""
        if not self.state_size or len(experience.rewards.shape) == 2:
            return self.unroll(experience, training)
        outputs = self.unroll(as_one_column(experience, tf.expand_dims), training)
        return tf.nest.map_structure(lambda x: None if x is None else x[:, 0], outputs)

    def _forward(self, observations: Nest, state: tf.Tensor | None, training: bool, named: bool) -> Outputs:
        observations = self.normalizer(observations)
        model_outputs = self._call(observations, state, training)
        outputs = self._complete(model_outputs, observations, state)
        if not named:
            return outputs
        rows = self.spaces.observation.flatten(observations)[0]
        by_name = user_models.name_outputs(model_outputs, self.output_layout.leaves, outputs.parameters, rows)
        by_name |= {key: x for key, x in (("value", outputs.value), ("state", outputs.state)) if x is not None}
        return outputs._replace(named=by_name)

    def _complete(self, outputs: Nest, observations: Nest, state: tf.Tensor | None) -> Outputs:
        """Checks the model's outputs and returns them as `Outputs`, with any `log_std` and value that tfdist adds."""
        parameters = [self._parameters(outputs, leaf) for leaf in self.output_layout.leaves]
        if chosen := self.spaces.observation.chosen_set:
            parameters = [{key: forbid_padding(x, chosen.mask.pick(observations)) for key, x in parameters[0].items()}]
        value = None
        if self._value_model:
            for normalizer in self._value_normalizers:  # if there is one, the observations are still raw
                observations = normalizer(observations)
            value = ops_for(observations).call(self._value_model, observations, extra=state)
        elif (own := user_models.find_value(outputs, self.output_layout.leaves)) is not None:
            value = _as_rows(own, "value", 1)[:, 0]
        if self.state_size:
            if not (isinstance(outputs, dict) and "state" in outputs):
                raise ConfigError("model: it takes `state`, so it must return a dict that holds the next `state`")
            state = _as_rows(outputs["state"], "state", self.state_size)
        return Outputs(parameters, value, state)

    def _main_output(self, outputs: Nest, leaf: Leaf) -> tf.Tensor:
        key = user_models.main_key(leaf, self.head in Q_HEADS)
        found = user_models.find_output(outputs, leaf, key, may_be_unnamed=True)
        if found is None:
            got = tf.nest.map_structure(lambda x: f"tensor {list(x.shape[1:])}" if tf.is_tensor(x) else x, outputs)
            raise ConfigError(
                f"model: it returns {got}, but {leaf.name} needs {key!r} of {sum(leaf.choices) or leaf.size} numbers. "
                f"Return one tensor, or a dict such as {{{key!r}: ..., 'value': ...}}; nest the {key} as the action "
                "space is nested."
            )
        return found

    def _parameters(self, outputs: Nest, leaf: Leaf) -> dict[str, tf.Tensor]:
        key = user_models.main_key(leaf, self.head in Q_HEADS)
        main = _as_rows(self._main_output(outputs, leaf), f"{key} of {leaf.name}", sum(leaf.choices) or leaf.size)
        ops = ops_for(main)
        if leaf.name in self._probability_leaves:
            log = ops.log(ops.maximum(main, 1e-30))
            main = log if leaf.choices else log - ops.log(ops.maximum(1 - main, 1e-30))
        if key != "mean":
            return {key: main if self.q_scale is None else main * ops.read(self.q_scale)}
        if leaf.name in self._log_stds:
            log_std = ops.read(self._log_stds[leaf.name])
        else:
            log_std = _flat_log_std(user_models.find_output(outputs, leaf, "log_std"), leaf)
        return {"mean": main, "log_std": ops.add(ops.cast(log_std, "float32"), ops.zeros_like(main))}

    def distribution(self, outputs: Outputs, masks: tf.Tensor | None = None) -> Distribution:
        return Distribution(self.spaces.action, outputs.parameters, masks)

    def penalty(self) -> tf.Tensor | float:
        """Returns the sum of the model's regularisation losses from its last call, averaged over recurrent steps."""
        total = user_models.total_loss(self.model)
        return 0.0 if total is None else total

    @property
    def noise(self) -> Noise:
        """Returns the kind, such as "uniform", and the width of each random input that sampling an action needs."""
        return noise_for(self.spaces.action)

    def act(self, outputs: Outputs, masks: tf.Tensor | None, noise: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Returns actions, as a tensor for each part of the action space, and their log-probabilities.

        `noise` holds the random numbers to sample with. An override must give the greedy action when they are all 0.
        """
        distribution = self.distribution(outputs, masks)
        actions = distribution._sample(noise)
        return actions, distribution.log_prob(self.spaces.action.nest(actions))


class RebuiltNetwork(Network):
    """A network that is built from a checkpoint's `Architecture`, with no algorithm, to take the stored weights."""

    orthogonal = False  # quicker, and the first weights are replaced

    def __init__(self, spaces: Spaces, architecture: Architecture, model: object) -> None:
        """Builds the network around the user's `model`, or around the default model if `model` is None."""
        self.default_activation = architecture.activation
        self.batch_norm = architecture.batch_norm
        if architecture.hidden is not None:
            self.default_hidden = architecture.hidden
        elif architecture.head != "policy":
            self.default_hidden = (256, 256)  # as DQN and SAC had in release 0.1
        if architecture.is_default:
            memory = {"memory": architecture.memory, "memory_size": architecture.memory_size}
            model = ModelSettings.model_validate(
                {"hidden": architecture.hidden, **(memory if architecture.memory else {})}
            )
        blueprint = Blueprint(
            spaces, model, normalize_observations=architecture.normalizes, revision=architecture.revision
        )
        super().__init__(blueprint, head=architecture.head, value=architecture.needs_value)


def as_keras_model(network: Network) -> keras.Model:
    """Returns the whole network as a functional Keras model, which maps raw observations to a dict of outputs."""

    def forward(observations: Nest, state: keras.KerasTensor | None) -> dict[str, Nest]:
        observations = network.normalizer(observations)
        if network.is_default:
            model_outputs = network.model.call(observations, state)
        elif isinstance(network.model, keras.Layer):
            model_outputs = network._call(observations, state, False)
        else:
            model_outputs = user_models.ForeignModelLayer(network._call)(observations, state)
        outputs = network._complete(model_outputs, observations, state)
        actions = network.output_layout
        extra = {key: model_outputs[key] for key in user_models.unread_outputs(model_outputs, actions.leaves)}
        return {**extra, **group_by_name(actions, outputs.parameters), "value": outputs.value, "state": outputs.state}

    return functional_model(forward, network.spaces.observation, network.state_size, "trained_policy")


def default_model_with_normalizer(network: Network) -> keras.Model:
    """Returns a Keras model that normalises raw observations, and then runs the default model's own layers."""

    def forward(observations: Nest, state: keras.KerasTensor | None) -> dict[str, Nest]:
        return network.model.call(network.normalizer(observations), state)

    return functional_model(forward, network.spaces.observation, network.state_size)


def _flat_log_std(log_std: tf.Tensor, leaf: Leaf) -> tf.Tensor:
    """Flattens a model's `log_std` to `[N, width]`, or to `[width]` if all observations share it."""
    shape = tf.TensorShape(log_std.shape)
    has_rows = shape.rank == len(leaf.shape) + 1 or (shape.rank == 2 and shape[1] == leaf.size)
    return ops_for(log_std).reshape(log_std, (-1, math.prod(shape[1:])) if has_rows else (-1,))


def _with_leading(tensor: tf.Tensor, leading: tf.Tensor) -> tf.Tensor:
    """Reshapes `tensor` so that the sizes in `leading` replace its first axis, as from `[T * B]` to `[T, B]`."""
    rest = tensor.shape[1:]
    sizes = tf.constant(list(rest), tf.int32) if rest.is_fully_defined() else tf.shape(tensor)[1:]
    return tf.reshape(tensor, tf.concat([leading, sizes], 0))


def _as_rows(tensor: tf.Tensor, name: str, width: int) -> tf.Tensor:
    """Returns a model's output as float32 `[N, width]`. Raises ConfigError if the output has another size."""
    shape = tf.TensorShape(tensor.shape)
    if shape[1:].num_elements() not in (width, None) or shape.rank == 0:
        raise ConfigError(
            f"model: the {name} should have {width} numbers for each observation, but has shape "
            f"{tuple(shape[1:])}. Change the size of that output layer."
        )
    ops = ops_for(tensor)
    return ops.cast(ops.reshape(tensor, (-1, width)), "float32")
