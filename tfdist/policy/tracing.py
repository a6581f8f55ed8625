"""Traces a network's acting step, or a loss, into a graph that workers run without the model's code."""

import dataclasses
import uuid
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfdist.core.chunk import Unrolls
from tfdist.core.errors import ConfigError, TfdistError, Warn
from tfdist.core.experience import Experience, flatten, take_columns, unflatten
from tfdist.core.quiet import silenced
from tfdist.core.spaces import ArraySpec
from tfdist.policy.comparing import STRICT, acting_inputs, outputs_agree, random_observations
from tfdist.policy.conversion import import_graph, litert_reason, parse, to_litert
from tfdist.policy.distributions import env_action
from tfdist.policy.engines import LiteRTEngine, TensorFlowEngine, litert_is_installed
from tfdist.policy.inspection import PYTHON_OPS, WRITING_OPS, all_nodes, has_convolutions, tensorflow_variable
from tfdist.policy.keras_backend import as_without_gpu
from tfdist.policy.network import Network, Outputs
from tfdist.policy.program import Function, Graph, OutputsGraph, Program
from tfdist.policy.user_models import Variable, statistics_from_variables, tracing_error, with_autograph

LITERT_MAX_WEIGHTS = 300_000
"""A network with more weights than this acts through TensorFlow, because LiteRT repacks the weights at each call."""

_COMPARED_ROWS = 16


def trace(
    function: Callable[..., Sequence[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    variables: Sequence[tf.Variable],
    freeze: bool = True,
    may_write: bool = False,
) -> Graph:
    """Traces `function` into a graph that takes the values of `variables` as extra inputs.

    `function` takes and returns flat lists of tensors, and may read no other variables.

    With `freeze`, the graph holds no variables, which LiteRT requires. TensorFlow cannot freeze the gradient of a loop,
    so without `freeze` the graph fills variables of its own from those inputs. With `may_write`, `function` may then
    change the variables, and a change lasts until the end of that call.
    """
    _refuse_strategy_scope()
    specs = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(specs)]
    with as_without_gpu():
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    what = "model" if freeze else "the loss"
    _refuse_unportable(concrete.graph.as_graph_def(), what, may_write)
    positions = {id(tensorflow_variable(variable).handle): i for i, variable in enumerate(variables)}
    weights = {}
    constants = {}
    for outer, inner in concrete.graph.captures:
        if id(outer) in positions:
            weights[inner.op.name] = positions[id(outer)]
        elif outer.dtype == tf.resource:
            names = [f"the variable {v.name}" for v in concrete.variables if v.handle is outer]
            raise ConfigError(
                f"{what}: it uses {names[0] if names else 'a resource'}, but workers get only the model's own "
                "variables. Hold it in the model; in Keras 3, make it with add_weight."
            )
        else:
            constants[inner.op.name] = outer
    if freeze:
        with silenced():
            concrete = convert_variables_to_constants_v2(concrete, lower_control_flow=False)
    graph_def = concrete.graph.as_graph_def()
    used = []
    for node in list(graph_def.node):
        node.device = ""
        if node.name in weights:
            used.append(weights[node.name])
            _feed_from_input(graph_def, node, f"weight_{used[-1]}", variables[used[-1]], through_variable=not freeze)
        elif node.name in constants and not freeze:
            value = constants[node.name]
            _set_op(node, "Const", [], dtype=value.dtype)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
    for i, output in enumerate(concrete.outputs):
        _set_op(graph_def.node.add(name=f"output_{i}"), "Identity", [output.name], T=output.dtype)
    return Graph(graph_def.SerializeToString(), len(specs), len(concrete.outputs), tuple(sorted(used)))


def _set_op(
    node: NodeDef, op: str, inputs: Sequence[str], shape: tf.TensorShape | None = None, **dtypes: tf.DType | str
) -> None:
    """Overwrites a graph node's op, inputs and attributes in place."""
    node.op = op
    node.input[:] = inputs
    node.attr.clear()
    for name, dtype in dtypes.items():
        node.attr[name].type = tf.as_dtype(dtype).as_datatype_enum
    if shape is not None:
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())


def _feed_from_input(
    graph_def: GraphDef, node: NodeDef, name: str, variable: tf.Variable, through_variable: bool
) -> None:
    """Rewires the graph node that stands for `variable`, so that its value comes from a new input called `name`."""
    _set_op(graph_def.node.add(name=name), "Placeholder", [], variable.shape, dtype=variable.dtype)
    if not through_variable:
        _set_op(node, "Identity", [name, *node.input], T=variable.dtype)
        return
    handle = graph_def.node.add(name=f"{name}_variable")
    _set_op(handle, "VarHandleOp", [], variable.shape, dtype=variable.dtype)
    handle.attr["shared_name"].s = handle.name.encode()
    _set_op(graph_def.node.add(name=f"{name}_fill"), "AssignVariableOp", [handle.name, name], dtype=variable.dtype)
    _set_op(node, "Identity", [handle.name, f"^{name}_fill"], T=tf.resource)


