"""Reads and writes the variables of a parameter server, each of which holds one snapshot of the weights as bytes."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from google.protobuf.message import Message

from tfdist.cluster.spec import Task
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire import ps_pb2
from tfdist.cluster.wire.calls import PS, Refused, Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.values import join_address, split_address
from tfdist.core.errors import ClusterError
from tfdist.core.quiet import import_tensorflow
from tfdist.core.threads import holding_exit
from tfdist.policy.quick_calls import SessionCall

if TYPE_CHECKING:
    import tensorflow as tf

HEAD_BYTES = 96  # enough of a snapshot to hold its session and version
_SLOWEST_BYTES_PER_SECOND = 5e6


class ServerLost(ClusterError):
    """Raised when a parameter server does not answer in time, or holds no snapshot."""


class Variables(Protocol):
    """The variables of one parameter server, by shared name. Each call may raise `ServerLost`. Not thread-safe."""

    def write(self, name: str, data: bytes) -> None: ...

    def read(self, name: str, expected_bytes: int = 0) -> bytes:
        """Returns a variable's bytes, which are empty before the first write. `expected_bytes` extends the deadline."""

    def read_head(self, name: str) -> bytes:
        """Returns the first `HEAD_BYTES` bytes of a variable."""

    def close(self, wait_seconds: float = 0) -> None: ...


def call_seconds(lease_seconds: float, size: int) -> float:
    """Returns the timeout, in seconds, for a call to a parameter server that carries `size` bytes."""
    return min(lease_seconds, 10.0) + size / _SLOWEST_BYTES_PER_SECOND


class SessionVariables:
    """Accesses the variables of a `tf.distribute.Server` through a TensorFlow session of its own.

    `lease_seconds` sets the deadlines. Leave it out for a server that runs in this process. `index` is the server's
    task index, or None if that is not known.
    """

    @holding_exit()
    def __init__(self, target: str, index: int | None, lease_seconds: float | None = None) -> None:
        self._tf = import_tensorflow()
        self._target = target
        self._task = "/job:ps" if index is None else f"/job:ps/task:{index}"
        self._lease_seconds = lease_seconds
        self._session: tf.compat.v1.Session | None = None
        self._calls: dict[str, dict[str, SessionCall]] = {}  # by variable and by action

    def write(self, name: str, data: bytes) -> None:
        self._run("write", name, len(data), np.frombuffer(data, np.uint8))

    def read(self, name: str, expected_bytes: int = 0) -> bytes:
        return self._run("read", name, expected_bytes)

    def read_head(self, name: str) -> bytes:
        return self._run("read_head", name, 0)

    def _run(self, action: str, name: str, size: int, *feeds: np.ndarray) -> bytes:
        """Connects if that is needed, runs one action on a variable, and returns the bytes that it fetches."""
        try:
            with holding_exit():
                self._session = self._session or self._connect(size)
                if name not in self._calls:
                    self._calls[name] = self._make_calls(self._session, name)
                return b"".join(array.tobytes() for array in self._calls[name][action](*feeds))
        except (OSError, self._tf.errors.OpError) as error:
            if self._session and not feeds and isinstance(error, self._tf.errors.FailedPreconditionError):
                return b""  # the variable has not been written
            self.close()
            reason = getattr(error, "strerror", None) or getattr(error, "message", None) or str(error)
            raise ServerLost(reason.strip().splitlines()[0][:200]) from None

    def _make_calls(self, session: tf.compat.v1.Session, name: str) -> dict[str, SessionCall]:
        tf = self._tf
        with session.graph.as_default(), tf.device(f"{self._task}/device:CPU:0"):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.uint8, shape=[None], shared_name=name)
            new_value = tf.compat.v1.placeholder(tf.uint8, [None])
            write = tf.raw_ops.AssignVariableOp(resource=handle, value=new_value)
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.uint8)
            head = tf.raw_ops.Slice(input=value, begin=[0], size=[HEAD_BYTES])
        return {
            "write": SessionCall(session, feeds=[new_value.name], targets=[write.name]),
            "read": SessionCall(session, fetches=[value.name]),
            "read_head": SessionCall(session, fetches=[head.name]),
        }

    def _connect(self, size: int) -> tf.compat.v1.Session:
        # Without the filter, the session waits for a server at every address in the ClusterSpec.
        config = self._tf.compat.v1.ConfigProto(device_filters=[self._task])
        if self._lease_seconds:
            host, port = split_address(self._target.removeprefix("grpc://"))
            # TensorFlow would wait out the whole timeout for a server that is plainly not there.
            socket.create_connection((host, port), timeout=2).close()
            bypass_proxy(host)
            config.operation_timeout_in_ms = int(1000 * call_seconds(self._lease_seconds, size))
            config.rpc_options.disable_session_connection_sharing = True
        return self._tf.compat.v1.Session(self._target, self._tf.Graph(), config)

    def close(self, wait_seconds: float = 0) -> None:
        """Closes the TensorFlow session in another thread, since a frozen server would block the call."""
        session = self._session
        calls = self._calls
        self._session = None
        self._calls = {}
        if session is not None:
            thread = threading.Thread(target=_close_quietly, args=(session, calls), name="tfdist-close", daemon=True)
            thread.start()
            thread.join(wait_seconds)


def _close_quietly(session: tf.compat.v1.Session, calls: dict[str, Any]) -> None:
    """Closes a TensorFlow session, ignoring errors, and then frees its callables, which would otherwise block."""
    with holding_exit(), contextlib.suppress(Exception):
        session.close()
    calls.clear()


def bypass_proxy(host: str) -> None:
    """Exempts `host` from the HTTP proxy. TensorFlow's gRPC can be told so only through the environment."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")  # noqa: SIM112
        if host not in exempt:
            os.environ["no_grpc_proxy"] = ",".join(filter(None, [*exempt, host]))  # noqa: SIM112


@dataclass(frozen=True)
class PsConnector:
    """Opens connections from this process to the parameter servers of its run."""

    credentials: Credentials
    child_host: str
    """The host at which this process reaches a ps that the chief has started itself."""
    scratch: Path | None
    """The folder in which a ps under the same supervisor has its Unix socket."""

    def connect(self, server: pb.ParameterServer, lease_seconds: float) -> Variables:
        address = join_address(server.host or self.child_host, server.port)
        if self.credentials.is_open:
            return SessionVariables(f"grpc://{address}", server.index, lease_seconds)
        unix_socket = self.scratch and self.scratch / Task("ps", server.index).name
        client = Client(address, self.credentials.for_ps(), service=PS, unix_socket=unix_socket)
        return ServiceVariables(client, lease_seconds)


class ServiceVariables:
    """Accesses the variables of a ps task through its gRPC service, which checks the token."""

    def __init__(self, client: Client, lease_seconds: float) -> None:
        self._client = client
        self._lease_seconds = lease_seconds

    def write(self, name: str, data: bytes) -> None:
        self._call("Write", ps_pb2.WriteRequest(variable=name, data=data), len(data))

    def read(self, name: str, expected_bytes: int = 0) -> bytes:
        return self._call("Read", ps_pb2.ReadRequest(variable=name), expected_bytes).data

    def read_head(self, name: str) -> bytes:
        return self._call("Read", ps_pb2.ReadRequest(variable=name, head_only=True), 0).data

    def close(self, wait_seconds: float = 0) -> None:
        self._client.close()

    def _call(self, name: str, request: Message, size: int) -> Any:
        try:
            return self._client.call(name, request, call_seconds(self._lease_seconds, size))
        except Unreachable as error:
            raise ServerLost(error.reason) from error
        except Refused as error:
            raise ServerLost(str(error)) from error
