"""The certificates and proofs with which the processes of a run authenticate each other.

Every holder of a token derives the same certificate authority, and signs itself a certificate with it. A TLS handshake
between two holders then succeeds, one with anybody else fails, and the token itself never crosses a connection.
"""

from __future__ import annotations

import datetime
import hashlib
import hmac
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tfdist.cluster.wire.token import Token, find_token
from tfdist.config.sections import SecuritySettings
from tfdist.core.errors import ConfigError

CERTIFICATE_NAME = "tfdist"
"""The fixed host name in each certificate derived from a token, so that it is valid at any server address."""

_AUTHORITY_PREFIX = "tfdist authority "
_CURVE = ec.SECP256R1()


@dataclass(frozen=True)
class Credentials:
    """The secret token, and any certificates from the user, with which a process proves that it belongs to a run."""

    token: Token | None
    """The run's token, or None with `security.open`, in which case nothing is checked or encrypted."""
    server_identity: Identity | None = None
    server_authority: bytes | None = None
    """The authority that a caller expects to have signed the server's certificate."""
    caller_identity: Identity | None = None
    caller_authority: bytes | None = None
    """The authority that a server expects to have signed each caller's certificate."""
    derived_keys: TokenKeys | None = None
    """The token's keys if `with_keys` has derived them in advance, and otherwise None."""

    @classmethod
    def of(cls, settings: SecuritySettings, chief: bool = False) -> Credentials:
        """Loads the token and TLS files that `settings` name. Without mutual TLS, only the chief loads the key."""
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
        """The TLS keys derived from the run's token at first use, which in a live agent is in the background."""
        assert self.token
        return self.derived_keys or keys_of(self.token.text)

    def with_keys(self) -> Credentials:
        """Returns a copy with the token's keys already derived, so that child processes need not derive them again."""
        return self if self.is_open else replace(self, derived_keys=self.keys)

    def for_ps(self) -> Credentials:
        """Returns credentials for calling a parameter server, whose host the user's certificate does not name."""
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


@dataclass(frozen=True)
class Identity:
    """A certificate chain and its private key, as PEM."""

    certificate: bytes
    key: bytes = field(repr=False)


class TokenKeys:
    """The certificate authority, TLS identity and proofs that are derived from one token."""

    def __init__(self, token: str) -> None:
        # Anybody can fetch a server's certificate and test guesses against it, so each guess is made costly.
        self._secret = hashlib.scrypt(token.encode(), salt=b"tfdist token", n=2**15, r=8, p=1, maxmem=2**26)
        self.caller_proof = self.derive("caller")
        """A secret that each call carries, to show that the caller holds the token where TLS does not show that."""
        self.server_proof = self.derive("server")
        """A secret that each reply carries, to show that the server holds the token."""
        self.authority_name = _AUTHORITY_PREFIX + self.derive("name")[:16]

    def derive(self, purpose: str) -> str:
        """Derives a hexadecimal secret for one `purpose` from the token. It reveals no token or other secret."""
        return hmac.new(self._secret, purpose.encode(), "sha256").hexdigest()

    @cached_property
    def authority(self) -> bytes:
        """The certificate, as PEM, of the certificate authority that is derived from the run's token."""
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        return self._sign(self.authority_name, self._authority_key(), constraints)

    @cached_property
    def identity(self) -> Identity:
        """A new private key and its TLS certificate, which both a server and a client can use."""
        key = ec.generate_private_key(_CURVE)
        names = x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)])
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return Identity(self._sign(CERTIFICATE_NAME, key, names), pem)

    def _authority_key(self) -> ec.EllipticCurvePrivateKey:
        return ec.derive_private_key(int(self.derive("authority"), 16) // 2 + 1, _CURVE)  # below the curve's order

    def _sign(self, subject: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=_name(self.authority_name),
            subject_name=_name(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            # The certificate is valid at any time, so a host with a wrong clock can connect.
            not_valid_before=datetime.datetime(1970, 1, 1),
            not_valid_after=datetime.datetime(9999, 12, 31),
        )
        certificate = builder.add_extension(extension, critical=True).sign(self._authority_key(), hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)


@lru_cache(maxsize=8)
def keys_of(token: str) -> TokenKeys:
    """Returns the TLS keys derived from a secret token. They are cached, since deriving them takes 0.1 s."""
    return TokenKeys(token)


def derived_authority_of(certificate: bytes) -> str | None:
    """Returns the name of a PEM certificate's issuer if that was derived from a run's token, and otherwise None."""
    issuer = x509.load_pem_x509_certificate(certificate).issuer.rfc4514_string().removeprefix("CN=")
    return issuer if issuer.startswith(_AUTHORITY_PREFIX) else None


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
