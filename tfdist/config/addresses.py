"""HOST:PORT, where the host may be an IPv6 address in brackets."""

from __future__ import annotations

from typing import Any

from tfdist.core.errors import ConfigError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"expected HOST:PORT, such as localhost:2222, but got {address!r}")
    return host.strip("[]"), int(port)


def read_address(text: Any) -> str:
    try:
        return join_address(*split_address(str(text)))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
