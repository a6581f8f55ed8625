"""The ps task: a `tf.distribute.Server` whose variables hold the weights, and a gRPC service that guards them.

TensorFlow's own port listens on every interface, and runs any graph that it is sent. So the task restricts that port
after making the server, and before starting it.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from tfdist.cluster.processes.child import SupervisorLink
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.ps.variables import SessionVariables
from tfdist.cluster.task_start import Launch
from tfdist.cluster.tensorflow_ports import restrict_open_port, shut_port
from tfdist.cluster.wire import ps_pb2, server
from tfdist.cluster.wire.calls import MAX_LANES, PS
from tfdist.config.values import split_address
from tfdist.core.quiet import import_tensorflow, silenced

_THREADS = 4  # few, because each thread holds a copy of a snapshot while it answers


def main(launch: Launch, process: SupervisorLink, cleanup: contextlib.ExitStack) -> None:
    """Runs a ps task: serves its variables, and tells the chief on which port."""
    host, port = split_address(launch.task.address) if launch.task.address else ("", 0)
    hosts = server.listen_hosts(host) if host else launch.ps_listen_hosts
    allow_open_files(3 * MAX_LANES)
    warnings: list[str] = []
    if launch.credentials.is_open:
        server.refuse_taken_port(server.EVERY_INTERFACE, port, "ps")

        def restrict(port: int) -> None:
            warnings.extend(restrict_open_port(launch.task.name, hosts, port))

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
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        tensorflow_server = tf.distribute.Server(cluster, "ps", index, "grpc", config, start=False)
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
