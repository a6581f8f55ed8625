"""Reads and writes snapshots in variables on a parameter server, which may be any `tf.distribute.Server`."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfdist.config.addresses import join_address
from tfdist.errors import ClusterError
from tfdist.policy.quick_calls import SessionCall
from tfdist.policy.snapshot import Snapshot
from tfdist.quiet import import_tensorflow
from tfdist.shutdown import holding_exit

if TYPE_CHECKING:
    import tensorflow as tf

_HEAD_BYTES = 96  # enough of a snapshot to hold its session and version
_SLOWEST_BYTES_PER_SECOND = 5e6


class ServerLost(ClusterError):
    """The parameter server did not answer in time, or holds nothing."""


class _Calls(NamedTuple):
    write: SessionCall
    read: SessionCall
    read_head: SessionCall
    is_set: SessionCall


class SnapshotVariables:
    """Those of one server, by shared name.

    It has its own graph and session, so that the process's TensorFlow state is untouched. Not thread-safe.
    """

    @holding_exit()
    def __init__(self, host: str, port: int, index: int, lease_seconds: float) -> None:
        self._tf = import_tensorflow()
        self._host, self._port, self._task = host, port, f"/job:ps/task:{index}"
        self._timeout_seconds = min(lease_seconds, 10.0)
        self._session: tf.compat.v1.Session | None = None
        self._calls: dict[str, _Calls] = {}

    def write(self, name: str, snapshot: Snapshot) -> None:
        with self._connected(name, len(snapshot.data)) as calls:
            calls.write(np.frombuffer(snapshot.data, np.uint8))

    def read(self, name: str, expected_bytes: int) -> Snapshot:
        with self._connected(name, expected_bytes) as calls:
            data = calls.read()[0].tobytes()
        try:
            return Snapshot.unpack(data)
        except (ValueError, KeyError, TypeError):
            raise ServerLost(f"{name} does not hold a snapshot") from None

    def holds(self, name: str, snapshot: Snapshot) -> bool:
        """A server that has restarted is empty."""
        with self._connected(name, len(snapshot.data)) as calls:
            return bool(calls.is_set()[0]) and calls.read_head()[0].tobytes() == snapshot.data[:_HEAD_BYTES]

    def _make_calls(self, session: tf.compat.v1.Session, name: str) -> _Calls:
        tf = self._tf
        with session.graph.as_default(), tf.device(f"{self._task}/device:CPU:0"):
            handle = tf.raw_ops.VarHandleOp(dtype=tf.uint8, shape=[None], shared_name=name)
            new_value = tf.compat.v1.placeholder(tf.uint8, [None])
            write = tf.raw_ops.AssignVariableOp(resource=handle, value=new_value)
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.uint8)
            head = tf.raw_ops.Slice(input=value, begin=[0], size=[_HEAD_BYTES])
            is_set = tf.raw_ops.VarIsInitializedOp(resource=handle)
        reads = (SessionCall(session, fetches=[tensor.name]) for tensor in (value, head, is_set))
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
        # TensorFlow would wait out the whole timeout for a server that is plainly not there.
        socket.create_connection((self._host, self._port), timeout=2).close()
        _bypass_proxy(self._host)
        config = self._tf.compat.v1.ConfigProto(
            device_filters=[self._task],  # or it waits for a server at every address in the ClusterSpec
            operation_timeout_in_ms=int(1000 * (self._timeout_seconds + size / _SLOWEST_BYTES_PER_SECOND)),
        )
        config.rpc_options.disable_session_connection_sharing = True
        return self._tf.compat.v1.Session(f"grpc://{join_address(self._host, self._port)}", self._tf.Graph(), config)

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
