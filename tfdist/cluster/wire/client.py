"""The gRPC client for the service of the chief or of a ps."""

import hmac
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from tfdist.cluster.wire import calls
from tfdist.cluster.wire.calls import CHIEF, PROOF_KEY, Refused, Service, Unreachable
from tfdist.cluster.wire.credentials import CERTIFICATE_NAME, Credentials, derived_authority_of
from tfdist.cluster.wire.token import DEFAULT_FILE, TOKEN_VARIABLE
from tfdist.config.values import split_address
from tfdist.core.errors import ClusterError

_OPTIONS = (
    *calls.CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # By default a chief that comes back could go unnoticed for two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
)
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)
_FAILED_HANDSHAKE = re.compile(r"failed to connect.*(handshake|ssl|tls|closed|reset|end of tcp|pipe)", re.IGNORECASE)
LONG_SECONDS = calls.POLL_SECONDS + 300  # enough for the largest message; pings find a dead chief much sooner
_RECONNECT_SECONDS = 1.0
_RETRY_SECONDS = 0.2
_PROBE_SECONDS = 2.0

OnUnreachable = Callable[[Unreachable], None]


class Client:
    """A connection to one server, which is opened at the first call. Only `close` may be called from another thread.

    While `unix_socket` exists, the client uses it in place of `address`, which saves the cost of TLS on one machine.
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
        self._methods: dict[str, Any] = {}
        self._connected_at = 0.0

    def call(self, name: str, request: Message, timeout: float | None = LONG_SECONDS) -> Any:
        """Makes one call and returns the reply. Raises `Refused`, `Forgotten`, `Unreachable` or `Closed`."""
        try:
            reply, call = self._method(name).with_call(request.SerializeToString(), timeout, self._proof())
        except grpc.RpcError as error:
            raise self._error_for(name, error.code(), error.details() or error.code().name) from None
        self._check_proof(call.trailing_metadata())
        return reply

    def stream(self, name: str, requests: Iterator[bytes]) -> Iterator[Any]:
        """Makes a streaming call, and yields its replies. Another thread sends `requests`. Raises as `call` does."""
        call = self._method(name)(requests, metadata=self._proof())
        try:
            for number, reply in enumerate(call):
                if number == 0:
                    self._check_proof(call.initial_metadata())
                yield reply
        except grpc.RpcError as error:
            raise self._error_for(name, error.code(), error.details() or error.code().name) from None
        finally:
            call.cancel()

    def _proof(self) -> tuple[tuple[str, str], ...]:
        return () if self._credentials.is_open else ((PROOF_KEY, self._credentials.keys.caller_proof),)

    def _check_proof(self, metadata: Any) -> None:
        given = dict(metadata).get(PROOF_KEY, "")
        if not (self._credentials.is_open or hmac.compare_digest(given, self._credentials.keys.server_proof)):
            raise _wrong_token(self._server, self._credentials)

    def call_until_answered(
        self, name: str, request: Message, timeout: float = LONG_SECONDS, on_unreachable: OnUnreachable | None = None
    ) -> Any:
        """Repeats a call until the server answers, `on_unreachable` raises, or the client is closed."""
        while True:
            try:
                return self.call(name, request, timeout)
            except Unreachable as error:
                if on_unreachable and not self._closed.is_set():
                    on_unreachable(error)
            self._closed.wait(_RETRY_SECONDS)

    def close(self) -> None:
        """Closes the connection, which also ends a call that another thread is making."""
        self._closed.set()
        self._disconnect()

    def _method(self, name: str) -> Any:
        with self._lock:
            if self._closed.is_set():
                raise calls.Closed(f"the connection to the {self._service.job} has been closed")
            if self._channel is None:
                self._channel = channel = self._open_channel()
                self._connected_at = time.monotonic()
                for rpc, call in self._service.calls.items():
                    path = f"/{self._service.name}/{rpc}"
                    make: Any = channel.stream_stream if call.is_stream else channel.unary_unary
                    self._methods[rpc] = make(path, response_deserializer=call.reply.FromString)
            return self._methods[name]

    def _open_channel(self) -> grpc.Channel:
        target = f"dns:///{self.address}"
        credentials = self._credentials
        if credentials.is_open:
            return grpc.insecure_channel(target, _OPTIONS)
        if self._unix_socket and _is_own_socket(self._unix_socket):
            return grpc.insecure_channel(calls.socket_target(self._unix_socket), _OPTIONS)
        identity = credentials.caller_identity or credentials.keys.identity
        authority = credentials.server_authority or credentials.keys.authority
        name = () if credentials.server_authority else (("grpc.ssl_target_name_override", CERTIFICATE_NAME),)
        tls = grpc.ssl_channel_credentials(authority, identity.key, identity.certificate)
        return grpc.secure_channel(target, tls, (*_OPTIONS, *name))

    def _close_channel(self) -> None:
        assert self._channel
        self._channel.close()

    def _disconnect(self) -> None:
        with self._lock:
            if self._channel:
                self._close_channel()
            self._channel = None

    def _error_for(self, name: str, code: grpc.StatusCode, details: str) -> ClusterError:
        if code == grpc.StatusCode.NOT_FOUND:
            return calls.Forgotten(details)
        if code == grpc.StatusCode.UNAUTHENTICATED and not self._credentials.is_open:
            return _wrong_token(self._server, self._credentials)
        if code in _REFUSALS or (code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details):
            return Refused(f"{self._server} refused: {details}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            job = self._service.job
            return Refused(f"what listens at {self.address} is not a tfdist {job}, or too old for {name}; check it")
        if time.monotonic() - self._connected_at > _RECONNECT_SECONDS:
            self._disconnect()  # a fresh channel looks the name up at once; an old one backs off for minutes
        mismatch = _FAILED_HANDSHAKE.search(details) and _find_mismatch(self._server, self.address, self._credentials)
        return mismatch or Unreachable(f"{self._server} did not answer ({details})", details.rpartition(": ")[2])


def _is_own_socket(path: Path) -> bool:
    """Checks that a Unix socket exists in a folder of this user's. Another user could take a deleted folder's name."""
    try:
        return path.is_socket() and path.parent.lstat().st_uid == os.getuid()
    except OSError:
        return False


def _wrong_token(server: str, credentials: Credentials) -> Refused:
    """Returns the error for a wrong token, which says what to copy where. `server` is like "the chief at a:2222"."""
    assert credentials.token
    here = f"{credentials.token.place} on {socket.gethostname()}"
    keep_private = " (with mode 600)" if credentials.token.file else ""
    return Refused(
        f"the token is wrong: {server} holds a different one. Copy {DEFAULT_FILE} from the chief's host to "
        f"{here}{keep_private}, and start again. If the chief was given {TOKEN_VARIABLE} or security.token_file, "
        "copy that instead; the chief's log says which it uses."
    )


def _find_mismatch(server: str, address: str, credentials: Credentials) -> Refused | None:
    """Returns an error that says how the two ends' security settings differ, or None if trying again may help.

    The server's certificate is fetched without being verified, so it is used only to choose a message.
    """
    try:
        certificate = ssl.get_server_certificate(split_address(address), timeout=_PROBE_SECONDS)
        authority = derived_authority_of(certificate.encode())
    except (OSError, ValueError) as error:
        if getattr(error, "reason", None) != "WRONG_VERSION_NUMBER" or credentials.is_open:
            return None
        return calls.NotEncrypted(
            f"{server} does not encrypt or check a token: it runs with security.open, or is older than tfdist 0.3, or "
            "is another program. To use it as it is, set security.open=true here."
        )
    if credentials.is_open:
        return Refused(f"{server} needs a token, but security.open is set here. Set it on both, or on neither.")
    if credentials.server_authority:
        return Refused(f"{server} has no certificate of yours; unset security.tls_* here.") if authority else None
    if authority is None:
        return Refused(f"{server} has a certificate of its own; set security.tls_ca to the authority that signed it.")
    return None if authority == credentials.keys.authority_name else _wrong_token(server, credentials)
