"""A real server and client in one process: who is let in, what the others are told, and where a server listens."""

import contextlib
import socket
from dataclasses import replace

import pytest
from gymnasium.spaces import Box, Discrete
from keys import make_certificate
from processes import wait_until

import tfdist
from tfdist.cluster.wire import ps_pb2
from tfdist.cluster.wire.calls import CHIEF, PS, Closed, Refused, Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.credentials import Credentials, TokenKeys
from tfdist.cluster.wire.server import EVERY_INTERFACE, LOOPBACK, Server, listen_hosts
from tfdist.cluster.wire.token import Token
from tfdist.config.sections import SecuritySettings

OURS = Credentials(Token("our token"))
THEIRS = Credentials(Token("their token"))
OPEN = Credentials(None)


@pytest.fixture
def serve():
    """Starts a server that echoes a variable's name, and returns its address."""
    with contextlib.ExitStack() as stack:

        def start(credentials, service=PS, **options):
            def echo(name, request):
                return ps_pb2.ReadReply(data=request.variable.encode())

            server = Server(service, echo, (LOOPBACK,), 0, credentials, on_error=print, **options)
            stack.callback(server.close)
            return f"localhost:{server.port}"

        yield start


def read(address, credentials, **options):
    with contextlib.closing(Client(address, credentials, service=PS, **options)) as client:
        return client.call("Read", ps_pb2.ReadRequest(variable="name"), 20).data


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """Makes credentials with the user's own certificate."""
    keys = make_certificate(tmp_path_factory.mktemp("own") / "keys", "localhost")

    def make(base, chief=False, mutual=False):
        files = {"tls_certificate": keys / "tls.crt", "tls_key": keys / "tls.key", "tls_ca": keys / "ca.crt"}
        return replace(Credentials.of(SecuritySettings(**files, mutual_tls=mutual), chief), token=base.token)

    return make


def test_holders_of_one_token_connect_with_keys_that_each_derived_alone(serve):
    assert read(serve(OURS), replace(OURS, derived_keys=TokenKeys("our token"))) == b"name"


@pytest.mark.parametrize(
    ("server", "caller", "advice"),
    [
        (OURS, THEIRS, r"Copy ~/.tfdist/token from the chief's host to TFDIST_TOKEN on "),
        (OURS, OPEN, "needs a token, but security.open is set here"),
        (OPEN, OURS, "set security.open=true here"),
    ],
)
def test_a_caller_with_other_settings_is_told_what_to_do(serve, server, caller, advice):
    with pytest.raises(Refused, match=advice):
        read(serve(server), caller)


@pytest.mark.parametrize("mutual", [False, True])
def test_own_certificates_still_need_the_token(serve, own, mutual):
    address = serve(own(OURS, chief=True, mutual=mutual))
    assert read(address, own(OURS, mutual=mutual)) == b"name"
    with pytest.raises(Refused, match="the token is wrong"):
        read(address, own(THEIRS, mutual=mutual))


def test_own_certificates_at_only_one_end_are_refused_by_name(serve, own):
    with pytest.raises(Refused, match=r"set security\.tls_ca"):
        read(serve(own(OURS, chief=True)), OURS)
    with pytest.raises(Refused, match=r"unset security\.tls_"):
        read(serve(OURS), own(OURS))


def test_with_mutual_tls_the_token_alone_does_not_open_a_ps(serve, own):
    address = serve(own(OURS, mutual=True).for_ps())
    assert read(address, own(OURS, mutual=True).for_ps()) == b"name"
    with pytest.raises(Unreachable):
        read(address, OURS)


def test_a_server_with_a_trusted_certificate_must_prove_the_token_too(serve, own):
    pretended = TokenKeys("their token")
    pretended.caller_proof = OURS.keys.caller_proof  # so it lets our caller in
    with pytest.raises(Refused, match="the token is wrong"):
        read(serve(replace(own(THEIRS, chief=True), derived_keys=pretended)), own(OURS))


@pytest.fixture
def unix_socket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s") / "é 50%?#"
    folder.mkdir()
    return folder / "ps"


def test_a_unix_socket_is_used_in_place_of_the_address(serve, unix_socket):
    serve(OURS, unix_socket=unix_socket)
    assert read("localhost:1", OURS, unix_socket=unix_socket) == b"name"


def test_a_unix_socket_needs_the_token(serve, unix_socket):
    address = serve(OURS, unix_socket=unix_socket)
    with pytest.raises(Refused, match="the token is wrong"):
        read(address, THEIRS, unix_socket=unix_socket)


def test_where_no_unix_socket_can_be_made_the_address_is_used(serve, unix_socket):
    impossible = unix_socket / "no such folder" / "ps"
    assert read(serve(OURS, unix_socket=impossible), OURS, unix_socket=impossible) == b"name"


def test_a_closed_client_makes_no_call(serve):
    client = Client(serve(OURS), OURS, service=PS)
    client.close()
    with pytest.raises(Closed):
        client.call_until_answered("Read", ps_pb2.ReadRequest())


def test_an_agent_with_the_wrong_token_says_so_while_it_serves(serve):
    spaces = {"observation_space": Box(0, 1, (1,)), "action_space": Discrete(3)}
    with tfdist.Agent(serve(THEIRS, CHIEF), **spaces, fallback=lambda observation: 2) as agent:
        wait_until(lambda: "Copy ~/.tfdist/token" in (agent.stats()["error"] or ""), "the complaint", 30)
        assert agent.act([0.5]).action == 2


@pytest.mark.parametrize(
    ("host", "resolves_to", "expected"),
    [
        ("localhost", [], (LOOPBACK,)),
        ("127.0.0.2", ["127.0.0.2"], ("127.0.0.2",)),
        ("0.0.0.0", ["0.0.0.0"], ("0.0.0.0",)),
        ("192.0.2.1", ["192.0.2.1"], (EVERY_INTERFACE,)),
        ("service", ["192.0.2.1"], (EVERY_INTERFACE,)),
        ("own-name", ["127.0.1.1"], (EVERY_INTERFACE,)),
        ("not-in-dns-yet", [], (EVERY_INTERFACE,)),
    ],
)
def test_a_task_listens_everywhere_only_if_its_address_forwards_to_it(monkeypatch, host, resolves_to, expected):
    def resolve(*_, **__):
        if not resolves_to:
            raise socket.gaierror
        return [(0, 0, 0, "", (address, 0)) for address in resolves_to]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert listen_hosts(host) == expected
