"""Join a running chief as one more worker. It needs no config."""

from __future__ import annotations

import argparse
import socket
import uuid

from tfdist.cli.arguments import at_least, own_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST:PORT", help="where the chief listens")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="this machine's own, such as timeouts.join=60")
    parser.add_argument("--processes", type=at_least(1), default=1, metavar="N", help="worker processes (default 1)")


def run(arguments: argparse.Namespace) -> None:
    from tfdist.cluster.host import host
    from tfdist.cluster.spec import Task
    from tfdist.config.addresses import read_address
    from tfdist.config.limits import LIMITS
    from tfdist.core.errors import ConfigError

    address = read_address(arguments.address)
    if arguments.processes > (limit := LIMITS["worker_processes"]):
        raise ConfigError(f"--processes: {arguments.processes:,} is over the limit of {limit:,}; lower it")
    config = own_settings(arguments.settings, "timeouts.join", "timeouts.lease", "start_method")
    label = f"worker-{socket.gethostname()[:60]}-{uuid.uuid4().hex[:6]}"
    host([Task("worker", process=process, label=label) for process in range(arguments.processes)], address, config)
