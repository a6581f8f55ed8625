"""Converts a policy's TensorFlow function to ONNX, and checks the result with ONNX Runtime."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfdist.core.encoding import OTHER
from tfdist.core.errors import ConfigError, import_extra
from tfdist.core.quiet import silenced
from tfdist.policy.comparing import CLOSE, outputs_agree

OPSET = 18
PRODUCER = "tfdist"
_ML = "ai.onnx.ml"


def output_name(name: str) -> str:
    """Returns an output's name in ONNX, where an output cannot have the name of an input."""
    return "next_state" if name == "state" else name


def to_onnx(
    act: Callable[..., dict[str, tf.Tensor]],
    specs: Sequence[tf.TensorSpec],
    example: Mapping[str, np.ndarray],
    category_codes: Mapping[str, Mapping[str, int]],
    action_names: Mapping[str, Sequence[str]],
) -> bytes:
    """Returns `act` as an ONNX model. Raises ConfigError unless ONNX Runtime gives the same results on `example`.

    The model takes text for each input in `category_codes`, and gives text for each output in `action_names`.
    """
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
            session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
            found = session.run(list(map(output_name, expected)), dict(example))
        if not outputs_agree(list(expected.values()), found, CLOSE):
            raise ValueError("its results differ from TensorFlow's")
    except Exception as error:
        raise ConfigError(f"ONNX cannot run this model ({error!s:.400}); use --format savedmodel") from error
    finally:
        logger.setLevel(level)
    _add_text(model, category_codes, action_names)  # afterwards, because tf2onnx cannot compare strings
    return bytes(model.SerializeToString())


def _add_text(model: Any, codes: Mapping[str, Mapping[str, int]], names: Mapping[str, Sequence[str]]) -> None:
    """Adds lookup tables to an ONNX model, so that it takes categories and returns action names as text."""
    import onnx

    graph = model.graph
    for value in (*graph.input, *graph.output):
        if value.name not in codes and value.name not in names:
            continue
        coded = f"{value.name}/code"
        for node in graph.node:
            for ends in (node.input, node.output):
                ends[:] = [coded if end == value.name else end for end in ends]
        value.type.tensor_type.elem_type = onnx.TensorProto.STRING
        table: dict[str, Any]
        if known := codes.get(value.name):
            table = {"keys_strings": list(known), "values_int64s": list(known.values()), "default_int64": OTHER}
            graph.node.insert(0, onnx.helper.make_node("LabelEncoder", [value.name], [coded], domain=_ML, **table))
        else:
            table = {"keys_int64s": list(range(len(names[value.name]))), "values_strings": list(names[value.name])}
            graph.node.append(onnx.helper.make_node("LabelEncoder", [coded], [value.name], domain=_ML, **table))
    if (codes or names) and all(opset.domain != _ML for opset in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(_ML, 2))


def _replace_erfc(graph_def: tf.compat.v1.GraphDef) -> None:
    """Replaces each erfc(x), which GELU uses and ONNX lacks, with 1 - erf(x)."""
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
