"""The ps task: a `tf.distribute.Server` whose variables hold the weights, and a gRPC service that guards them.

TensorFlow's own port listens on every interface, and runs any graph that it is sent. So the task restricts that port
after making the server, and before starting it.
"""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.message import Message

from tfdist.cluster.processes.child import SupervisorLink
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.ps.variables import SessionVariables
from tfdist.cluster.task_start import Launch
from tfdist.cluster.wire import ps_pb2, server
from tfdist.cluster.wire.calls import MAX_LANES, PS
from tfdist.config.values import split_address
from tfdist.core.errors import ConfigError
from tfdist.core.quiet import import_tensorflow, silenced

_THREADS = 4  # few, because each thread holds a copy of a snapshot while it answers

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"


def main(launch: Launch, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    """Runs a ps task: serves its variables, and tells the chief on which port."""
    host, port = split_address(launch.task.address) if launch.task.address else ("", 0)
    hosts = server.listen_hosts(host) if host else launch.ps_listen_hosts
    allow_open_files(3 * MAX_LANES)
    warnings = []
    if launch.credentials.is_open:
        server.refuse_taken_port(server.EVERY_INTERFACE, port, "ps")

        def restrict(port: int) -> None:
            if server.are_loopback(hosts) and not hold_to_loopback(port):
                warnings.append(f"this system cannot hold {launch.task.name} to loopback, so block its port {port}.")

        tensorflow_server = _start_tensorflow_server(launch.task.index, port, restrict)
        port = _port_of(tensorflow_server)
    else:
        tensorflow_server = _start_tensorflow_server(launch.task.index, 0, shut_port)
        service = server.Server(
            PS,
            _PsService(SessionVariables(tensorflow_server.target, launch.task.index)).answer,
            hosts,
            port,
            launch.credentials.for_ps(),
            on_error=lambda call, error: process.warn(f"{call} failed: {error!r}"),
            unix_socket=launch.scratch / launch.task.name,
            threads=_THREADS,
        )
        cleanup.callback(service.close)
        port = service.port
    if launch.health_port:
        cleanup.enter_context(server.serving_health(PS, launch.health_port))
    connection = launch.connect()
    connection.serve(lambda welcome: connection.idle(welcome, warnings), port)


def _start_tensorflow_server(index: int, port: int, restrict: Callable[[int], None]) -> Any:
    tf = import_tensorflow()
    with silenced():
        # The server lists only itself, so it never waits for another task.
        cluster = tf.train.ClusterSpec({"ps": {index: f"localhost:{port}"}})
        tensorflow_server = tf.distribute.Server(cluster, "ps", index, protocol="grpc", start=False)
        restrict(_port_of(tensorflow_server))
        tensorflow_server.start()
    return tensorflow_server


def _port_of(tensorflow_server: Any) -> int:
    return split_address(tensorflow_server.target.removeprefix("grpc://"))[1]


class _PsService:
    """Answers the calls of `ps.proto`. A variable's value is cached between writes, since every worker asks for it."""

    def __init__(self, variables: SessionVariables) -> None:
        self._variables = variables
        self._replies: dict[str, ps_pb2.ReadReply] = {}  # by variable
        self._lock = threading.Lock()

    def answer(self, name: str, request: Message) -> Message:
        with self._lock:
            if isinstance(request, ps_pb2.WriteRequest):
                self._replies.pop(request.variable, None)
                self._variables.write(request.variable, request.data)
                return ps_pb2.WriteReply()
            assert isinstance(request, ps_pb2.ReadRequest)
            if request.head_only:
                return ps_pb2.ReadReply(data=self._variables.read_head(request.variable))
            if request.variable not in self._replies:
                self._replies[request.variable] = ps_pb2.ReadReply(data=self._variables.read(request.variable))
            return self._replies[request.variable]


def shut_port(port: int) -> None:
    """Makes TensorFlow's port refuse every connection. A session in this process still reaches the server."""
    is_shut = False
    for listener in _sockets_on(port, connected=False):
        with contextlib.suppress(OSError):  # only Linux can shut a listening socket down
            listener.shutdown(socket.SHUT_RDWR)
        os.dup2(os.pipe()[0], listener.fileno(), inheritable=False)  # closes it, and leaves gRPC a silent descriptor
        is_shut = True
    if not is_shut:
        raise ConfigError(
            "TensorFlow's port cannot be shut on this system; use Linux or WSL2, or set security.open=true"
        )
    _drop_connections(port)


def hold_to_loopback(port: int) -> bool:
    """Makes TensorFlow's port refuse connections from other hosts. Returns False if this system cannot do that."""
    if sys.platform != "linux":
        return False
    is_held = False
    for listener in _sockets_on(port, connected=False):
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError:
            return False
        is_held = True
        with contextlib.suppress(OSError):  # the socket does not block, so the loop ends with its backlog
            while True:
                listener.accept()[0].close()
    _drop_connections(port)
    return is_held


def _drop_connections(port: int) -> None:
    """Drops the connections that TensorFlow accepted before its port was restricted."""
    for connection in _sockets_on(port, connected=True):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _sockets_on(port: int, connected: bool) -> Iterator[socket.socket]:
    """Yields this process's connected, or else unconnected, TCP sockets on a local port, without owning them."""
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.name == "posix" else ()):
        try:
            borrowed = socket.socket(fileno=descriptor)
        except OSError:
            continue
        try:
            is_tcp = borrowed.family in (socket.AF_INET, socket.AF_INET6) and borrowed.type == socket.SOCK_STREAM
            if is_tcp and borrowed.getsockname()[1] == port and _has_peer(borrowed) == connected:
                yield borrowed
        finally:
            borrowed.detach()


def _has_peer(borrowed: socket.socket) -> bool:
    try:
        borrowed.getpeername()
    except OSError:
        return False
    return True
