"""A task apart from the chief never waits for longer than it means to."""

import contextlib
import http.server
import logging
import ssl
import threading

from keys import make_certificate
from processes import free_address

from tfdist.cluster.host import _Heartbeats
from tfdist.cluster.launch import chief_job
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.sections import TimeoutSettings


def test_a_wait_for_an_exit_ends_even_if_its_time_runs_out_as_it_begins():
    """That takes a pause at the wrong instant, so many new hosts try it."""
    waits, ended, timeouts = [0, 1e-9] * 50_000, [], TimeoutSettings()

    def wait_in_new_hosts(client):
        for seconds in waits:
            _Heartbeats(["ps:0"], client, timeouts, logging.getLogger())._take_exit(seconds)
            ended.append(seconds)

    with contextlib.closing(Client(free_address(), Credentials(None))) as client:
        thread = threading.Thread(target=wait_in_new_hosts, args=[client], daemon=True)
        thread.start()
        thread.join(60)
    assert len(ended) == len(waits)


def test_an_api_server_that_stops_in_the_middle_of_its_answer_has_not_said(tmp_path, monkeypatch):
    asked = []

    class CutShort(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{")

    account = make_certificate(tmp_path / "account", "localhost")
    for name in ("namespace", "token"):
        (account / name).write_text(name)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(account / "tls.crt", account / "tls.key")
    with http.server.HTTPServer(("127.0.0.1", 0), CutShort) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setattr(chief_job, "ACCOUNT_FOLDER", account)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        monkeypatch.setenv("TFDIST_CHIEF_JOB", "chief")
        assert (chief_job.state_of_chief_job(), len(asked)) == (None, 1)
