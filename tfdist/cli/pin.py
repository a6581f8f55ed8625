"""Hold live agents at one policy version, roll it back, or release it. On-policy learning pauses meanwhile."""

from __future__ import annotations

import argparse

from tfdist.cli.arguments import add_run_or_address, at_least, call_chief


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_or_address(parser)
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--version", type=at_least(0), metavar="N", help="a recent or saved one, not the served one")
    change.add_argument("--rollback", action="store_true", help="pin the last checkpoint before the served version")
    change.add_argument("--release", action="store_true", help="serve the newest version again")


def run(arguments: argparse.Namespace) -> None:
    from tfdist.wire import chief_pb2 as pb

    change = "RELEASE" if arguments.release else "ROLL_BACK" if arguments.rollback else "PIN"
    request = pb.PinRequest(change=change, version=arguments.version)
    reply = call_chief(arguments, "Pin", request)
    state = f"pinned to version {reply.version}" if reply.pinned else "served each new version"
    print(f"Agents are {state}. The newest is {reply.newest_version}.")