def _refuse_strategy_scope() -> None:
    """Raises ConfigError if tracing is tried in the scope of a `tf.distribute` strategy, except a one-device one."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, tf.distribute.OneDeviceStrategy):
        raise ConfigError(
            f"tfdist cannot trace the workers' graph inside the scope of a {type(strategy).__name__}. Make the model "
            "and the optimizer in that scope, but make and use the Chief outside it."
        )


def _refuse_unportable(graph_def: GraphDef, what: str, may_write: bool) -> None:
    """Raises ConfigError if the graph has an op that a worker cannot run, and names the layer of that op."""
    for node in all_nodes(graph_def):
        layer = node.name.rpartition("/")[0] or node.name
        if node.op in PYTHON_OPS:
            raise ConfigError(
                f"{what}: layer {layer} cannot be traced, because it calls back into Python. Workers run the model "
                "as a graph, so use only TensorFlow or Keras ops."
            )
        if node.op.startswith("LookupTable"):
            raise ConfigError(
                f"{what}: layer {layer} uses a lookup table, which workers cannot be sent. Map the values to indices "
                "in the env or a wrapper, or use Hashing, CategoryEncoding or Embedding."
            )
        if node.op in WRITING_OPS and not may_write:
            raise ConfigError(
                f"{what}: layer {layer} changes a variable, as a stateful RNN does, or dropout and batch normalisation "
                "in training. Workers only read variables: pass memory as `state`, and run it with training=False."
            )


def trace_policy(network: Network, weights: Sequence[np.ndarray], inference: str, note: Warn) -> Program:
    """Traces how a network chooses actions into a serialized graph, and converts it if LiteRT is to run it.

    `inference` names the runtime. With "auto", a fixed rule picks one, so that runs stay reproducible. If the rule
    picks LiteRT and the conversion fails, the function `note` is called with the reason.
    """
    spaces = network.spaces
    specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in spaces.frame_specs]
    frame_size = len(specs)
    state_specs = [tf.TensorSpec([None, network.state_size])] if network.state_size else []
    specs += [tf.TensorSpec([None, sum(width for _, width in network.noise)]), *state_specs]

    def act(*inputs: tf.Tensor) -> list[tf.Tensor]:
        observations, masks = spaces.split(inputs[:frame_size])
        with statistics_from_variables(network.model):
            outputs = network(observations, inputs[-1] if network.state_size else None)
        actions, log_probs = network.act(outputs, masks, inputs[frame_size])
        env_actions = [env_action(leaf, action) for leaf, action in zip(spaces.action.leaves, actions, strict=True)]
        return [*actions, *env_actions, log_probs, *([outputs.state] if network.state_size else [])]

    try:
        graph = trace(act, specs, network.variables)
        outputs_graph = _trace_outputs(network, specs[: len(spaces.observation.leaves)] + state_specs)
    except TfdistError:
        raise
    except Exception as error:
        raise tracing_error(network.model, error) from error
    program = Program(
        spaces, network.noise, network.state_size, graph, outputs_graph, network.architecture, spaces.requires_masks
    )
    if network.critic_only:
        program = dataclasses.replace(program, critic_only=network.critic_only, full_spaces=network.env_spaces)
    small = sum(weights[i].size for i in graph.weights) <= LITERT_MAX_WEIGHTS
    suits_litert = small and litert_is_installed() and not has_convolutions(parse(graph))
    if inference == "tensorflow" or (inference == "auto" and not suits_litert):
        return program
    try:
        litert = to_litert(lambda: tf.lite.TFLiteConverter.from_concrete_functions([import_graph(graph)]))
        converted = dataclasses.replace(graph, litert=litert)
        _check_litert(program, converted, weights)
    except Exception as error:
        reason = litert_reason(error)
        if inference == "litert":
            raise ConfigError(f"inference: LiteRT cannot run this model ({reason}); set inference=auto") from error
        note(f"Workers act through TensorFlow, because LiteRT cannot run this model: {reason}")
        return program
    return dataclasses.replace(program, graph=converted)


def _trace_outputs(network: Network, specs: Sequence[tf.TensorSpec]) -> OutputsGraph:
    """Traces the graph that returns a network's action parameters, value and epsilon for a batch of observations."""
    layout = network.spaces.observation
    traced: list[Outputs] = []

    def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
        leaves = inputs[: len(layout.leaves)]
        with statistics_from_variables(network.model):
            outputs = network(layout.nest(leaves), inputs[-1] if network.state_size else None)
        traced.append(outputs)
        zeros = tf.zeros(tf.shape(leaves[0])[:1])
        parameters = [tensor for part in outputs.parameters for tensor in part.values()]
        value = zeros if outputs.value is None else outputs.value
        return [*parameters, value, zeros + getattr(network, "epsilon", 0.0)]

    graph = trace(call, specs, network.variables)
    keys = tuple(tuple(part) for part in traced[-1].parameters)
    return OutputsGraph(graph, network.head, keys, traced[-1].value is not None)


