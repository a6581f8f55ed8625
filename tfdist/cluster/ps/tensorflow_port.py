"""Restricts the port of a `tf.distribute.Server`, which listens on every interface and runs any graph that it is sent.

Call these functions after the server is made, and before it is started.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator

from tfdist.core.errors import ConfigError

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"


def shut_port(port: int) -> None:
    """Makes the port refuse every connection. A session in this process still reaches the server."""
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
    """Makes the port refuse other hosts. Returns whether this system can do that."""
    if sys.platform != "linux":
        return False
    is_held = False
    for listener in _sockets_on(port, connected=False):
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError:
            return False
        is_held = True
        with contextlib.suppress(OSError):  # it does not block, so this ends with the backlog
            while True:
                listener.accept()[0].close()
    _drop_connections(port)
    return is_held


def _drop_connections(port: int) -> None:
    """The server has accepted connections since it was made, and would serve them once it is started."""
    for connection in _sockets_on(port, connected=True):
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _sockets_on(port: int, connected: bool) -> Iterator[socket.socket]:
    """Borrows this process's TCP sockets with that local port: those with a peer, or those without."""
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
