"""Serves the calls of the chief or of a ps to those who hold the token, beside the standard health service."""

from __future__ import annotations

import contextlib
import hmac
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tfdist.cluster.wire.calls import (
    CHANNEL_OPTIONS,
    MAX_LANES,
    PROOF_KEY,
    BadReport,
    Forgotten,
    NotReady,
    Refused,
    Service,
)
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.listening import EVERY_INTERFACE, LOOPBACK, local_host, refuse_taken_port, socket_target
from tfdist.config.addresses import join_address
from tfdist.core.errors import ConfigError

Answer = Callable[[str, Message], Message]
"""Takes the name of a call and its request, and returns the reply."""

_MOST_CALLS = 2 * MAX_LANES + 16
_OWN_PORT = ("grpc.so_reuseport", 0)  # or two servers could share a port
_OPTIONS = (
    *CHANNEL_OPTIONS,
    _OWN_PORT,
    # By default gRPC cancels calls at random once 1,000 are queued, as when a large cluster reports at once.
    ("grpc.server.max_pending_requests", _MOST_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * _MOST_CALLS),
)


class Server:
    """Listens on `port` of each IP address in `hosts`, with TLS. Port 0 is any free one.

    Args:
        on_error: Hears of a call that raises an unexpected error.
        unix_socket: A path in a private folder, where it also listens, without TLS, for processes on this machine.
        threads: How many calls it answers at a time. They are started only as needed.
    """

    def __init__(
        self,
        service: Service,
        answer: Answer,
        hosts: tuple[str, ...],
        port: int,
        credentials: Credentials,
        *,
        on_error: Callable[[str, Exception], None],
        unix_socket: Path | None = None,
        threads: int = _MOST_CALLS,
    ) -> None:
        self._job = service.job
        self._threads = ThreadPoolExecutor(threads, "tfdist-call")
        guards = [] if credentials.is_open else [_TokenGuard(credentials.keys.caller_proof)]
        self._server = grpc.server(self._threads, None, guards, _OPTIONS, maximum_concurrent_rpcs=_MOST_CALLS)
        proof = () if credentials.is_open else ((PROOF_KEY, credentials.keys.server_proof),)
        handlers = {
            name: _handler(
                partial(answer, name), call.request, proof, partial(on_error, f"the {self._job}'s {name} call")
            )
            for name, call in service.calls.items()
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.name, handlers)])
        _add_health(self._server, service)
        for host in hosts:
            port = self._listen(host, port, credentials)
        self.port = port
        self.own_address = join_address(local_host(hosts), port)
        """Where the server's own children reach it, with no certificate of the user's."""
        if credentials.server_identity:
            self.own_address = join_address(LOOPBACK, self._listen(LOOPBACK, 0, credentials.without_own_certificates()))
        if unix_socket and not credentials.is_open:
            with contextlib.suppress(RuntimeError):  # some file systems hold no sockets, and callers then use TLS
                self._server.add_insecure_port(socket_target(unix_socket))
        self._server.start()

    def _listen(self, host: str, port: int, credentials: Credentials) -> int:
        refuse_taken_port(host, port, self._job)
        try:
            if credentials.is_open:
                return self._server.add_insecure_port(join_address(host, port))
            return self._server.add_secure_port(join_address(host, port), _tls(credentials))
        except RuntimeError:
            keys = ", and check that security.tls_key belongs to the certificate" if credentials.server_identity else ""
            raise ConfigError(
                f"the {self._job} cannot listen on port {port}; name another in cluster.{self._job}{keys}"
            ) from None

    def close(self) -> None:
        self._server.stop(2).wait(5)  # time for the replies that say that the run has ended
        self._threads.shutdown(wait=False)


@contextlib.contextmanager
def serving_health(service: Service, port: int) -> Iterator[None]:
    """Serves only the health check, without TLS, on every interface. Kubernetes' probes cannot speak TLS."""
    server = grpc.server(
        ThreadPoolExecutor(2, "tfdist-health"), options=[_OWN_PORT, ("grpc.max_receive_message_length", 1024)]
    )
    _add_health(server, service)
    try:
        server.add_insecure_port(join_address(EVERY_INTERFACE, port))
    except RuntimeError:
        raise ConfigError(
            f"the {service.job} cannot listen for health checks on port {port}; stop what holds it"
        ) from None
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait(5)


def _add_health(server: grpc.Server, service: Service) -> None:
    healthy = health.HealthServicer()
    healthy.set(service.name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(healthy, server)


def _tls(credentials: Credentials) -> grpc.ServerCredentials:
    """Callers must show a certificate, unless the user's own TLS is not mutual."""
    identity = credentials.server_identity or credentials.keys.identity
    callers = credentials.caller_authority or (None if credentials.server_identity else credentials.keys.authority)
    return grpc.ssl_server_credentials([(identity.key, identity.certificate)], callers, callers is not None)


class _TokenGuard(grpc.ServerInterceptor):
    """Refuses each call, but for the health check, that does not prove that its caller holds the token."""

    def __init__(self, proof: str) -> None:
        self._proof = proof.encode()

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], grpc.RpcMethodHandler], details: grpc.HandlerCallDetails
    ) -> grpc.RpcMethodHandler:
        given = os.fsencode(dict(details.invocation_metadata).get(PROOF_KEY, ""))
        if hmac.compare_digest(given, self._proof):
            return continuation(details)
        # Strangers are answered as streams, so that their messages, of whatever size, are never read.
        if details.method == "/grpc.health.v1.Health/Check":
            serving = health_pb2.HealthCheckResponse(status="SERVING").SerializeToString()
            return grpc.stream_unary_rpc_method_handler(lambda *_: serving)
        reason = "the caller does not hold the run's token, or is older than tfdist 0.3"
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
        )


def _handler(
    method: Callable[[Message], Message],
    request_type: type[Message],
    proof: tuple[tuple[str, str], ...],
    on_error: Callable[[Exception], None],
) -> grpc.RpcMethodHandler:
    def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
        context.set_trailing_metadata(proof)
        try:
            return method(request_type.FromString(data)).SerializeToString()
        except Forgotten as error:
            code, reason = grpc.StatusCode.NOT_FOUND, str(error)
        except NotReady as error:
            code, reason = grpc.StatusCode.UNAVAILABLE, str(error)
        except (BadReport, DecodeError) as error:
            code, reason = grpc.StatusCode.INVALID_ARGUMENT, str(error)
        except Refused as error:
            code, reason = grpc.StatusCode.FAILED_PRECONDITION, str(error)
        except Exception as error:
            on_error(error)
            code, reason = grpc.StatusCode.INTERNAL, repr(error)
        return context.abort(code, reason[:2000])  # it travels as metadata, which is limited to 8 kB

    return grpc.unary_unary_rpc_method_handler(handle)
