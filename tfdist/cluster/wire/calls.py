"""Definitions that gRPC clients and servers share: the calls, their size limits, and their errors."""

import os
import re
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from urllib.parse import quote

from google.protobuf.message import Message

from tfdist.cluster.wire import chief_pb2, ps_pb2
from tfdist.config.limits import MAX_TASKS
from tfdist.core.errors import ClusterError

PROOF_KEY = "tfdist-proof"
"""The key of the gRPC metadata with which a call or a reply proves that its sender holds the token."""

MAX_MESSAGE_BYTES = 2**30
MAX_LANES = MAX_TASKS
POLL_SECONDS = 2.0
"""The longest time for which the chief holds a call open while it has no answer yet."""

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Pings find a peer that vanished without closing its socket. Both ends must allow them.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
)


class Call(NamedTuple):
    request: type[Message]
    reply: type[Message]
    is_stream: bool
    """True if both ends send any number of messages."""


class Service(NamedTuple):
    """A description of the gRPC service of the chief or of a ps."""

    job: str
    name: str
    calls: dict[str, Call]


def _service(job: str, messages: ModuleType) -> Service:
    (described,) = messages.DESCRIPTOR.services_by_name.values()
    calls = {
        rpc.name: Call(
            getattr(messages, rpc.input_type.name), getattr(messages, rpc.output_type.name), rpc.server_streaming
        )
        for rpc in described.methods
    }
    return Service(job, described.full_name, calls)


CHIEF = _service("chief", chief_pb2)
PS = _service("ps", ps_pb2)
METHOD_NAMES = {name: re.sub(r"\B(?=[A-Z])", "_", name).lower() for name in CHIEF.calls}
"""The name of the Python method that answers each of the chief's calls, such as `read_snapshot` for ReadSnapshot."""


def socket_target(path: Path) -> str:
    """Returns gRPC's name for a Unix socket."""
    return f"unix:{quote(os.fsencode(path))}"


class Refused(ClusterError):
    """Raised when a server rejects a call for a reason that trying again cannot change."""


class NotEncrypted(Refused):
    """Raised when a server speaks plain gRPC, and so cannot prove that it holds the token."""


class BadReport(Refused):
    """Raised for a gRPC message that is malformed, or does not match what was asked for."""


class NotReady(ClusterError):
    """Raised in a chief whose run has not begun. The caller sees `Unreachable`, and tries again."""


class Forgotten(ClusterError):
    """Raised when the chief does not know the calling process, which should then join the run again."""


class Unreachable(ClusterError):
    """Raised when a server did not answer, but may do so later."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        """The cause in a few words, such as "Connection refused"."""


class Closed(ClusterError):
    """Raised for a call on a client that has been closed."""
