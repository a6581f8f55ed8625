"""Converts an export's function to ONNX, and checks the result with ONNX Runtime."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfdist.core.errors import ConfigError, import_extra
from tfdist.core.quiet import silenced

OPSET = 18
PRODUCER = "tfdist"


def output_name(name: str) -> str:
    """In ONNX, an output cannot have the name of an input."""
    return "next_state" if name == "state" else name


def to_onnx(
    act: Callable[..., dict[str, tf.Tensor]], specs: Sequence[tf.TensorSpec], example: Mapping[str, np.ndarray]
) -> bytes:
    """Raises unless ONNX Runtime gives the results of `act` on `example`."""
    with silenced(replay=False):
        onnxruntime, tf2onnx = (import_extra(name, "onnx", "An ONNX export") for name in ("onnxruntime", "tf2onnx"))

    inputs = [spec.name for spec in specs]
    expected = act(**{name: tf.constant(array) for name, array in example.items()})

    def in_order(*tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs = act(**dict(zip(inputs, tensors, strict=True)))
        return [outputs[name] for name in expected]

    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with silenced(replay=False):
            traced = tf.function(in_order, autograph=False).get_concrete_function(*specs)
            frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False, aggressive_inlining=True)
            graph_def = frozen.graph.as_graph_def()
            _replace_erfc(graph_def)
            fed, fetched = ([tensor.name for tensor in side] for side in (frozen.inputs, frozen.outputs))
            names = dict(zip(fed + fetched, [*inputs, *map(output_name, expected)], strict=True))
            model, _ = tf2onnx.convert.from_graph_def(
                graph_def, input_names=fed, output_names=fetched, tensors_to_rename=names, opset=OPSET
            )
            model.producer_name = PRODUCER
            data = bytes(model.SerializeToString())
            session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
            found = session.run(list(map(output_name, expected)), dict(example))
        for array, tensor in zip(found, expected.values(), strict=True):
            # Not every row must agree, since rounding can break a tie either way.
            if array.shape != tensor.shape or np.isclose(array, tensor, rtol=0.01, atol=0.01).mean() < 0.9:
                raise ValueError("its results differ from TensorFlow's")
    except Exception as error:
        raise ConfigError(f"ONNX cannot run this model ({error!s:.400}); use --format savedmodel") from error
    finally:
        logger.setLevel(level)
    return data


def _replace_erfc(graph_def: tf.compat.v1.GraphDef) -> None:
    """GELU uses erfc(x), which ONNX lacks. It is 1 - erf(x)."""
    # The body of a loop is a function, in which an input also names the output of the node that it reads.
    bodies = [(function.node_def, ":y:0", ":output:0", ":z:0") for function in graph_def.library.function]
    for nodes, erf_output, constant_output, sub_output in [(graph_def.node, "", "", ""), *bodies]:
        for node in [node for node in nodes if node.op == "Erfc"]:
            dtype = node.attr["T"].type
            erf = nodes.add(name=f"{node.name}_erf", op="Erf", input=node.input)
            erf.attr["T"].type = dtype
            one = nodes.add(name=f"{node.name}_one", op="Const")
            one.attr["dtype"].type = dtype
            one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1, tf.as_dtype(dtype)))
            # Neg(erf - 1) rather than Sub, because Neg's output has the name of Erfc's, which other nodes read.
            difference = nodes.add(name=f"{node.name}_difference", op="Sub")
            difference.input[:] = [erf.name + erf_output, one.name + constant_output]
            difference.attr["T"].type = dtype
            node.op = "Neg"
            node.input[:] = [difference.name + sub_output]
