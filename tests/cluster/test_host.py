"""A task apart from the chief never waits for longer than it means to."""

import contextlib
import logging
import threading

from processes import free_address

from tfdist.cluster.host import _Heartbeats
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
