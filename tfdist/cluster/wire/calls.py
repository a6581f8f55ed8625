"""What both ends of a connection agree on: the calls, their limits, and the ways in which a call is turned down."""

from __future__ import annotations

import re
from types import ModuleType
from typing import NamedTuple

from google.protobuf.message import Message

from tfdist.cluster.wire import chief_pb2, ps_pb2
from tfdist.config.limits import MAX_TASKS
from tfdist.core.errors import ClusterError

PROOF_KEY = "tfdist-proof"
"""The metadata in which a call and its reply each prove that their sender holds the token."""

MAX_MESSAGE_BYTES = 2**30
MAX_LANES = MAX_TASKS
POLL_SECONDS = 2.0
"""How long the chief holds a call for which it has no answer yet."""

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


class Service(NamedTuple):
    """The gRPC service of one job."""

    job: str
    name: str
    calls: dict[str, Call]


def _service(job: str, messages: ModuleType) -> Service:
    (described,) = messages.DESCRIPTOR.services_by_name.values()
    calls = {
        rpc.name: Call(getattr(messages, rpc.input_type.name), getattr(messages, rpc.output_type.name))
        for rpc in described.methods
    }
    return Service(job, described.full_name, calls)


CHIEF = _service("chief", chief_pb2)
PS = _service("ps", ps_pb2)
METHOD_NAMES = {name: re.sub(r"\B(?=[A-Z])", "_", name).lower() for name in CHIEF.calls}
"""What answers each call, such as `read_snapshot` for ReadSnapshot."""


class Refused(ClusterError):
    """The chief will not work with the caller, so trying again is of no use."""


class NotEncrypted(Refused):
    """The server speaks plain gRPC, so it cannot prove that it holds the token."""


class BadReport(Refused):
    """A message is malformed, or does not match what was asked for."""


class NotReady(ClusterError):
    """The chief has no run yet. The caller sees `Unreachable`, and tries again."""


class Forgotten(ClusterError):
    """The chief does not know the member, which should join again."""


class Unreachable(ClusterError):
    """The server did not answer. It may do so later."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        """The cause in a few words, such as "Connection refused"."""


class Closed(ClusterError):
    """This side has closed the connection."""
