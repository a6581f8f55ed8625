"""Explains a connection that fails because its two ends have different tokens or security settings."""

from __future__ import annotations

import socket
import ssl

from tfdist.cluster.wire.calls import NotEncrypted, Refused
from tfdist.cluster.wire.credentials import Credentials
from tfdist.cluster.wire.keys import derived_authority_of
from tfdist.cluster.wire.token import DEFAULT_FILE, TOKEN_VARIABLE
from tfdist.config.addresses import split_address

_PROBE_SECONDS = 2.0


def wrong_token(server: str, credentials: Credentials) -> Refused:
    """Returns the error that says what to copy where. `server` is in words, such as "the chief at alpha:2222"."""
    assert credentials.token
    here = f"{credentials.token.place} on {socket.gethostname()}"
    keep_private = " (with mode 600)" if credentials.token.file else ""
    return Refused(
        f"the token is wrong: {server} holds a different one. Copy {DEFAULT_FILE} from the chief's host to "
        f"{here}{keep_private}, and start again. If the chief was given {TOKEN_VARIABLE} or security.token_file, "
        "copy that instead; the chief's log says which it uses."
    )


def find_mismatch(server: str, address: str, credentials: Credentials) -> Refused | None:
    """Looks at a server's certificate after a failed handshake. Returns None if trying again may help.

    The certificate is not verified, so it is used only to choose a message. Nothing is sent to the server.
    """
    try:
        certificate = ssl.get_server_certificate(split_address(address), timeout=_PROBE_SECONDS)
        authority = derived_authority_of(certificate.encode())
    except (OSError, ValueError) as error:
        if getattr(error, "reason", None) != "WRONG_VERSION_NUMBER" or credentials.is_open:
            return None
        return NotEncrypted(
            f"{server} does not encrypt or check a token: it runs with security.open, or is older than tfdist 0.3, or "
            "is another program. To use it as it is, set security.open=true here."
        )
    if credentials.is_open:
        return Refused(f"{server} needs a token, but security.open is set here. Set it on both, or on neither.")
    if credentials.server_authority:
        return Refused(f"{server} has no certificate of yours; unset security.tls_* here.") if authority else None
    if authority is None:
        return Refused(f"{server} has a certificate of its own; set security.tls_ca to the authority that signed it.")
    return None if authority == credentials.keys.authority_name else wrong_token(server, credentials)
