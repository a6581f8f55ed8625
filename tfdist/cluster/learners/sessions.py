"""Runs a traced update on the devices of one TensorFlow session, with each device as one learner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfdist.core.errors import ConfigError

Function: TypeAlias = tf.types.experimental.ConcreteFunction


def session_config(**fields: object) -> tf.compat.v1.ConfigProto:
    """Returns the config of a learners' session, with these `fields` too."""
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True, **fields)
    # A function that was specialised for one learner names its loops otherwise, and their collectives never meet.
    config.graph_options.rewrite_options.function_optimization = config.graph_options.rewrite_options.OFF
    return config


class _Call(NamedTuple):
    key: int
    feeds: list[tf.Tensor]
    fetches: list[tf.Tensor]
    """The tensors with the results of learner 0, or an empty list if that learner is in another session."""
    others: list[tf.Operation]


class LearnerSession:
    """Some of the learners, in a private graph and session that leave the process's eager state alone."""

    def __init__(self, session: tf.compat.v1.Session, devices: Mapping[int, str]) -> None:
        """`devices` gives the name of each learner's device, by the learner's rank."""
        self._session = session
        self._devices = devices
        self._calls: dict[Function, _Call] = {}

    def prepare(self, function: Function) -> None:
        """Adds a function to the graph, unless it is there. Every session must get the same ones, in the same order."""
        if function in self._calls:
            return
        key = len(self._calls) + 1
        variables = {id(variable.handle): variable for variable in function.variables}
        constants = {id(one): one.numpy() for one in function.captured_inputs if id(one) not in variables}
        arguments = function.inputs[1 : len(function.inputs) - len(function.captured_inputs)]
        with self._session.graph.as_default():
            with tf.device(self._host):
                feeds = [tf.compat.v1.placeholder(one.dtype, one.shape) for one in arguments]
            results = {}
            for rank, device in self._devices.items():
                with tf.device(device):
                    captures = [
                        _like(variables[id(one)], f"{key}/{position}")
                        if id(one) in variables
                        else tf.constant(constants[id(one)])
                        for position, one in enumerate(function.captured_inputs)
                    ]
                    results[rank] = function._call_flat([tf.constant(rank), *feeds], captures)
        fetches = results.pop(0, [])
        self._calls[function] = _Call(key, feeds, fetches, [outputs[0].op for outputs in results.values()])

    @property
    def _host(self) -> str:
        return tf.DeviceSpec.from_string(min(self._devices.values())).replace(device_type="CPU", device_index=0)

    def run(self, function: Function, arrays: Sequence[np.ndarray], seconds: float = 0) -> list[np.ndarray]:
        """Runs a prepared function, for at most `seconds` unless that is 0. Returns the first learner's results."""
        call = self._calls[function]
        options = tf.compat.v1.RunOptions(timeout_in_ms=int(1000 * seconds))
        options.experimental.collective_graph_key = call.key
        return self._session.run((call.fetches, call.others), dict(zip(call.feeds, arrays, strict=True)), options)[0]

    def close(self) -> None:
        self._session.close()


def _like(variable: tf.Variable, name: str) -> tf.Tensor:
    """Returns the handle of a new variable on the current device, with the type and shape of `variable`."""
    return tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape, shared_name=name)


class DeviceLearners:
    """Learners that are devices of the chief's own process: its GPUs, or else logical CPUs. No port is opened."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.restarts = 0
        gpus = len(tf.config.get_visible_devices("GPU"))
        if 0 < gpus < count:
            raise ConfigError(f"learners: {count} need a GPU each, but there are {gpus}; lower it, or set device=cpu")
        config = session_config(device_count={"CPU": count, "GPU": count * bool(gpus)})
        devices = {rank: f"/device:{'GPU' if gpus else 'CPU'}:{rank}" for rank in range(count)}
        self._session = LearnerSession(tf.compat.v1.Session(graph=tf.Graph(), config=config), devices)

    def run(self, function: Function, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._session.prepare(function)
        return self._session.run(function, arrays)

    def close(self) -> None:
        self._session.close()
