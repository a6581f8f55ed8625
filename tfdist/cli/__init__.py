"""The `tfdist` command: parses its arguments, runs a subcommand, and turns errors into exit codes."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from tfdist.cli.commands import COMMANDS
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.reporting.streams import fill_closed_streams
from tfdist.version import __version__


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the argument parser of the `tfdist` command, and each subcommand's parser by name."""
    top = argparse.ArgumentParser(
        "tfdist",
        description="Distributed reinforcement learning for TensorFlow.",
        epilog="Exit codes: 0 finished, 1 the run failed, 2 bad usage or config, 128+N after signal N.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"tfdist {__version__}")
    group = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        parser = group.add_parser(name, help=command.help, description=command.help, allow_abbrev=False)
        parser.set_defaults(command=command.run)
        command.add_arguments(parser)
    return top, group.choices


def main(argv: Sequence[str] | None = None) -> int:
    fill_closed_streams()
    words = list(sys.argv[1:] if argv is None else argv)
    top, commands = parsers()
    # Subparsers cannot take options between key=value words, so the command's own parser is asked directly.
    known = words and words[0] in commands
    arguments = commands[words[0]].parse_intermixed_args(words[1:]) if known else top.parse_args(words or ["--help"])
    try:
        arguments.command(arguments)
        fill_closed_streams()  # the user's code may have closed one
        sys.stdout.flush()
    except TfdistError as error:
        from tfdist.reporting.log import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        return 141
    return 0
