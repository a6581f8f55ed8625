"""A loopback proxy that passes on bytes at a fixed rate."""

import contextlib
import socket
import threading
import time


@contextlib.contextmanager
def slow_link(address, bytes_per_second):
    """Yields an address that leads to `address`."""
    host, _, port = address.rpartition(":")

    def pass_on(source, target):
        with contextlib.suppress(OSError), source, target:
            while data := source.recv(4096):
                time.sleep(len(data) / bytes_per_second)
                target.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection((host, int(port)))
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=pass_on, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
