"""A task apart from the chief: it supervises its processes, keeps their lease, and ends when the run does."""

from __future__ import annotations

import contextlib
import queue
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tfdist.cluster.crew import Crew
from tfdist.cluster.exits import Exit, error_for
from tfdist.cluster.spec import Task, is_loopback
from tfdist.config.schema import Config, TimeoutSettings
from tfdist.errors import ClusterError, ConfigError
from tfdist.run.console import Console
from tfdist.run.interrupts import Interrupts
from tfdist.tasks.link import Posting, host_message
from tfdist.wire import chief_pb2 as pb
from tfdist.wire.calls import Unreachable
from tfdist.wire.client import Client
from tfdist.wire.credentials import Credentials

OPEN_PS = (
    "the parameter server is open to the network, and TensorFlow's server runs any graph that it is sent. "
    "Keep the cluster on a private network, or set a token."
)
SECURED_PS = "a ps task cannot check a token or use TLS, so leave it out of the cluster; the chief then runs its own"

_SAY_SECONDS = 15.0


def host(tasks: Sequence[Task], chief: str, config: Config) -> None:
    """Returns when the run has finished. Raises if it fails, or if the chief is away for `timeouts.join`."""
    timeouts, credentials = config.timeouts, Credentials.of(config.security)
    if credentials.secured and tasks[0].job == "ps":
        raise ConfigError(SECURED_PS)
    with contextlib.ExitStack() as stack:
        console = stack.enter_context(contextlib.closing(Console(verbose=True)))
        stack.enter_context(contextlib.closing(Interrupts()))
        pulse = _Pulse(tasks, stack.enter_context(contextlib.closing(Client(chief, credentials))), timeouts, console)
        private = all(is_loopback(address) for address in (chief, *(task.address or chief for task in tasks)))
        if tasks[0].job == "ps" and not private:
            console.warn(OPEN_PS)
        children = [Posting(task, chief, pulse.host_id, credentials, private).child(timeouts) for task in tasks]
        crew = Crew(
            children,
            pulse.exits.put,
            start_method=config.start_method,
            logs=None,
            frozen_seconds=timeouts.lease,
            start_seconds=timeouts.join,
            on_warning=console.warn,
        )
        stack.callback(crew.close)
        stack.callback(pulse.leave)
        pulse.run()


class _Pulse:
    def __init__(self, tasks: Sequence[Task], client: Client, timeouts: TimeoutSettings, console: Console) -> None:
        self._names = [task.name for task in tasks]
        self._client, self._join_seconds, self._console = client, timeouts.join, console
        self._lease_seconds = timeouts.lease
        self.host_id, self._run_id = uuid.uuid4().hex, ""
        self.exits: queue.SimpleQueue[Exit] = queue.SimpleQueue()
        self._unsent: list[Exit] = []
        self._over = False

    def run(self) -> None:
        answered, say_at = time.monotonic(), 0.0
        while True:
            fatal = next((exit for exit in self._unsent if exit.kind != "crashed"), None)
            try:
                reply = self._beat()
            except Unreachable as error:
                away = time.monotonic() - answered
                if away > self._join_seconds:
                    raise ClusterError(
                        f"{self._names[0]} gives up after {self._join_seconds:g} s: {error}. Check that the chief is "
                        "running and can be reached, or raise timeouts.join."
                    ) from None
                if away >= say_at:
                    left = self._join_seconds - away
                    self._console.note(f"Waiting for the chief at {self._client.address}, for up to {left:.0f} s more.")
                    say_at = away + _SAY_SECONDS
            else:
                if say_at or not self._run_id:
                    self._console.note(f"{self._names[0]} has reached the chief at {self._client.address}.")
                answered, say_at = time.monotonic(), 0.0
                self._run_id, self._lease_seconds = reply.run_id, reply.lease_seconds
                self._over = reply.state != pb.HeartbeatReply.RUNNING
                if reply.state == pb.HeartbeatReply.FINISHED:
                    self._console.note("The run has finished.")
                    return
                if self._over and not fatal:
                    raise ClusterError(f"the run failed on the chief: {reply.reason}")
            if fatal:
                raise error_for(fatal, fatal.name)
            self._pause(min(self._lease_seconds / 5, 1.0))

    def _pause(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            exit = self.exits.get(timeout=seconds)
            self._unsent = [*self._unsent[-100:], exit]
            if exit.kind == "crashed":
                self._console.warn(f"{exit.name} {exit.reason}")

    def _beat(self, leaving: bool = False) -> Any:
        exits = [pb.Exit(**vars(exit)) for exit in self._unsent]
        host = host_message(self.host_id, self._run_id)
        request = pb.HeartbeatRequest(host=host, members=self._names, exits=exits, leaving=leaving)
        reply = self._client.call("Heartbeat", request, 1.0 if leaving else min(max(self._lease_seconds / 3, 1), 5))
        self._unsent = []
        return reply

    def leave(self) -> None:
        """So that the chief moves the work at once, rather than when the lease runs out."""
        with contextlib.suppress(ClusterError):
            if self._run_id and not self._over:
                self._beat(leaving=True)
