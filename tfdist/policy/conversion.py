"""Turns a stored graph into a TensorFlow function or a LiteRT model, without importing Keras."""

import logging
import re
from collections.abc import Callable

import tensorflow as tf

from tfdist.core.quiet import silenced
from tfdist.policy.program import Graph


def parse(graph: Graph) -> tf.compat.v1.GraphDef:
    return tf.compat.v1.GraphDef.FromString(graph.graph_def)


def import_graph(graph: Graph) -> tf.types.experimental.ConcreteFunction:
    """Returns a stored graph as a concrete function, whose arguments are the graph's inputs and then its weights."""
    wrapped = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(parse(graph), name=""), [])
    feeds = [f"{name}:0" for name in graph.input_names + graph.weight_names]
    return wrapped.prune(feeds, [f"{name}:0" for name in graph.output_names])


def to_litert(make_converter: Callable[[], tf.lite.TFLiteConverter]) -> bytes:
    """Runs a LiteRT converter with its logging silenced, and returns the converted model."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with silenced(replay=False):
            return bytes(make_converter().convert())
    finally:
        logger.setLevel(level)


def litert_reason(error: Exception) -> str:
    """Returns one line that says why a LiteRT conversion failed, taken from the converter's long error message."""
    text = str(error).strip()
    ops = sorted(set(re.findall(r"'tf\.(\w+)' op", text)))
    if any(op.startswith("TensorList") for op in ops):
        return "it has a loop, as an LSTM or GRU layer does unless it is given unroll=True"
    if not ops:
        return re.sub(r"^.*error: loc\(.*\)\): ", "", text.partition("\n")[0])[:300] or type(error).__name__
    names = {"xf16>": "float16", "xbf16>": "bfloat16", "xf64>": "float64"}
    dtypes = [name for mark, name in names.items() if mark in text]
    return f"it lacks {', '.join(ops)}" + (f" for {' and '.join(dtypes)}" if dtypes else "")
