"""The gRPC server of the chief or of a ps, and the choice of the addresses on which it listens."""

import contextlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tfdist.cluster.wire import calls
from tfdist.cluster.wire.calls import CHANNEL_OPTIONS, MAX_LANES, PROOF_KEY, Service, socket_target
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.values import join_address
from tfdist.core.errors import ConfigError
from tfdist.core.unclosed import close_at_exit, forget_at_exit

Answer = Callable[[str, Message], Message]
"""A function that takes the name of a call and its request, and returns the reply."""
AnswerStream = Callable[[Iterator[bytes]], Iterator[Message]]
"""A function that takes the requests of a streaming call, as bytes, and yields the replies."""

_MOST_CALLS = 2 * MAX_LANES + 16
_OWN_PORT = ("grpc.so_reuseport", 0)  # or two servers could share a port
_OPTIONS = (
    *CHANNEL_OPTIONS,
    _OWN_PORT,
    # By default gRPC cancels calls at random once 1,000 are queued, as when a large cluster reports at once.
    ("grpc.server.max_pending_requests", _MOST_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * _MOST_CALLS),
)
_CODES = {
    calls.Forgotten: grpc.StatusCode.NOT_FOUND,
    calls.NotReady: grpc.StatusCode.UNAVAILABLE,
    calls.BadReport: grpc.StatusCode.INVALID_ARGUMENT,  # before `Refused`, which is its base
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    calls.Refused: grpc.StatusCode.FAILED_PRECONDITION,
}

EVERY_INTERFACE = "::"
LOOPBACK = "127.0.0.1"


class Server:
    """Serves one gRPC service, with TLS, to callers that hold the token.

    Args:
        hosts: The IP addresses to listen on.
        port: The port to listen on, or 0 for any free one.
        on_error: Called with the name and the exception of a call that fails unexpectedly.
        answer_stream: Answers the service's streaming call, if it has one.
        unix_socket: A path in a private folder where the server also listens, without TLS, for local processes.
        threads: The most calls that are answered at a time.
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
        answer_stream: AnswerStream = lambda requests: iter(()),
        unix_socket: Path | None = None,
        threads: int = _MOST_CALLS,
    ) -> None:
        self._service = service
        self._answer = answer
        self._answer_stream = answer_stream
        self._on_error = on_error
        self._threads = ThreadPoolExecutor(threads, "tfdist-call")
        guards = [] if credentials.is_open else [_TokenGuard(credentials.keys.caller_proof)]
        self._server = grpc.server(self._threads, None, guards, _OPTIONS, maximum_concurrent_rpcs=_MOST_CALLS)
        self._proof = () if credentials.is_open else ((PROOF_KEY, credentials.keys.server_proof),)
        handlers = {
            name: grpc.stream_stream_rpc_method_handler(partial(self._handle_stream, name))
            if call.is_stream
            else grpc.unary_unary_rpc_method_handler(partial(self._handle, name))
            for name, call in service.calls.items()
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.name, handlers)])
        _add_health(self._server, service)
        for host in hosts:
            port = self._listen(host, port, credentials)
        self.port = port
        self.own_address = join_address(local_host(hosts), port)
        """The address at which this process's children reach the server, without the user's certificates."""
        if credentials.server_identity:
            self.own_address = join_address(LOOPBACK, self._listen(LOOPBACK, 0, credentials.without_own_certificates()))
        if unix_socket and not credentials.is_open:
            with contextlib.suppress(RuntimeError):  # some file systems hold no sockets, and callers then use TLS
                self._server.add_insecure_port(socket_target(unix_socket))
        self._server.start()
        close_at_exit(self.close)

    def _handle(self, name: str, data: bytes, context: grpc.ServicerContext) -> bytes:
        context.set_trailing_metadata(self._proof)
        try:
            return self._answer(name, self._service.calls[name].request.FromString(data)).SerializeToString()
        except Exception as error:
            return context.abort(*self._status_for(name, error))

    def _handle_stream(self, name: str, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        context.send_initial_metadata(self._proof)
        try:
            for reply in self._answer_stream(_until_cancelled(requests)):
                yield reply.SerializeToString()
        except Exception as error:
            context.abort(*self._status_for(name, error))

    def _status_for(self, name: str, error: Exception) -> tuple[grpc.StatusCode, str]:
        """Returns the status code and the reason with which a call that has raised `error` ends."""
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
        if code is None:
            self._on_error(f"the {self._service.job}'s {name} call", error)
        reason = str(error) if code else repr(error)
        return code or grpc.StatusCode.INTERNAL, reason[:2000]  # metadata is limited to 8 kB

    def _listen(self, host: str, port: int, credentials: Credentials) -> int:
        job = self._service.job
        refuse_taken_port(host, port, job)
        try:
            if credentials.is_open:
                return self._server.add_insecure_port(join_address(host, port))
            return self._server.add_secure_port(join_address(host, port), _tls(credentials))
        except RuntimeError:
            keys = ", and check that security.tls_key belongs to the certificate" if credentials.server_identity else ""
            raise ConfigError(f"the {job} cannot listen on port {port}; name another in cluster.{job}{keys}") from None

    def close(self) -> None:
        forget_at_exit(self.close)
        self._server.stop(2).wait(5)  # time for the replies that say that the run has ended
        self._threads.shutdown(wait=False)


def _until_cancelled(requests: Iterator[bytes]) -> Iterator[bytes]:
    with contextlib.suppress(grpc.RpcError):
        yield from requests


@contextlib.contextmanager
def serving_health(service: Service, port: int) -> Iterator[None]:
    """Serves only the health check, without TLS, on every interface. Kubernetes' probes cannot speak TLS."""
    options = [_OWN_PORT, ("grpc.max_receive_message_length", 1024)]
    server = grpc.server(ThreadPoolExecutor(2, "tfdist-health"), options=options)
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
    """Returns a server's TLS settings. Callers must show a certificate, unless the user's own TLS is not mutual."""
    identity = credentials.server_identity or credentials.keys.identity
    callers = credentials.caller_authority or (None if credentials.server_identity else credentials.keys.authority)
    return grpc.ssl_server_credentials([(identity.key, identity.certificate)], callers, callers is not None)


