"""The private socket between a group of a worker's envs (a lane) and its host's relay, and its messages.

The lane sends a `Hello`, which is answered with None. Then it sends a `Finished` again and again, which is answered
with a `NextWork`, and in between any `StepsSoFar`, which is answered with None. Any answer may instead be the error
that ends the lane's work.
"""

import contextlib
import os
import pickle
import socket
import struct
from typing import Any, NamedTuple

from tfdist.cluster.relay.memory import SharedFile, Span

_LENGTH = struct.Struct("<Q")


class Hello(NamedTuple):
    """The first message on a channel, which tells the relay which worker and which group of its envs has opened it."""

    welcome: bytes
    """The chief's serialised reply to the worker's request to join the run, which holds the worker's id."""
    lane: int


class StepsSoFar(NamedTuple):
    """A worker's message that says how many env steps it has taken for a piece of work that is not finished."""

    assignment: int
    steps: int


class Finished(NamedTuple):
    """A worker's message that says where in shared memory its finished report lies. New memory is sent with it."""

    assignment: int
    spans: list[Span]


class NextWork(NamedTuple):
    """The relay's message that gives a worker its next piece of work. Any new weights are sent with it, as a file."""

    assignment: bytes


class Channel:
    """Sends and receives messages on a Unix socket, each with at most one shared file. Raises `OSError` once closed."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._pid = os.getpid()

    def send(self, message: Any, file: SharedFile | None = None) -> None:
        data = pickle.dumps(message)
        data = _LENGTH.pack(len(data)) + data
        sent = socket.send_fds(self._socket, [data], [file.descriptor]) if file else 0
        if sent < len(data):
            self._socket.sendall(memoryview(data)[sent:])

    def receive(self) -> tuple[Any, int | None]:
        """Waits for a message. Returns it with the descriptor of any file that came too, for the caller to close."""
        head, descriptors, _, _ = socket.recv_fds(self._socket, _LENGTH.size, 1)
        (size,) = _LENGTH.unpack(head + self._read(_LENGTH.size - len(head)))
        return pickle.loads(self._read(size)), next(iter(descriptors), None)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionResetError("the other end has closed the channel")
            rest = rest[count:]
        return data

    def close(self) -> None:
        """Closes the channel, which also ends a wait in another thread."""
        if os.getpid() == self._pid:  # an env's forked child may get here as it exits, and shares the socket
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
