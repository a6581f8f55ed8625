"""Runs a traced graph on NumPy arrays, through LiteRT or TensorFlow."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tfdist.core.quiet import import_tensorflow, silenced
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.policy.program import Graph, Program, draw_noise
from tfdist.policy.quick_calls import SessionCall

_FEW_LITERT_ROWS = 32
"""The largest batch for which LiteRT computes every row, because that is quicker than picking out those needed."""


def litert_is_installed() -> bool:
    return importlib.util.find_spec("ai_edge_litert") is not None


@dataclass(slots=True)
class Decisions:
    """The actions that a policy has chosen for a batch of observations, as arrays with one row for each."""

    actions: Sequence[np.ndarray]
    """The actions as the policy sampled them, with one array for each part of the action space."""
    env_actions: Sequence[np.ndarray]
    """The chosen actions in the form that the env accepts, such as clipped to the bounds of a Box."""
    log_probs: np.ndarray
    state: np.ndarray | None
    """The next state of a recurrent policy."""


class Engine(Protocol):
    """Runs one traced graph on NumPy arrays. An engine is not thread-safe."""

    def load(self, weights: Sequence[np.ndarray]) -> None:
        """Sets the graph's weights from the values of all the policy's variables, in their stored order."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class LiteRTEngine:
    """An `Engine` for one fixed batch size, whose calls have about a thirtieth of TensorFlow's overhead."""

    def __init__(self, graph: Graph, batch: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        with silenced(replay=False):
            interpreter = Interpreter(model_content=graph.litert, num_threads=1)
            by_name = {detail["name"]: detail for detail in interpreter.get_input_details()}  # LiteRT reorders them
            for name in graph.input_names:
                interpreter.resize_tensor_input(by_name[name]["index"], [batch, *by_name[name]["shape"][1:]])
            interpreter.allocate_tensors()
        self._inputs = [by_name[name]["index"] for name in graph.input_names]
        self._weights = [(i, by_name[f"weight_{i}"]["index"]) for i in graph.weights]
        self._outputs = [detail["index"] for detail in interpreter.get_output_details()]
        self._interpreter = interpreter
        core = interpreter._interpreter  # the public methods only pass each call on to it
        self._set = core.SetTensor
        self._invoke = core.Invoke
        self._get = core.GetTensor

    def load(self, weights: Sequence[np.ndarray]) -> None:
        for position, index in self._weights:
            self._set(index, weights[position])

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for position, index in enumerate(self._inputs):
            self._set(index, inputs[position])
        self._invoke()
        return list(map(self._get, self._outputs))


class TensorFlowEngine:
    """An `Engine` that runs any graph on the CPU, in a private session that leaves the process's eager state alone."""

    imitates_a_worker = False
    """While this is true, new engines round as they do in a worker's process: on one thread, and without oneDNN."""

    def __init__(self, graph: Graph) -> None:
        tf = import_tensorflow()
        feeds = [f"{name}:0" for name in graph.input_names + graph.weight_names]
        fetches = [f"{name}:0" for name in graph.output_names]
        graph_def = tf.compat.v1.GraphDef.FromString(graph.graph_def)
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        with tf.Graph().as_default(), silenced():
            inputs = tf.graph_util.import_graph_def(graph_def, return_elements=feeds, name="")
            if self.imitates_a_worker:
                fetches = [
                    output.name for output in _call_without_onednn(_with_fused_biases(graph_def), inputs, fetches)
                ]
                config.graph_options.rewrite_options.remapping = config.graph_options.rewrite_options.OFF
                config.intra_op_parallelism_threads = 1
            self._session = tf.compat.v1.Session(config=config)
        self._call = SessionCall(self._session, feeds=feeds, fetches=fetches)
        self._dtypes = [tensor.dtype.as_numpy_dtype for tensor in inputs[: graph.inputs]]
        self._positions = graph.weights
        self._weights: list[np.ndarray] = []

    def load(self, weights: Sequence[np.ndarray]) -> None:
        self._weights = [_aligned(weights[position]) for position in self._positions]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._call(*map(np.asarray, inputs, self._dtypes), *self._weights)


def _with_fused_biases(graph_def: Any) -> Any:
    """Fuses each matrix product with its bias, in place, as TensorFlow does by itself only when oneDNN is off."""
    nodes = {node.name: node for node in graph_def.node}
    readers = Counter(name for node in graph_def.node for name in node.input)
    for node in graph_def.node:
        product = nodes.get(node.input[0]) if node.op == "BiasAdd" else None
        is_float32 = product and product.op == "MatMul" and product.attr["T"].type == import_tensorflow().float32
        if product and is_float32 and readers[product.name] == 1:
            node.op = "_FusedMatMul"
            node.input[:] = [*product.input, *node.input[1:]]
            node.ClearField("attr")
            for name in ("T", "transpose_a", "transpose_b"):
                node.attr[name].CopyFrom(product.attr[name])
            node.attr["num_args"].i = 1
            node.attr["fused_ops"].list.s.append(b"BiasAdd")
    return graph_def


def _call_without_onednn(graph_def: Any, inputs: Sequence[Any], fetches: Sequence[str]) -> Sequence[Any]:
    """Calls a graph without oneDNN's kernels, by wrapping it in a kind of function that oneDNN does not rewrite."""
    from tensorflow.python.framework.function import Defun

    @Defun(*(tensor.dtype for tensor in inputs), noinline=True)
    def function(*arguments: Any) -> Any:
        for argument, tensor in zip(arguments, inputs, strict=True):
            argument.set_shape(tensor.shape)
        by_name = {tensor.name: argument for argument, tensor in zip(arguments, inputs, strict=True)}
        return import_tensorflow().graph_util.import_graph_def(graph_def, by_name, fetches)

    return import_tensorflow().nest.flatten(function(*inputs))


def _aligned(array: np.ndarray) -> np.ndarray:
    """Copies an array to a 64-byte boundary, where TensorFlow reads it in place and does not copy it at each call."""
    buffer = np.empty(array.nbytes + 64, np.uint8)
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % 64)
    copy[...] = array
    return copy