def _check_litert(program: Program, converted: Graph, weights: Sequence[np.ndarray]) -> None:
    """Raises ValueError unless the converted acting graph gives the same outputs in LiteRT as in TensorFlow."""
    generator = np.random.default_rng(0)

    def disturbed(weight: np.ndarray) -> np.ndarray:  # fresh weights, such as zero biases, would hide mistakes
        if weight.dtype.kind != "f":
            return weight
        most = 1.5 if weight.ndim else 0.9  # a lone number may be a probability, as DQN's epsilon is
        return np.asarray(weight * generator.uniform(0.5, most, weight.shape) + 0.01, weight.dtype)

    weights = [disturbed(weight) for weight in weights]
    tensorflow = TensorFlowEngine(program.graph)
    tensorflow.load(weights)
    litert = LiteRTEngine(converted, _COMPARED_ROWS)
    litert.load(weights)
    for _ in range(2):  # the second call shows that the first left the weights in place
        inputs = acting_inputs(program, random_observations(program.spaces, _COMPARED_ROWS, generator), generator)
        if not outputs_agree(tensorflow.run(inputs), litert.run(inputs), STRICT):
            raise ValueError("its results differ from TensorFlow's")


def experience_specs(
    network: Network, steps: int | None, columns: int | None
) -> tuple[Experience, list[tf.TensorSpec]]:
    """Returns an all-zero `[steps, columns, ...]` `Experience`, and a `TensorSpec` for each of its arrays.

    If `columns` is None, the specs allow any batch size. If `steps` is None, they describe one whole episode.
    """
    info_keys = sorted(network.info_keys)

    def blank(varying: int) -> Experience:
        unrolls = Unrolls.blank(network.env_spaces, network.state_size, steps or varying, range(columns or varying), 0)
        # The env chooses the shape of each `info` value, so the two examples differ even in rank.
        unrolls.info.update({key: np.zeros(unrolls.rewards.shape + (1,) * varying, np.float32) for key in info_keys})
        batch = unrolls.experience(network.env_spaces)
        return batch if steps else take_columns(batch, 0)

    def spec(one: np.ndarray, two: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec(tf.TensorShape(one.shape).most_specific_compatible_shape(two.shape), one.dtype)

    # The sizes that may vary are those in which two examples differ.
    template = blank(1)
    return template, list(map(spec, flatten(template), flatten(blank(2))))


def trace_function(
    function: Callable[[Experience, tf.Tensor], Sequence[tf.Tensor]],
    network: Network,
    unroll_steps: int | None,
    arguments: int = 0,
    may_write: bool = True,
) -> Function:
    """Traces `function(experience, arguments)` into a graph that workers run on the experience that they collect.

    The experience is a batch of unrolls, or one episode if `unroll_steps` is None. `arguments` is the length of the
    float vector that the chief sends. With `may_write`, the function may change a worker's copies of the network's
    variables, for the length of one call.
    """
    template, specs = experience_specs(network, unroll_steps, None)
    outputs: list[ArraySpec] = []

    def call(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        with statistics_from_variables(network.model):
            results = function(unflatten(template, inputs[:-1]), inputs[-1])
        shapes = ((tuple(result.shape), np.dtype(result.dtype.as_numpy_dtype)) for result in results)
        outputs[:] = [ArraySpec(f"output {i}", *shape) for i, shape in enumerate(shapes)]
        return results

    graph = trace(call, [*specs, tf.TensorSpec([arguments])], network.variables, freeze=False, may_write=may_write)
    return Function(uuid.uuid4().hex, graph, outputs)


def dense_gradients(
    tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence[Variable], scale: tf.Tensor | None = None
) -> list[tf.Tensor]:
    """Returns the gradient of `loss * scale` for each variable, as a dense tensor. An unused variable gets zeros."""
    pairs = zip(tape.gradient(loss, variables, output_gradients=scale), variables, strict=True)
    return [
        tf.zeros(variable.shape, variable.dtype) if gradient is None else tf.ensure_shape(gradient, variable.shape)
        for gradient, variable in pairs
    ]


def trace_loss(loss_fn: Callable[[Experience], tf.Tensor], network: Network, unroll_steps: int | None) -> Function:
    """Traces a user's loss into a graph that returns the loss, and its gradient for each trainable variable."""

    def loss_and_gradients(experience: Experience, _: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = with_autograph(loss_fn)(experience)
        if not tf.is_tensor(loss) or loss.shape.rank != 0:
            raise ConfigError(f"loss_fn must return one number as a tensor, not {loss!r:.100}; use tf.reduce_mean")
        return [loss, *dense_gradients(tape, loss, network.trainable_variables)]

    try:
        return trace_function(loss_and_gradients, network, unroll_steps, may_write=False)
    except TfdistError:
        raise
    except Exception as error:
        raise ConfigError(
            "loss_fn cannot be traced. Workers run it as a graph on tensors, so use only TensorFlow ops, "
            f"chief.model, chief.distribution and tfdist.returns.\n{type(error).__name__}: {error}"
        ) from error
