"""Programs that run on a test host: one tries every socket there, and one records the host's traffic."""

import contextlib
import http.client
import json
import os
import socket
import sys
import time

import grpc
import numpy as np
import psutil
from gymnasium.spaces import Box
from toys import Match

from tfdist.cluster.wire.calls import CHIEF, PROOF_KEY, PS
from tfdist.cluster.wire.credentials import CERTIFICATE_NAME, keys_of

OBSERVATION = np.linspace(0.123, 0.987, 8, dtype=np.float32)

HEALTH = "/grpc.health.v1.Health/Check"
METHODS = [
    HEALTH,
    *(f"/{service.name}/{name}" for service in (CHIEF, PS) for name in service.calls),
    "/tensorflow.MasterService/ListDevices",
    "/tensorflow.WorkerService/GetStatus",
]
_SHUT_OUT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED)
_EVERY_PROTOCOL = 3


class Marked(Match):
    """Always shows `OBSERVATION`, which can then be searched for."""

    observation_space = Box(0, 1, OBSERVATION.shape)

    def _cue(self):
        super()._cue()
        time.sleep(0.003)  # so that an endless run leaves the cores to the test
        return OBSERVATION


def listening_sockets():
    """Each socket of this network namespace that takes connections or datagrams, as a gRPC target."""
    for link in psutil.net_connections("all"):
        if link.family == socket.AF_UNIX:
            if link.laddr:
                yield f"unix:{link.laddr}"
        elif link.status == psutil.CONN_LISTEN or (link.type == socket.SOCK_DGRAM and not link.raddr):
            host = link.laddr.ip.removeprefix("::ffff:")
            yield f"[{host}]:{link.laddr.port}" if ":" in host else f"{host}:{link.laddr.port}"


def answered(target, methods, authority, keys):
    """The methods that answer in the clear, or by TLS with or without the certificate of `keys`."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", CERTIFICATE_NAME)]
    identities = [(), (keys.identity.key, keys.identity.certificate)]
    channels = [grpc.insecure_channel(target, options[:1])]
    channels += [
        grpc.secure_channel(target, grpc.ssl_channel_credentials(authority, *own), options) for own in identities
    ]
    found = set()
    for channel in channels:
        for method in methods:
            try:
                channel.unary_unary(method)(b"", timeout=60, metadata=[(PROOF_KEY, keys.caller_proof)])
            except grpc.RpcError as error:
                if error.code() in _SHUT_OUT:
                    continue
            found.add(method)
        channel.close()
    return sorted(found)


def serves_http(target):
    with contextlib.suppress(OSError, http.client.HTTPException):
        connection = http.client.HTTPConnection(target, timeout=20)
        connection.request("GET", "/metrics")
        return connection.getresponse().status == 200
    return False


def try_every_socket(out):
    """Writes what each socket gives a caller with another token, and whether it serves one with the run's."""
    owner = keys_of(os.environ["TFDIST_TOKEN"])
    stranger = keys_of("another token")
    found = {}
    for target in set(listening_sockets()):
        found[target] = {
            "stranger": answered(target, METHODS, owner.authority, stranger),
            "http": not target.startswith("unix:") and serves_http(target),
            "owner": bool(answered(target, [f"/{CHIEF.name}/Status"], owner.authority, owner)),
        }
    with open(out, "w") as file:
        json.dump(found, file)


def capture(out):
    """Appends every packet that this host sends or receives, until it is killed."""
    with (
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL)) as tap,
        open(out, "wb", 0) as file,
    ):
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
        tap.bind(("eth0", 0))
        print("capturing", flush=True)
        while True:
            file.write(tap.recv(2**17))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