class FixedRows:
    """An `Engine` that gives each env the same outputs, bit for bit, whichever other envs it is batched with.

    An engine picks its kernels by the size of the batch, and they round differently. So every call has `ROWS` rows,
    and env i is always in row i modulo `ROWS`.
    """

    ROWS = 8

    def __init__(self, engine: Engine, env_indices: Sequence[int]) -> None:
        self._engine = engine
        taken = Counter[int]()
        rows = []
        for index in env_indices:
            rows.append(taken[index % self.ROWS] * self.ROWS + index % self.ROWS)
            taken[index % self.ROWS] += 1
        self._rows = np.array(rows)
        sources = np.zeros(max(taken.values()) * self.ROWS, np.intp)  # a spare row repeats the first env
        sources[self._rows] = np.arange(len(rows))
        self._blocks = sources.reshape(-1, self.ROWS)
        self._is_aligned = rows == list(range(self.ROWS))

    def load(self, weights: Sequence[np.ndarray]) -> None:
        self._engine.load(weights)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._is_aligned:
            return self._engine.run(inputs)
        blocks = [self._engine.run([array.take(block, 0) for array in inputs]) for block in self._blocks]
        return [np.concatenate(parts).take(self._rows, 0) for parts in zip(*blocks, strict=True)]


class SomeRows:
    """An `Engine` that computes only some rows of its inputs. The other rows of its outputs are zero."""

    def __init__(self, engine: Engine, rows: Sequence[int]) -> None:
        self._engine = engine
        self._rows = np.array(rows)

    def load(self, weights: Sequence[np.ndarray]) -> None:
        self._engine.load(weights)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = []
        for some in self._engine.run([array.take(self._rows, 0) for array in inputs]):
            outputs.append(np.zeros((len(inputs[0]), *some.shape[1:]), some.dtype))
            outputs[-1][self._rows] = some
        return outputs


class Runner:
    """Runs a policy's traced graph with given weights, to choose actions for a fixed number of envs."""

    def __init__(
        self, program: Program, envs: int, ranks: Sequence[float] | None = None, fixed_rows: Sequence[int] = ()
    ) -> None:
        """Loads a policy's graph, to act for `envs` envs at a time.

        `ranks` places each env among all the run's envs, from 0 to 1, so that exploration may vary by env. If
        `fixed_rows` gives the envs' indices in the run, each env's outputs do not depend on which others are here.
        """
        self.program = program
        self.state_size = program.state_size
        self.version = -1
        self._ranks = np.zeros(envs) if ranks is None else np.asarray(ranks)
        self._fixed_rows = fixed_rows
        self._weights: Sequence[np.ndarray] = ()
        self._frame_size = len(program.spaces.frame_specs)
        self._is_litert = bool(program.graph.litert) and litert_is_installed()
        self._batch = FixedRows.ROWS if fixed_rows else envs
        self._plain: Engine
        self._plain = LiteRTEngine(program.graph, self._batch) if self._is_litert else TensorFlowEngine(program.graph)
        self._focus = list(range(envs))
        self._engine: Engine = FixedRows(self._plain, fixed_rows) if fixed_rows else self._plain

    def load(self, snapshot: Snapshot) -> None:
        self._plain.load(snapshot.weights)
        self.version = snapshot.version
        self._weights = snapshot.weights

    def focus(self, envs: Sequence[int]) -> None:
        """Lets later calls of `act` compute only the rows of these envs, where that is quicker."""
        size = len(self._ranks)
        if list(envs) == self._focus or (self._is_litert and size <= _FEW_LITERT_ROWS):
            return
        self._focus = list(envs)
        if self._is_litert and not self._fixed_rows and self._batch != len(envs):
            self._batch = len(envs)
            self._plain = LiteRTEngine(self.program.graph, len(envs))
            self._plain.load(self._weights)
        engine = FixedRows(self._plain, [self._fixed_rows[env] for env in envs]) if self._fixed_rows else self._plain
        self._engine = engine if self._focus == list(range(size)) else SomeRows(engine, envs)

    def noise(self, generator: np.random.Generator | None, steps: int, envs: slice = slice(None)) -> np.ndarray:
        return draw_noise(self.program.noise, generator, steps, self._ranks[envs])

    def act(self, frame: Sequence[np.ndarray], state: np.ndarray | None, noise: np.ndarray) -> Decisions:
        spaces = self.program.spaces
        if len(frame) < self._frame_size:  # a live agent's policy, in an env that has no masks
            frame = (*frame, np.ones((len(noise), spaces.mask_size), bool))
        outputs = self._engine.run((*frame, noise) if state is None else (*frame, noise, state))
        return as_decisions(spaces, outputs, state is not None)


def as_decisions(spaces: Spaces, outputs: Sequence[np.ndarray], has_state: bool) -> Decisions:
    """Converts the outputs of a policy's acting graph to actions, log-probabilities and the next recurrent state."""
    leaves = len(spaces.action.leaves)
    env_actions = spaces.env_actions(outputs[leaves : 2 * leaves])
    return Decisions(outputs[:leaves], env_actions, outputs[2 * leaves], outputs[-1] if has_state else None)
