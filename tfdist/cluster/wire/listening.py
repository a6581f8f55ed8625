"""Chooses the addresses on which a task listens."""

from __future__ import annotations

import ipaddress
import os
import socket
from pathlib import Path
from urllib.parse import quote

from tfdist.core.errors import ConfigError

EVERY_INTERFACE = "::"
LOOPBACK = "127.0.0.1"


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


def are_loopback(hosts: tuple[str, ...]) -> bool:
    return all(ipaddress.ip_address(host).is_loopback for host in hosts)


def local_host(hosts: tuple[str, ...]) -> str:
    """Returns the address at which a process on this machine reaches a server that listens on `hosts`."""
    return LOOPBACK if is_every_interface(hosts[0]) else hosts[0]


def refuse_taken_port(host: str, port: int, job: str) -> None:
    """gRPC and TensorFlow do not say why they cannot listen, so this asks the system first."""
    try:
        _try_to_listen("" if host == EVERY_INTERFACE else host, port)
    except OSError as error:
        raise ConfigError(
            f"the {job} cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            f"Stop what holds it, or name another port in cluster.{job}."
        ) from None


def socket_target(path: Path) -> str:
    """Returns gRPC's name for a Unix socket."""
    return f"unix:{quote(os.fsencode(path))}"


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
