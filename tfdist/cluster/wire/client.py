"""Calls the service of the chief or of a ps."""

from __future__ import annotations

import hmac
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from tfdist.cluster.wire.calls import (
    CHANNEL_OPTIONS,
    CHIEF,
    MAX_MESSAGE_BYTES,
    POLL_SECONDS,
    PROOF_KEY,
    Closed,
    Forgotten,
    Refused,
    Service,
    Unreachable,
)
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.keys import CERTIFICATE_NAME
from tfdist.cluster.wire.listening import socket_target
from tfdist.cluster.wire.mismatch import find_mismatch, wrong_token
from tfdist.core.errors import ClusterError

_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # By default a chief that comes back could go unnoticed for two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
)
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)
_FAILED_HANDSHAKE = re.compile(r"failed to connect.*(handshake|ssl|tls|closed|reset|end of tcp|pipe)", re.IGNORECASE)
LONG_SECONDS = POLL_SECONDS + 300  # enough for the largest message; pings find a dead chief much sooner
_RECONNECT_SECONDS = 1.0
_RETRY_SECONDS = 0.2

OnUnreachable = Callable[[Unreachable], None]


class Client:
    """Connects at its first call. Only `close` may be called from another thread.

    It uses `unix_socket` in place of `address` while that exists, which spares the cost of TLS on one machine.
    """

    def __init__(
        self, address: str, credentials: Credentials, *, service: Service = CHIEF, unix_socket: Path | None = None
    ) -> None:
        self.address = address
        self._credentials = credentials
        self._service = service
        self._unix_socket = unix_socket
        self._server = f"the {service.job} at {address}"
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._methods: dict[str, grpc.UnaryUnaryMultiCallable] = {}
        self._connected_at = 0.0

    def call(self, name: str, request: Message, timeout: float | None = LONG_SECONDS) -> Any:
        """Makes one attempt. Raises `Refused`, `Forgotten`, `Unreachable` or `Closed`."""
        data = request.SerializeToString()
        if len(data) > MAX_MESSAGE_BYTES:
            raise Refused(
                f"a report of {len(data) / 2**20:,.0f} MiB is over the limit of {MAX_MESSAGE_BYTES // 2**20:,} MiB; "
                "lower algorithm.unroll_steps or envs_per_worker"
            )
        keys = None if self._credentials.is_open else self._credentials.keys
        metadata = ((PROOF_KEY, keys.caller_proof),) if keys else ()
        try:
            reply, call = self._method(name).with_call(data, timeout=timeout, metadata=metadata)
        except grpc.RpcError as error:
            raise self._error_for(name, error.code(), error.details() or error.code().name) from None
        if keys and not hmac.compare_digest(dict(call.trailing_metadata()).get(PROOF_KEY, ""), keys.server_proof):
            raise wrong_token(self._server, self._credentials)
        return reply

    def call_until_answered(
        self,
        name: str,
        request: Message,
        timeout: float | None = LONG_SECONDS,
        on_unreachable: OnUnreachable | None = None,
    ) -> Any:
        """The one retry loop. It ends when `on_unreachable` raises, the client is closed, or the process is ended."""
        while True:
            try:
                return self.call(name, request, timeout)
            except Unreachable as error:
                if on_unreachable and not self._closed.is_set():
                    on_unreachable(error)
            self._closed.wait(_RETRY_SECONDS)

    def close(self) -> None:
        """Also ends a call that another thread has under way."""
        self._closed.set()
        self._disconnect()

    def _method(self, name: str) -> grpc.UnaryUnaryMultiCallable:
        with self._lock:
            if self._closed.is_set():
                raise Closed(f"the connection to the {self._service.job} has been closed")
            if self._channel is None:
                self._channel = channel = self._open_channel()
                self._connected_at = time.monotonic()
                self._methods = {
                    rpc: channel.unary_unary(
                        f"/{self._service.name}/{rpc}", response_deserializer=call.reply.FromString
                    )
                    for rpc, call in self._service.calls.items()
                }
            return self._methods[name]

    def _open_channel(self) -> grpc.Channel:
        target = f"dns:///{self.address}"
        credentials = self._credentials
        if credentials.is_open:
            return grpc.insecure_channel(target, _OPTIONS)
        if self._unix_socket and _is_own_socket(self._unix_socket):
            return grpc.insecure_channel(socket_target(self._unix_socket), _OPTIONS)
        identity = credentials.caller_identity or credentials.keys.identity
        authority = credentials.server_authority or credentials.keys.authority
        name = () if credentials.server_authority else (("grpc.ssl_target_name_override", CERTIFICATE_NAME),)
        tls = grpc.ssl_channel_credentials(authority, identity.key, identity.certificate)
        return grpc.secure_channel(target, tls, (*_OPTIONS, *name))

    def _disconnect(self) -> None:
        with self._lock:
            if self._channel:
                self._channel.close()
            self._channel = None

    def _error_for(self, name: str, code: grpc.StatusCode, details: str) -> ClusterError:
        if code == grpc.StatusCode.NOT_FOUND:
            return Forgotten(details)
        if code == grpc.StatusCode.UNAUTHENTICATED and not self._credentials.is_open:
            return wrong_token(self._server, self._credentials)
        if code in _REFUSALS or (code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details):
            return Refused(f"{self._server} refused: {details}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            job = self._service.job
            return Refused(f"what listens at {self.address} is not a tfdist {job}, or too old for {name}; check it")
        if time.monotonic() - self._connected_at > _RECONNECT_SECONDS:
            self._disconnect()  # a fresh channel looks the name up at once; an old one backs off for minutes
        mismatch = _FAILED_HANDSHAKE.search(details) and find_mismatch(self._server, self.address, self._credentials)
        return mismatch or Unreachable(f"{self._server} did not answer ({details})", details.rpartition(": ")[2])


def _is_own_socket(path: Path) -> bool:
    """After the temporary folder has been cleaned, the socket is gone, and another user could take its name."""
    try:
        return path.is_socket() and path.parent.lstat().st_uid == os.getuid()
    except OSError:
        return False
