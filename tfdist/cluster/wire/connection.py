"""Joins a member to its chief. A member is a worker, an evaluator, a parameter server or a live agent."""

import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from google.protobuf.message import Message

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import Forgotten, Refused
from tfdist.cluster.wire.client import LONG_SECONDS, Client, OnUnreachable
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces
from tfdist.version import __version__

PROTOCOL = 2
"""The version of the gRPC protocol in chief.proto. Releases 0.1 and 0.2 spoke version 1, and sent no number."""

_REJOIN_SECONDS = 0.1


def refuse_another_protocol(theirs: int, who: str) -> None:
    """Raises `Refused` unless the other end, which is `who`, speaks this version of the protocol."""
    if theirs != PROTOCOL:
        raise Refused(
            f"{who} speaks version {max(theirs, 1)} of tfdist's protocol, but tfdist {__version__} speaks version "
            f"{PROTOCOL}. Install the same release for the trainer and its agents."
        )


def host_message(host_id: str, run_id: str) -> pb.Host:
    return pb.Host(id=host_id, name=socket.gethostname(), run_id=run_id, tfdist_version=__version__)


class Connection:
    """The link from a worker or other task to its chief. Calls retry while the chief is away, until the host quits."""

    def __init__(
        self,
        client: Client,
        host_id: str,
        name: str,
        job: str,
        index: int = -1,
        *,
        timeout: float = LONG_SECONDS,
        on_unreachable: OnUnreachable | None = None,
    ) -> None:
        self._client = client
        self._timeout = timeout
        self._on_unreachable = on_unreachable
        self._request = pb.JoinRequest(
            host=host_message(host_id, ""), name=name, job=job, index=index, pid=os.getpid(), protocol=PROTOCOL
        )

    def serve(self, session: Callable[[pb.Welcome], None], port: int = 0) -> None:
        """Joins the run and calls `session`. Repeats both if the chief forgets this process, as after a restart."""
        self._request.port = port
        while True:
            try:
                welcome = self.call("Join", self._request)
                refuse_another_protocol(welcome.protocol, f"the chief at {self._client.address}")
                if self._request.job != "agent":  # an agent may go on to another run at the same address
                    self._request.host.run_id = welcome.run_id
                session(welcome)
                return
            except Forgotten:
                time.sleep(_REJOIN_SECONDS)
            except Refused as error:  # the fault is in how this member was set up
                raise ConfigError(str(error)) from None

    def prepare(
        self, welcome: pb.Welcome, spaces: EnvSpaces, env_attributes: Iterable[str] = ()
    ) -> Mapping[str, bytes]:
        """Sends the chief this task's env spaces, then waits for and returns the files of the policies' graphs."""
        return self._wait_until_prepared(welcome, spaces, env_attributes).files

    def prepare_agent(self, welcome: pb.Welcome, spaces: Spaces) -> pb.Trainer:
        """Sends the chief a deployed agent's spaces, and waits until the chief is ready to receive its experience."""
        return self._wait_until_prepared(welcome, EnvSpaces.of_one(spaces), ()).trainer

    def _wait_until_prepared(
        self, welcome: pb.Welcome, spaces: EnvSpaces, attributes: Iterable[str]
    ) -> pb.PrepareReply:
        request = pb.PrepareRequest(
            member=welcome.member, spaces=json.dumps(spaces.to_json()), env_attributes=attributes
        )
        while True:
            reply: pb.PrepareReply = self.call("Prepare", request)
            if reply.files or reply.HasField("trainer"):
                return reply

    def idle(self, welcome: pb.Welcome, warnings: Sequence[str] = ()) -> NoReturn:
        """Keeps polling the chief for a worker that has no envs, until the chief has it join again (`Forgotten`)."""
        while True:
            self.call("Idle", pb.IdleRequest(member=welcome.member, warnings=warnings))

    def call(self, name: str, request: Message) -> Any:
        return self._client.call_until_answered(name, request, self._timeout, self._on_unreachable)
