"""Runs tasks on a machine other than the chief's: supervises their processes, and sends heartbeats to the chief."""

import contextlib
import logging
import queue
import time
import uuid
from collections.abc import Sequence
from functools import partial

from tfdist.cluster.launch.chief_job import state_of_chief_job
from tfdist.cluster.launch.manifests import health_port
from tfdist.cluster.processes.child import Exit, error_for
from tfdist.cluster.processes.interrupts import Interrupts
from tfdist.cluster.processes.supervised_tasks import make_scratch
from tfdist.cluster.spec import Task
from tfdist.cluster.task_start import OPEN_WARNING, Launch, children_for, supervise
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import Unreachable
from tfdist.cluster.wire.client import Client
from tfdist.cluster.wire.connection import host_message
from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.schema import Config
from tfdist.config.sections import TimeoutSettings
from tfdist.config.values import split_address
from tfdist.core.errors import ClusterError, ConfigError, EnvError
from tfdist.reporting.log import RunLog

_REMINDER_SECONDS = 15.0
_ASKING_SECONDS = 5.0
_MOST_UNSENT_EXITS = 100


class _ChiefHasFinished(Exception):
    """Kubernetes says that the chief's Job is complete."""


def host(tasks: Sequence[Task], chief: str, config: Config) -> None:
    """Runs `tasks` until the run has finished. Raises if the run fails, or the chief is away for `timeouts.join`."""
    credentials = Credentials.of(config.security).with_keys()
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.closing(RunLog(verbose=True)))
        stack.enter_context(contextlib.closing(Interrupts()))
        client = stack.enter_context(contextlib.closing(Client(chief, credentials)))
        if credentials.is_open:
            log.warning(OPEN_WARNING)
        while True:
            heartbeats = _Heartbeats([task.name for task in tasks], client, config.timeouts, log)
            scratch = make_scratch()
            launch = partial(
                Launch,
                chief=chief,
                host_id=heartbeats.host_id,
                credentials=credentials,
                health_port=health_port(),
                scratch=scratch,
                ps_host=split_address(chief)[0],
            )
            children = children_for([launch(task=task) for task in tasks], config.timeouts.close)
            with contextlib.closing(supervise(children, scratch, config, heartbeats.exits.put, log, logs=None)):
                try:
                    heartbeats.run()
                    return
                except _ChiefHasFinished:
                    log.info("The run has finished.")
                    return
                except (EnvError, ConfigError) as error:
                    if not heartbeats.expects_more_runs:
                        raise
                    log.warning(f"{error}\nThat may end this trial. The tasks start again, for the next one.")
                finally:
                    heartbeats.leave()


class _Heartbeats:
    """Renews a host's lease with the chief, and reports each exit of one of the host's processes."""

    def __init__(self, names: Sequence[str], client: Client, timeouts: TimeoutSettings, log: logging.Logger) -> None:
        self._names = names
        self._client = client
        self._log = log
        self._join_seconds = timeouts.join
        self._lease_seconds = timeouts.lease
        self.host_id = uuid.uuid4().hex
        self._run_id = ""
        self.exits: queue.Queue[Exit] = queue.Queue()
        self._unsent: list[Exit] = []
        self._answered_at = time.monotonic()
        self._next_reminder = 0.0
        self._asked_at = -_ASKING_SECONDS
        self._run_is_over = False
        self.expects_more_runs = False

    def run(self) -> None:
        while True:
            request = self._request()
            timeout = min(max(self._lease_seconds / 3, 1), 5)
            reply = self._client.call_until_answered("Heartbeat", request, timeout, self._chief_is_away)
            self._note_answer(reply)
            if reply.state == pb.HeartbeatReply.FINISHED:
                self._log.info("The run has finished.")
                return
            sent = self._unsent[: len(request.exits)]
            self._unsent = self._unsent[len(request.exits) :]
            _raise_if_fatal(sent)
            if self._run_is_over:
                _raise_if_fatal(self._unsent)
                raise ClusterError(f"the run failed on the chief: {reply.reason}")
            self._take_exit(min(self._lease_seconds / 5, 1.0))

    def _request(self, leaving: bool = False) -> pb.HeartbeatRequest:
        exits = [pb.Exit(**vars(exit)) for exit in self._unsent]
        host = host_message(self.host_id, self._run_id)
        return pb.HeartbeatRequest(host=host, members=self._names, exits=exits, leaving=leaving)

    def _note_answer(self, reply: pb.HeartbeatReply) -> None:
        if self._next_reminder or not self._run_id:
            self._log.info(f"{self._names[0]} has reached the chief at {self._client.address}.")
        self._answered_at = time.monotonic()
        self._next_reminder = 0.0
        self._run_id = reply.run_id
        self._lease_seconds = reply.lease_seconds
        self._run_is_over = reply.state != pb.HeartbeatReply.RUNNING
        self.expects_more_runs = reply.more_runs and not self._run_is_over

    def _chief_is_away(self, error: Unreachable) -> None:
        self._take_exit(0)
        _raise_if_fatal(self._unsent)
        if time.monotonic() - self._asked_at > min(_ASKING_SECONDS, self._join_seconds / 2):
            self._ask_kubernetes()
        away = time.monotonic() - self._answered_at
        if away > self._join_seconds:
            raise ClusterError(
                f"{self._names[0]} gives up after {self._join_seconds:g} s: {error}. Check that the chief is "
                "running and can be reached, or raise timeouts.join."
            ) from None
        if time.monotonic() >= self._next_reminder:
            left = self._join_seconds - away
            self._log.info(f"Waiting for the chief at {self._client.address}, for up to {left:.0f} s more.")
            self._next_reminder = time.monotonic() + _REMINDER_SECONDS

    def _ask_kubernetes(self) -> None:
        """Starts the wait for the chief anew while its Job is active, and raises once that Job has ended."""
        state = state_of_chief_job()
        self._asked_at = time.monotonic()
        if state == "active":
            self._answered_at = time.monotonic()
        elif state == "complete":
            raise _ChiefHasFinished
        elif state == "failed":  # this kind of error makes Kubernetes give the pod up
            self.expects_more_runs = False
            raise ConfigError("the chief's Job has failed for good; see its log, mend the cause, and apply again")

    def _take_exit(self, seconds: float) -> None:
        """Waits up to `seconds` for a child process to end, and queues its exit for the next heartbeat."""
        with contextlib.suppress(queue.Empty):
            exit = self.exits.get(timeout=seconds)
            if exit.kind == "crashed":
                self._log.warning(f"{exit.name} {exit.reason}")
            if exit.kind != "crashed" or len(self._unsent) < _MOST_UNSENT_EXITS:
                self._unsent.append(exit)

    def leave(self) -> None:
        """Tells the chief that this host is leaving, so that its work is moved before the lease runs out."""
        if self._run_id and not self._run_is_over:
            with contextlib.suppress(ClusterError):
                self._client.call("Heartbeat", self._request(leaving=True), 1.0)


def _raise_if_fatal(exits: Sequence[Exit]) -> None:
    for exit in exits:
        if exit.kind != "crashed":
            raise error_for(exit, exit.name)
