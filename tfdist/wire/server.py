"""Serves the chief's calls, beside the standard health service."""

from __future__ import annotations

import hmac
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tfdist.config.addresses import join_address
from tfdist.errors import ConfigError
from tfdist.wire.calls import CALLS, CHANNEL_OPTIONS, MAX_LANES, SERVICE, BadReport, Forgotten, NotReady, Refused
from tfdist.wire.credentials import Credentials

Answer = Callable[[str, Message], Message]
"""Takes the name of a call and its request, and returns the reply."""

_THREADS = 2 * MAX_LANES + 16  # made only as needed; a waiting call holds one
_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),  # or two chiefs could share a port
    # By default gRPC cancels calls at random once 1,000 are queued, as when a large cluster reports at once.
    ("grpc.server.max_pending_requests", _THREADS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * _THREADS),
)


def refuse_taken_port(host: str, port: int, owner: str) -> None:
    """gRPC and TensorFlow do not say why they cannot listen, so ask the system first."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise ConfigError(
            f"the {owner} cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            f"Stop what holds it, or name another port in cluster.{owner}."
        ) from None


class Server:
    def __init__(
        self, answer: Answer, host: str, port: int, credentials: Credentials, on_error: Callable[[str, Exception], None]
    ) -> None:
        """An empty `host` is every interface, and port 0 is any free one. `on_error` hears of a call that breaks."""
        refuse_taken_port(host, port, "chief")
        self._threads = ThreadPoolExecutor(_THREADS, "tfdist-call")
        guards = [_TokenGuard(credentials.metadata[0])] if credentials.token else []
        self._server = grpc.server(self._threads, None, guards, _OPTIONS, maximum_concurrent_rpcs=_THREADS)
        handlers = {
            name: _handler(partial(answer, name), call.request, partial(on_error, f"the chief's {name} call"))
            for name, call in CALLS.items()
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        healthy = health.HealthServicer()
        healthy.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(healthy, self._server)
        address = join_address(host or "::", port)
        try:
            if credentials.key:
                pair, authority = (credentials.key, credentials.certificate), credentials.authority
                tls = grpc.ssl_server_credentials([pair], authority if credentials.mutual else None, credentials.mutual)
                self._server.add_secure_port(address, tls)
                address = "127.0.0.1:0"  # for its own children, since the certificate does not name loopback
            port = self._server.add_insecure_port(address)
        except RuntimeError:
            keys = ", and check that security.tls_key belongs to the certificate" * bool(credentials.key)
            raise ConfigError(f"the chief cannot listen on port {port}; name another in cluster.chief{keys}") from None
        self.own_address = join_address(host if host and not credentials.key else "127.0.0.1", port)
        """Where processes on this machine reach it without TLS."""
        self._server.start()

    def close(self) -> None:
        self._server.stop(2).wait(5)  # time for the replies that say that the run has ended
        self._threads.shutdown(wait=False)


class _TokenGuard(grpc.ServerInterceptor):
    def __init__(self, expected: tuple[str, str]) -> None:
        self._key, self._value = expected[0], expected[1].encode()

    def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], grpc.RpcMethodHandler], details: grpc.HandlerCallDetails
    ) -> grpc.RpcMethodHandler:
        given = str(dict(details.invocation_metadata).get(self._key, "")).encode()
        if hmac.compare_digest(given, self._value):
            return continuation(details)
        # Strangers are answered as streams, so that their messages, of whatever size, are never read.
        if details.method == "/grpc.health.v1.Health/Check":
            serving = health_pb2.HealthCheckResponse(status="SERVING").SerializeToString()
            return grpc.stream_unary_rpc_method_handler(lambda *_: serving)
        reason = f"the token is {'wrong' if given else 'missing'}; set TFDIST_TOKEN or security.token_file to the run's"
        return grpc.stream_unary_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
        )


def _handler(
    method: Callable[[Message], Message], request_type: type[Message], on_error: Callable[[Exception], None]
) -> grpc.RpcMethodHandler:
    def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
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
