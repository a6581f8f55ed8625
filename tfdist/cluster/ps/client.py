"""Reaches the variables of a ps from another process."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from tfdist.cluster.ps.variable import ServerLost, SessionVariables, Variables, call_seconds
from tfdist.cluster.spec import Task
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire import ps_pb2
from tfdist.cluster.wire.calls import PS, Refused, Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.addresses import join_address


@dataclass(frozen=True)
class PsConnector:
    """Connects one process to any ps of its run."""

    credentials: Credentials
    child_host: str
    """Where this process reaches a ps that the chief has started itself."""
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
    """The `Variables` of a ps task, through its service."""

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
