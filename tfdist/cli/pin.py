"""Hold live agents at one policy version, roll it back, or release it. On-policy learning pauses meanwhile."""

from __future__ import annotations

import argparse
from pathlib import Path

from tfdist.cli.arguments import add_run_or_address, at_least, call_chief, is_address, stored_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_or_address(parser)
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--version", type=at_least(0), metavar="N", help="a recent or saved one, not the served one")
    change.add_argument("--rollback", action="store_true", help="pin the checkpoint before; under a gate, the fallback")
    change.add_argument("--release", action="store_true", help="serve the newest version, or follow the gate, again")


def run(arguments: argparse.Namespace) -> None:
    from tfdist.cluster.wire import chief_pb2 as pb
    from tfdist.reporting.pins import describe_pin

    change = "RELEASE" if arguments.release else "ROLL_BACK" if arguments.rollback else "PIN"
    run_id = "" if is_address(arguments) else stored_status(Path(arguments.run))["run_id"]
    request = pb.PinRequest(change=change, version=arguments.version, run_id=run_id)
    print(describe_pin(call_chief(arguments, "Pin", request)))
