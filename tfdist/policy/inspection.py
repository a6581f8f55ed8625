"""Finds out what a user's model does, from its layers and from its traced graph."""

from collections.abc import Callable

import tensorflow as tf

from tfdist.core.spaces import Layout
from tfdist.policy.user_models import Variable, layers_of

WRITING_OPS = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}

_RESCALING_LAYERS = ("Normalization", "Rescaling", "Discretization", "Embedding", "CategoryEncoding")
_MIXING_OPS = ("MatMul", "Conv", "Einsum", "Shape", "Size")


def tensorflow_variable(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable that a Keras 3 variable wraps, or any other variable as it is."""
    return variable.value if hasattr(variable, "path") else variable


def all_nodes(graph_def: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    """Returns the nodes of a graph, including the nodes of the functions that it calls."""
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def has_convolutions(graph_def: tf.compat.v1.GraphDef) -> bool:
    return any("Conv" in node.op for node in all_nodes(graph_def))


def calls_python(graph_def: tf.compat.v1.GraphDef) -> bool:
    return any(node.op in PYTHON_OPS for node in all_nodes(graph_def))


def writes_a_variable(graph_def: tf.compat.v1.GraphDef) -> bool:
    return any(node.op in WRITING_OPS for node in all_nodes(graph_def))


def reads_a_variable(tensor: tf.Tensor) -> bool:
    """Returns True if a traced tensor's value depends on a variable, other than through `tf.stop_gradient`."""
    waiting = [tensor]
    visited = set()
    while waiting:
        tensor = waiting.pop()
        if tensor.dtype == tf.resource:
            return True
        if tensor.op not in visited and tensor.op.type not in ("StopGradient", "Shape"):
            visited.add(tensor.op)
            waiting += tensor.op.inputs
    return False


def computes_in_float16(graph_def: tf.compat.v1.GraphDef) -> bool:
    half = tf.float16.as_datatype_enum
    return any(value.type == half for node in all_nodes(graph_def) for value in node.attr.values())


def rescales_its_input(model: object) -> bool:
    return any(type(layer).__name__.endswith(_RESCALING_LAYERS) for layer in layers_of(model))


def leaves_read_as_integers(call: Callable[[object], object], layout: Layout) -> list[str]:
    """Returns the names of the integer observation arrays that a model needs as whole numbers, as an embedding does."""
    integers = [leaf for leaf in layout.leaves if leaf.space.dtype.kind in "iu" and not leaf.choices]
    found: list[str] = []

    def probe(*arrays: tf.Tensor) -> None:
        call(layout.nest(arrays))
        pairs = zip(layout.leaves, arrays, strict=True)
        found.extend(leaf.name for leaf, array in pairs if leaf in integers and _becomes_integer(array))

    if integers:
        dtypes = [leaf.space.dtype if leaf.choices else tf.float32 for leaf in layout.leaves]
        specs = [tf.TensorSpec([2, *leaf.shape], dtype) for leaf, dtype in zip(layout.leaves, dtypes, strict=True)]
        try:
            tf.function(probe, autograph=False).get_concrete_function(*specs)
        except Exception:  # the model has already run on integers, so the floats are the cause
            return [leaf.name for leaf in integers]
    return found


def _becomes_integer(tensor: tf.Tensor) -> bool:
    """Returns True if a traced tensor is cast to integers, or tested for equality, before a layer mixes its values."""
    waiting = list(tensor.consumers())
    visited = set()
    while waiting:
        op = waiting.pop()
        if op in visited or any(word in op.type for word in _MIXING_OPS):
            continue
        if op.type in ("Equal", "NotEqual") or (op.type == "Cast" and op.outputs[0].dtype.is_integer):
            return True
        visited.add(op)
        waiting += [consumer for output in op.outputs for consumer in output.consumers()]
    return False


def last_op(tensor: tf.Tensor) -> str:
    """Returns the type of the last op that changed a traced tensor's values, even inside a nested function."""
    while True:
        op = tensor.op
        if op.type in ("Identity", "Reshape", "Cast", "Squeeze"):
            tensor = op.inputs[0]
        elif op.type in ("ConcatV2", "Pack"):  # one head for each choice
            kinds = {last_op(part) for part in op.inputs if part.dtype.is_floating}
            return kinds.pop() if len(kinds) == 1 else str(op.type)
        elif op.type in ("PartitionedCall", "StatefulPartitionedCall"):
            function = op.graph._get_function(op.get_attr("f").name)
            tensor = function.graph.outputs[tensor.value_index]
        else:
            return str(op.type)
