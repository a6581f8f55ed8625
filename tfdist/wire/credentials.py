"""The token and the TLS keys of a run. They come from files or the environment, and are never written anywhere."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from tfdist.config.sections import SecuritySettings
from tfdist.errors import ConfigError


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    authority: bytes | None = None
    mutual: bool = False

    @classmethod
    def of(cls, settings: SecuritySettings, chief: bool = False) -> Credentials:
        """Only the chief, and with mutual TLS everyone, reads the key."""
        token = os.environ.get("TFDIST_TOKEN")
        if settings.token_file:
            token = (_read("token_file", settings.token_file) or b"").decode("utf-8-sig", "replace")
        token = token and token.strip()
        if token is not None and not (token and token.isascii() and token.isprintable() and len(token) <= 1024):
            where = "security.token_file" if settings.token_file else "TFDIST_TOKEN"
            raise ConfigError(f"{where} must hold one line of plain ASCII; make one with `openssl rand -hex 32`")
        presents = settings.mutual_tls or (chief and settings.uses_tls)
        if presents and not (settings.tls_certificate and settings.tls_key):
            raise ConfigError("security: this task needs both tls_certificate and tls_key")
        return cls(
            token,
            _read("tls_certificate", settings.tls_certificate, b"CERTIFICATE") if presents else None,
            _read("tls_key", settings.tls_key, b"PRIVATE KEY") if presents else None,
            _read("tls_ca", settings.tls_ca or settings.tls_certificate, b"CERTIFICATE"),
            settings.mutual_tls,
        )

    @property
    def secured(self) -> bool:
        return bool(self.token or self.authority)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


def _read(key: str, path: Path | None, must_hold: bytes = b"") -> bytes | None:
    if path is None:
        return None
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"security.{key}: cannot read {path}: {error.strerror}") from None
    if must_hold not in data:
        raise ConfigError(f"security.{key}: {path} is not a PEM {must_hold.decode().lower()}")
    return data
