"""Derives TLS certificates and proofs from a token, so that the token itself never crosses a connection.

Every holder of a token derives the same certificate authority, and signs itself a certificate with it. A TLS handshake
between two holders then succeeds, and one with anybody else fails.
"""

from __future__ import annotations

import datetime
import hashlib
import hmac
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

CERTIFICATE_NAME = "tfdist"
"""The host name in every derived certificate, so that any address may lead to a server."""

_AUTHORITY_PREFIX = "tfdist authority "
_CURVE = ec.SECP256R1()


@dataclass(frozen=True)
class Identity:
    """A certificate chain and its private key, as PEM."""

    certificate: bytes
    key: bytes = field(repr=False)


class TokenKeys:
    """All that is derived from one token."""

    def __init__(self, token: str) -> None:
        # Anybody can fetch a server's certificate and test guesses against it, so each guess is made costly.
        self._secret = hashlib.scrypt(token.encode(), salt=b"tfdist token", n=2**15, r=8, p=1, maxmem=2**26)
        self.caller_proof = self.derive("caller")
        """Sent with each call. It shows that the caller holds the token, where the TLS handshake does not."""
        self.server_proof = self.derive("server")
        """Sent with each reply, for the same reason."""
        self.authority_name = _AUTHORITY_PREFIX + self.derive("name")[:16]

    def derive(self, purpose: str) -> str:
        """Returns a secret in hexadecimal, which reveals neither the token nor the secret of another purpose."""
        return hmac.new(self._secret, purpose.encode(), "sha256").hexdigest()

    @cached_property
    def authority(self) -> bytes:
        """The authority's certificate, as PEM."""
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        return self._sign(self.authority_name, self._authority_key(), constraints)

    @cached_property
    def identity(self) -> Identity:
        """A new key, and a certificate for it that suits both a server and a caller."""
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
    """Takes a tenth of a second for each new token."""
    return TokenKeys(token)


def derived_authority_of(certificate: bytes) -> str | None:
    """Returns the `authority_name` that signed a PEM certificate, or None if it was not derived from a token."""
    issuer = x509.load_pem_x509_certificate(certificate).issuer.rfc4514_string().removeprefix("CN=")
    return issuer if issuer.startswith(_AUTHORITY_PREFIX) else None


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