class _TokenGuard(grpc.ServerInterceptor):
    """Refuses every call whose caller does not prove that it holds the token, except for the health check."""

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
        code = grpc.StatusCode.UNAUTHENTICATED
        return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort(code, reason))


def listen_hosts(host: str) -> tuple[str, ...]:
    """Returns the IP addresses of this machine that `host` stands for, with IPv4 first.

    A name or address that only forwards to this machine, such as a router's or a Kubernetes Service's, does not say
    where its traffic arrives. The answer is then every interface.
    """
    if host.lower() == "localhost":
        return (LOOPBACK,)
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):  # DNS may learn a pod's name only once the pod is ready
        found = set()
    if not _is_ip_address(host):  # many systems map their own name to loopback, which no other host would reach
        found = {address for address in found if not ipaddress.ip_address(address).is_loopback}
    own = sorted(filter(_is_own, found), key=lambda address: (":" in address, address))
    return tuple(own) or (EVERY_INTERFACE,)


def is_every_interface(host: str) -> bool:
    return ipaddress.ip_address(host).is_unspecified


def local_host(hosts: tuple[str, ...]) -> str:
    """Returns the address at which a process on this machine reaches a server that listens on `hosts`."""
    return LOOPBACK if is_every_interface(hosts[0]) else hosts[0]


def refuse_taken_port(host: str, port: int, job: str) -> None:
    """Raises ConfigError, with the system's reason, if a port cannot be listened on. gRPC would give no reason."""
    try:
        _try_to_listen("" if host == EVERY_INTERFACE else host, port)
    except OSError as error:
        raise ConfigError(
            f"the {job} cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            f"Stop what holds it, or name another port in cluster.{job}."
        ) from None


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_own(address: str) -> bool:
    try:
        _try_to_listen(address, 0)
    except OSError:
        return False
    return True


def _try_to_listen(host: str, port: int) -> None:
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
