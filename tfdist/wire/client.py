"""Calls the chief's service."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from tfdist.wire.calls import (
    CALLS,
    CHANNEL_OPTIONS,
    MAX_MESSAGE_BYTES,
    POLL_SECONDS,
    SERVICE,
    Closed,
    Forgotten,
    Refused,
    Unreachable,
)
from tfdist.wire.credentials import Credentials

_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # By default a chief that comes back could go unnoticed for two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
)
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAUTHENTICATED)
LONG_SECONDS = POLL_SECONDS + 300  # enough for the largest message; pings find a dead chief much sooner
_RECONNECT_SECONDS = 1.0
_RETRY_SECONDS = 0.2

OnUnreachable = Callable[[Unreachable], None]


class Client:
    """Not thread-safe."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address, self._credentials, self._closed = address, credentials, threading.Event()
        self._connect()

    def _connect(self) -> None:
        target, held = f"dns:///{self.address}", self._credentials
        if held.authority:
            tls = grpc.ssl_channel_credentials(held.authority, held.key, held.certificate)
            self._channel = grpc.secure_channel(target, tls, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        self._connected_at = time.monotonic()
        self._methods = {
            name: self._channel.unary_unary(f"/{SERVICE}/{name}", response_deserializer=call.reply.FromString)
            for name, call in CALLS.items()
        }

    def call(self, name: str, request: Message, timeout: float = LONG_SECONDS) -> Any:
        """One attempt. Raises `Refused`, `Forgotten` or `Unreachable`."""
        data = request.SerializeToString()
        if len(data) > MAX_MESSAGE_BYTES:
            raise Refused(
                f"a report of {len(data) / 2**20:,.0f} MiB is over the limit of {MAX_MESSAGE_BYTES // 2**20:,} MiB; "
                "lower algorithm.unroll_steps or envs_per_worker"
            )
        try:
            return self._methods[name](data, timeout=timeout, metadata=self._credentials.metadata)
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
        if code == grpc.StatusCode.NOT_FOUND:
            raise Forgotten(details)
        if code in _REFUSALS or (code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details):
            raise Refused(f"the chief at {self.address} refused: {details}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise Refused(f"what listens at {self.address} is not a tfdist chief, or too old for {name}; check it")
        if time.monotonic() - self._connected_at > _RECONNECT_SECONDS and not self._closed.is_set():
            self._channel.close()  # a fresh channel looks the name up at once; an old one backs off for minutes
            self._connect()
        raise Unreachable(f"the chief at {self.address} did not answer ({details or code.name})")

    def call_until_answered(
        self, name: str, request: Message, timeout: float = LONG_SECONDS, on_unreachable: OnUnreachable | None = None
    ) -> Any:
        """The one retry loop. It ends when `on_unreachable` raises, the client is closed, or the process is ended."""
        while True:
            try:
                return self.call(name, request, timeout)
            except Unreachable as error:
                if on_unreachable and not self._closed.is_set():
                    on_unreachable(error)
            if self._closed.wait(_RETRY_SECONDS):
                raise Closed("the connection to the chief has been closed")

    def close(self) -> None:
        """Another thread may call this, to end a call that is under way."""
        self._closed.set()
        self._channel.close()
