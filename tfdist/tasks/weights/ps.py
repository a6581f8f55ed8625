"""The parameter server: a stock `tf.distribute.Server`, which tells the chief where it listens."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator

from tfdist.cluster.child import Supervised
from tfdist.cluster.resources import allow_open_files
from tfdist.config.addresses import split_address
from tfdist.quiet import import_tensorflow, silenced
from tfdist.tasks.launch import Launch
from tfdist.wire.calls import MAX_LANES
from tfdist.wire.server import refuse_taken_port


def main(launch: Launch, process: Supervised, cleanup: contextlib.ExitStack) -> None:
    tf, task = import_tensorflow(), launch.task
    port = split_address(task.address)[1] if task.address else 0
    allow_open_files(3 * MAX_LANES)
    refuse_taken_port("", port, "ps")
    with silenced():
        # It lists only itself, so it never waits for another task.
        cluster = tf.train.ClusterSpec({"ps": {task.index: f"localhost:{port}"}})
        server = tf.distribute.Server(cluster, job_name="ps", task_index=task.index, protocol="grpc", start=False)
        port = split_address(server.target.removeprefix("grpc://"))[1]
        held = launch.private and hold_to_loopback(port)
        server.start()
    connection, warnings = launch.connect(), []
    if launch.private and not held:
        warnings.append(f"this system cannot hold {task.name} to loopback, so block its port {port}.")
    connection.serve(lambda welcome: connection.idle(welcome, warnings), port)


def hold_to_loopback(port: int) -> bool:
    """TensorFlow's server listens on every interface, and runs any graph that it is sent."""
    if sys.platform != "linux":
        return False
    held = False
    for listener in _sockets_on(port, listening=True):
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError:
            return False
        held = True
        with contextlib.suppress(OSError):  # it does not block, so this ends with the backlog
            while True:
                listener.accept()[0].close()
    for connection in _sockets_on(port, listening=False):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)  # whoever got in before that
    return held


def _sockets_on(port: int, listening: bool) -> Iterator[socket.socket]:
    """Borrows this process's TCP sockets."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            borrowed = socket.socket(fileno=descriptor)
        except OSError:
            continue
        try:
            is_tcp = borrowed.family in (socket.AF_INET, socket.AF_INET6) and borrowed.type == socket.SOCK_STREAM
            if is_tcp and borrowed.getsockname()[1] == port:  # noqa: SIM102
                if bool(borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)) == listening:
                    yield borrowed
        finally:
            borrowed.detach()
