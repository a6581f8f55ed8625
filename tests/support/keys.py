import os
import subprocess

import grpc
from processes import program

from tfdist.cluster.wire.credentials import CERTIFICATE_NAME, keys_of


def own_keys():
    return keys_of(os.environ["TFDIST_TOKEN"])


def channel_with_token(address):
    """A bare gRPC channel that passes the TLS handshake."""
    keys = own_keys()
    tls = grpc.ssl_channel_credentials(keys.authority, keys.identity.key, keys.identity.certificate)
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", CERTIFICATE_NAME)]
    return grpc.secure_channel(address, tls, options)


def make_certificate(folder, *names):
    """A self-signed one, laid out as a Kubernetes TLS Secret is."""
    folder.mkdir()
    request = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    alternatives = ",".join(f"DNS:{name}" for name in names)
    files = ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    subprocess.run([*request, "-addext", f"subjectAltName={alternatives}", *files], check=True, capture_output=True)
    (folder / "ca.crt").write_bytes((folder / "tls.crt").read_bytes())
    return folder
