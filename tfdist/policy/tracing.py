"""Traces a function of the network into a graph whose weights are inputs, and converts it for LiteRT."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.quiet import silenced
from tfdist.policy import user_models
from tfdist.policy.conversion import import_graph, litert_reason, parse, to_litert
from tfdist.policy.distributions import env_action
from tfdist.policy.engines import LiteRTEngine, TensorFlowEngine, litert_is_installed
from tfdist.policy.inspection import WRITING_OPS, all_nodes, has_convolutions, layer_of
from tfdist.policy.keras_backend import as_without_gpu
from tfdist.policy.network import Network, Outputs
from tfdist.policy.program import Architecture, Graph, OutputsGraph, Program, draw_noise
from tfdist.policy.random_inputs import random_observations
from tfdist.policy.strategies import refuse_tracing_in_scope

LITERT_MAX_WEIGHTS = 300_000
"""LiteRT repacks weights that are inputs at each call, so past this many TensorFlow is quicker."""

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def trace(
    function: Callable[..., Sequence[tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    variables: Sequence[tf.Variable],
    freeze: bool = True,
    may_write: bool = False,
) -> Graph:
    """`function` takes and returns flat lists of tensors, and reads no variables but `variables`.

    TensorFlow can `freeze` the variables of any kind of model into constants, and each of those then becomes an
    input, which LiteRT can take. It cannot freeze the gradient of a loop. Otherwise, the graph keeps variables of its
    own, and fills them from its inputs. With `may_write` it may change them, which lasts until the end of that call.
    """
    refuse_tracing_in_scope()
    specs = [tf.TensorSpec(spec.shape, spec.dtype, f"input_{i}") for i, spec in enumerate(specs)]
    with as_without_gpu():
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    what = "model" if freeze else "the loss"
    _refuse_unportable(concrete.graph.as_graph_def(), what, may_write)
    # A Keras 3 variable wraps a TensorFlow one.
    positions = {id((v.value if hasattr(v, "path") else v).handle): i for i, v in enumerate(variables)}
    weights, constants = {}, {}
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
            _feed(graph_def, node, f"weight_{used[-1]}", variables[used[-1]], through_variable=not freeze)
        elif node.name in constants and not freeze:
            value = constants[node.name]
            _set_op(node, "Const", [], dtype=value.dtype)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
    for i, output in enumerate(concrete.outputs):
        _set_op(graph_def.node.add(name=f"output_{i}"), "Identity", [output.name], T=output.dtype)
    return Graph(graph_def.SerializeToString(), len(specs), len(concrete.outputs), tuple(sorted(used)))


def _set_op(
    node: tf.compat.v1.NodeDef,
    op: str,
    inputs: Sequence[str],
    shape: tf.TensorShape | None = None,
    **dtypes: tf.DType | str,
) -> None:
    node.op, node.input[:] = op, inputs
    node.attr.clear()
    for name, dtype in dtypes.items():
        node.attr[name].type = tf.as_dtype(dtype).as_datatype_enum
    if shape is not None:
        node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())


def _feed(
    graph_def: tf.compat.v1.GraphDef,
    node: tf.compat.v1.NodeDef,
    name: str,
    variable: tf.Variable,
    through_variable: bool,
) -> None:
    """Makes `node`, which stood for `variable`, draw on a new input."""
    _set_op(graph_def.node.add(name=name), "Placeholder", [], variable.shape, dtype=variable.dtype)
    if not through_variable:
        _set_op(node, "Identity", [name, *node.input], T=variable.dtype)
        return
    handle = graph_def.node.add(name=f"{name}_variable")
    _set_op(handle, "VarHandleOp", [], variable.shape, dtype=variable.dtype)
    handle.attr["shared_name"].s = handle.name.encode()
    _set_op(graph_def.node.add(name=f"{name}_fill"), "AssignVariableOp", [handle.name, name], dtype=variable.dtype)
    _set_op(node, "Identity", [handle.name, f"^{name}_fill"], T=tf.resource)


def _refuse_unportable(graph_def: tf.compat.v1.GraphDef, what: str, may_write: bool) -> None:
    for node in all_nodes(graph_def):
        layer = layer_of(node)
        if node.op in _PYTHON_OPS:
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


def trace_policy(
    network: Network, weights: Sequence[np.ndarray], inference: str, note: Callable[[str], None]
) -> Program:
    """Traces how `network` acts, and picks the engine by a fixed rule, so that runs stay reproducible."""
    spaces = network.spaces
    specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in spaces.frame_specs]
    frame_size = len(specs)
    widths = [sum(width for _, width in network.noise), *([network.state_size] if network.state_size else [])]
    specs += [tf.TensorSpec([None, width]) for width in widths]

    def act(*inputs: tf.Tensor) -> list[tf.Tensor]:
        observations, masks = spaces.split(inputs[:frame_size])
        with user_models.statistics_from_variables(network.model):
            outputs = network(observations, inputs[-1] if network.state_size else None)
        actions, log_probs = network.act(outputs, masks, inputs[frame_size])
        env_actions = [env_action(leaf, action) for leaf, action in zip(spaces.action.leaves, actions, strict=True)]
        return [*actions, *env_actions, log_probs, *([outputs.state] if network.state_size else [])]

    try:
        graph = trace(act, specs, network.variables)
        outputs_graph = _trace_outputs(network)
    except TfdistError:
        raise
    except Exception as error:
        raise user_models.untraceable(network.model, error) from error
    architecture = _architecture(network)
    program = Program(
        spaces, network.noise, network.state_size, graph, outputs_graph, architecture, spaces.requires_masks
    )
    small = sum(weights[i].size for i in graph.weights) <= LITERT_MAX_WEIGHTS
    suits_litert = small and litert_is_installed() and not has_convolutions(parse(graph))
    if inference == "tensorflow" or (inference == "auto" and not suits_litert):
        return program
    try:
        litert = to_litert(lambda: tf.lite.TFLiteConverter.from_concrete_functions([import_graph(graph)]))
        converted = dataclasses.replace(graph, litert=litert)
        _compare_engines(program, converted, weights)
    except Exception as error:
        reason = litert_reason(error)
        if inference == "litert":
            raise ConfigError(f"inference: LiteRT cannot run this model ({reason}); set inference=auto") from error
        note(f"Workers act through TensorFlow, because LiteRT cannot run this model: {reason}")
        return program
    return dataclasses.replace(program, graph=converted)


def _trace_outputs(network: Network) -> OutputsGraph:
    layout = network.spaces.observation
    specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in network.spaces.frame_specs]
    specs = specs[: len(layout.leaves)] + ([tf.TensorSpec([None, network.state_size])] if network.state_size else [])
    traced: list[Outputs] = []

    def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
        leaves = inputs[: len(layout.leaves)]
        with user_models.statistics_from_variables(network.model):
            outputs = network(layout.nest(leaves), inputs[-1] if network.state_size else None)
        traced.append(outputs)
        zeros = tf.zeros(tf.shape(leaves[0])[:1])
        parameters = [tensor for part in outputs.parameters for tensor in part.values()]
        return [
            *parameters,
            zeros if outputs.value is None else outputs.value,
            zeros + getattr(network, "epsilon", 0.0),
        ]

    graph = trace(call, specs, network.variables)
    keys = tuple(tuple(part) for part in traced[-1].parameters)
    return OutputsGraph(graph, network.parts.head, keys, traced[-1].value is not None)


def _architecture(network: Network) -> Architecture:
    memory = network.model.memory if network.is_default else None
    return Architecture(
        head=network.parts.head,
        needs_value=network.parts.needs_value,
        is_default=network.is_default,
        hidden=tuple(network.style.hidden),
        activation=network.style.activation,
        memory=memory.kind if memory else None,
        memory_size=memory.units if memory else 0,
        normalizes=bool(network.normalizer.variables),
        revision=network.normalizer.revision,
        batch_norm=network.style.batch_norm,
    )


def _compare_engines(program: Program, converted: Graph, weights: Sequence[np.ndarray], rows: int = 16) -> None:
    """Raises unless LiteRT agrees with TensorFlow. Weights are disturbed, since fresh ones hide mistakes."""
    generator = np.random.default_rng(0)
    weights = [
        w * generator.uniform(0.5, 1.5, w.shape).astype(w.dtype) + w.dtype.type(0.01) if w.dtype.kind == "f" else w
        for w in weights
    ]
    weights = [np.asarray(weight) for weight in weights]
    engines = TensorFlowEngine(program.graph), LiteRTEngine(converted, rows)
    for engine in engines:
        engine.load(weights)
    for _ in range(2):  # the second call shows that the first left the weights in place
        inputs = random_observations(program.spaces, rows, generator)
        inputs += [np.ones((rows, program.spaces.mask_size), bool)] if program.spaces.masked else []
        inputs += [draw_noise(program.noise, generator, 1, np.linspace(0, 1, rows))[0]]
        inputs += (
            [generator.uniform(-1, 1, (rows, program.state_size)).astype(np.float32)] if program.state_size else []
        )
        for expected, actual in zip(*(engine.run(inputs) for engine in engines), strict=True):
            if expected.shape != actual.shape or not np.allclose(expected, actual, rtol=1e-3, atol=1e-3):
                raise ValueError("its results differ from TensorFlow's")
