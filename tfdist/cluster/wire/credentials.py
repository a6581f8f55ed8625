"""What a process shows to the others of its run, and what it trusts: a token, and perhaps the user's certificates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from tfdist.cluster.wire.keys import Identity, TokenKeys, keys_of
from tfdist.cluster.wire.token import Token, find_token
from tfdist.config.sections import SecuritySettings
from tfdist.core.errors import ConfigError


@dataclass(frozen=True)
class Credentials:
    """Each certificate that the user has not given is derived from the token."""

    token: Token | None
    """None only with `security.open`. Then nothing is checked or encrypted."""
    server_identity: Identity | None = None
    server_authority: bytes | None = None
    """The authority that a caller expects to have signed the server's certificate."""
    caller_identity: Identity | None = None
    caller_authority: bytes | None = None
    """The authority that a server expects to have signed each caller's certificate."""
    derived_keys: TokenKeys | None = None
    """Set by `with_keys`."""

    @classmethod
    def of(cls, settings: SecuritySettings, chief: bool = False) -> Credentials:
        """Reads the token and the files that `settings` name. Without mutual TLS, only the chief reads the key."""
        if settings.open:
            return cls(None)
        identity = None
        if settings.mutual_tls or (chief and settings.uses_tls):
            if not (settings.tls_certificate and settings.tls_key):
                raise ConfigError("security: this task needs both tls_certificate and tls_key")
            certificate = _read_pem("tls_certificate", settings.tls_certificate, "CERTIFICATE")
            identity = Identity(certificate, _read_pem("tls_key", settings.tls_key, "PRIVATE KEY"))
        authority_file = settings.tls_ca or settings.tls_certificate
        authority = _read_pem("tls_ca", authority_file, "CERTIFICATE") if authority_file else None
        return cls(
            find_token(settings.token_file),
            server_identity=identity if chief else None,
            server_authority=authority,
            caller_identity=identity if settings.mutual_tls else None,
            caller_authority=authority if settings.mutual_tls else None,
        )

    @property
    def is_open(self) -> bool:
        return self.token is None

    @property
    def keys(self) -> TokenKeys:
        """They are derived at first use, so that a live agent does that in its background thread."""
        assert self.token
        return self.derived_keys or keys_of(self.token.text)

    def with_keys(self) -> Credentials:
        """Returns a copy that carries its keys, so that child processes need not each derive them again."""
        return self if self.is_open else replace(self, derived_keys=self.keys)

    def for_ps(self) -> Credentials:
        """Returns those for both ends of a connection to a ps, which the user's server certificate does not name."""
        return replace(self, server_identity=None, server_authority=None)

    def without_own_certificates(self) -> Credentials:
        return Credentials(self.token, derived_keys=self.derived_keys)


def _read_pem(key: str, path: Path, kind: str) -> bytes:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"security.{key}: cannot read {path}: {error.strerror}") from None
    if kind.encode() not in data:
        raise ConfigError(f"security.{key}: {path} is not a PEM {kind.lower()}")
    return data
