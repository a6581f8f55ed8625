"""Restricts the port of a `tf.distribute.Server`, which listens on every interface and runs any graph."""

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator

from tfdist.core.errors import ConfigError

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"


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


def restrict_open_port(task: str, hosts: tuple[str, ...], port: int) -> list[str]:
    """Holds the port of an open cluster's task to loopback, if all its `hosts` are there. Returns any warnings."""
    if all(ipaddress.ip_address(host).is_loopback for host in hosts) and not hold_to_loopback(port):
        return [f"this system cannot hold {task} to loopback, so block its port {port}."]
    return []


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
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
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
