"""The ps task: a `tf.distribute.Server` whose variables hold the snapshots, and a service that guards them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from tfdist.cluster.processes.child import Supervised
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.ps.tensorflow_port import hold_to_loopback, shut_port
from tfdist.cluster.ps.variable import SessionVariables
from tfdist.cluster.task_start import Launch
from tfdist.cluster.wire import ps_pb2
from tfdist.cluster.wire.calls import MAX_LANES, PS
from tfdist.cluster.wire.listening import EVERY_INTERFACE, are_loopback, listen_hosts, refuse_taken_port
from tfdist.cluster.wire.server import Server, serving_health
from tfdist.config.addresses import split_address
from tfdist.core.quiet import import_tensorflow, silenced

_THREADS = 4  # each holds a copy of a snapshot while it answers


def main(launch: Launch, process: Supervised, cleanup: contextlib.ExitStack) -> None:
    """Serves the variables, and tells the chief on which port."""
    host, port = split_address(launch.task.address) if launch.task.address else ("", 0)
    hosts = listen_hosts(host) if host else launch.ps_listen_hosts
    allow_open_files(3 * MAX_LANES)
    warnings = []
    if launch.credentials.is_open:
        refuse_taken_port(EVERY_INTERFACE, port, "ps")

        def restrict(port: int) -> None:
            if are_loopback(hosts) and not hold_to_loopback(port):
                warnings.append(f"this system cannot hold {launch.task.name} to loopback, so block its port {port}.")

        tensorflow_server = _start_tensorflow_server(launch.task.index, port, restrict)
        port = _port_of(tensorflow_server)
    else:
        tensorflow_server = _start_tensorflow_server(launch.task.index, 0, shut_port)
        server = Server(
            PS,
            _PsService(SessionVariables(tensorflow_server.target, launch.task.index)).answer,
            hosts,
            port,
            launch.credentials.for_ps(),
            on_error=lambda call, error: process.warn(f"{call} failed: {error!r}"),
            unix_socket=launch.scratch / launch.task.name,
            threads=_THREADS,
        )
        cleanup.callback(server.close)
        port = server.port
    if launch.health_port:
        cleanup.enter_context(serving_health(PS, launch.health_port))
    connection = launch.connect()
    connection.serve(lambda welcome: connection.idle(welcome, warnings), port)


def _start_tensorflow_server(index: int, port: int, restrict: Callable[[int], None]) -> Any:
    tf = import_tensorflow()
    with silenced():
        # It lists only itself, so it never waits for another task.
        cluster = tf.train.ClusterSpec({"ps": {index: f"localhost:{port}"}})
        server = tf.distribute.Server(cluster, job_name="ps", task_index=index, protocol="grpc", start=False)
        restrict(_port_of(server))
        server.start()
    return server


def _port_of(tensorflow_server: Any) -> int:
    return split_address(tensorflow_server.target.removeprefix("grpc://"))[1]


class _PsService:
    """Answers the calls of `ps.proto`. It reads a variable once after each write, however many workers ask for it."""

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
