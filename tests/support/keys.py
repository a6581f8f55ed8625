import subprocess

from processes import program


def make_certificate(folder, *names):
    """A self-signed one, laid out as a Kubernetes TLS Secret is."""
    folder.mkdir()
    request = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    alternatives = ",".join(f"DNS:{name}" for name in names)
    files = ["-keyout", folder / "tls.key", "-out", folder / "tls.crt"]
    subprocess.run([*request, "-addext", f"subjectAltName={alternatives}", *files], check=True, capture_output=True)
    (folder / "ca.crt").write_bytes((folder / "tls.crt").read_bytes())
    return folder
