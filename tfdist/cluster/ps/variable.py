"""Reads and writes the variables of a `tf.distribute.Server`, each of which holds one snapshot as bytes."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tfdist.config.addresses import split_address
from tfdist.core.errors import ClusterError
from tfdist.core.quiet import import_tensorflow
from tfdist.core.shutdown import holding_exit
from tfdist.policy.quick_calls import SessionCall

if TYPE_CHECKING:
    import tensorflow as tf

HEAD_BYTES = 96  # enough of a snapshot to hold its session and version
_SLOWEST_BYTES_PER_SECOND = 5e6


class ServerLost(ClusterError):
    """The parameter server did not answer in time, or holds nothing."""


class Variables(Protocol):
    """The variables of one parameter server, by shared name. Each call may raise `ServerLost`. Not thread-safe."""

    def write(self, name: str, data: bytes) -> None: ...

    def read(self, name: str, expected_bytes: int = 0) -> bytes:
        """Returns no bytes if the variable has not been written. `expected_bytes` lengthens the deadline."""

    def read_head(self, name: str) -> bytes:
        """Returns the first `HEAD_BYTES` of what `read` would."""

    def close(self, wait_seconds: float = 0) -> None: ...


def call_seconds(lease_seconds: float, size: int) -> float:
    """Returns the deadline for a call that carries `size` bytes."""
    return min(lease_seconds, 10.0) + size / _SLOWEST_BYTES_PER_SECOND


class _Calls(NamedTuple):
    write: SessionCall
    read: SessionCall
    read_head: SessionCall


class SessionVariables:
    """The `Variables` of the TensorFlow server at `target`, which is in this process if there is no `lease_seconds`.

    It has its own graph and session, so that the process's TensorFlow state is untouched.
    """

    @holding_exit()
    def __init__(self, target: str, index: int, lease_seconds: float | None = None) -> None:
        self._tf = import_tensorflow()
        self._target = target
        self._task = f"/job:ps/task:{index}"
        self._lease_seconds = lease_seconds
        self._session: tf.compat.v1.Session | None = None
        self._calls: dict[str, _Calls] = {}

    def write(self, name: str, data: bytes) -> None:
        with self._connected(name, len(data)) as calls:
            calls.write(np.frombuffer(data, np.uint8))

    def read(self, name: str, expected_bytes: int = 0) -> bytes:
        with self._connected(name, expected_bytes) as calls:
            return self._fetch(calls.read)

    def read_head(self, name: str) -> bytes:
        with self._connected(name, 0) as calls:
            return self._fetch(calls.read_head)

    def _fetch(self, call: SessionCall) -> bytes:
        try:
            return call()[0].tobytes()
        except self._tf.errors.FailedPreconditionError:  # the variable has not been written
            return b""

    def _make_calls(self, session: tf.compat.v1.Session, name: str) -> _Calls:
        tf = self._tf
        with session.graph.as_default(), tf.device(f"{self._task}/device:CPU:0"):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.uint8, shape=[None], shared_name=name)
            new_value = tf.compat.v1.placeholder(tf.uint8, [None])
            write = tf.raw_ops.AssignVariableOp(resource=handle, value=new_value)
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.uint8)
            head = tf.raw_ops.Slice(input=value, begin=[0], size=[HEAD_BYTES])
        reads = (SessionCall(session, fetches=[tensor.name]) for tensor in (value, head))
        return _Calls(SessionCall(session, feeds=[new_value.name], targets=[write.name]), *reads)

    @contextlib.contextmanager
    def _connected(self, name: str, size: int) -> Iterator[_Calls]:
        try:
            with holding_exit():
                self._session = self._session or self._connect(size)
                if name not in self._calls:
                    self._calls[name] = self._make_calls(self._session, name)
                yield self._calls[name]
        except (OSError, self._tf.errors.OpError) as error:
            self.close()
            reason = getattr(error, "strerror", None) or getattr(error, "message", None) or str(error)
            raise ServerLost(reason.strip().splitlines()[0][:200]) from None

    def _connect(self, size: int) -> tf.compat.v1.Session:
        # Without the filter, it waits for a server at every address in the ClusterSpec.
        config = self._tf.compat.v1.ConfigProto(device_filters=[self._task])
        if self._lease_seconds:
            host, port = split_address(self._target.removeprefix("grpc://"))
            # TensorFlow would wait out the whole timeout for a server that is plainly not there.
            socket.create_connection((host, port), timeout=2).close()
            _bypass_proxy(host)
            config.operation_timeout_in_ms = int(1000 * call_seconds(self._lease_seconds, size))
            config.rpc_options.disable_session_connection_sharing = True
        return self._tf.compat.v1.Session(self._target, self._tf.Graph(), config)

    def close(self, wait_seconds: float = 0) -> None:
        """Closing tells the server, which may be frozen, so it is left to another thread."""
        session, calls, self._session, self._calls = self._session, self._calls, None, {}
        if session is not None:
            thread = threading.Thread(target=_close_quietly, args=(session, calls), name="tfdist-close", daemon=True)
            thread.start()
            thread.join(wait_seconds)


def _close_quietly(session: tf.compat.v1.Session, calls: dict[str, _Calls]) -> None:
    """The calls go last: while the session is open, deleting one would wait for the server too."""
    with holding_exit(), contextlib.suppress(Exception):
        session.close()
    calls.clear()


def _bypass_proxy(host: str) -> None:
    """TensorFlow's gRPC takes no channel options, so only the environment can keep it off a proxy."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        setting, fallback = "no_grpc_proxy", "no_proxy"
        exempt = os.environ.get(setting, os.environ.get(fallback, "")).split(",")
        if host not in exempt:
            os.environ[setting] = ",".join(filter(None, [*exempt, host]))
