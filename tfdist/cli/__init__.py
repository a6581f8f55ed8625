"""The `tfdist` command: declares its arguments, runs a subcommand, and turns errors into exit codes."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from tfdist.cli import commands, evaluate
from tfdist.cli.arguments import add_choice_of_policy, at_least
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.quiet import hide_from_tensorflow, prefer_quiet_logs
from tfdist.reporting.log import fill_closed_streams
from tfdist.version import __version__


def parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Returns the argument parser of the `tfdist` command, and each subcommand's parser by name."""
    top = ArgumentParser(
        "tfdist",
        description="Distributed reinforcement learning for TensorFlow.",
        epilog="Exit codes: 0 finished, 1 the run failed, 2 bad usage or config, 128+N after signal N.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"tfdist {__version__}")
    group = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(run: Callable[[Namespace], None], name: str = "", text: str | None = None) -> ArgumentParser:
        text = text or run.__doc__
        parser = group.add_parser(name or run.__name__, help=text, description=text, allow_abbrev=False)
        parser.set_defaults(command=run)
        return parser

    _with_config(add(commands.train))
    _with_config(add(commands.sweep))

    task = _with_config(add(commands.task))
    task.add_argument("--job", help="chief, ps, worker, evaluator or learner")
    task.add_argument("--index", type=at_least(0), help="which task of that job, from 0")

    worker = add(commands.worker)
    worker.add_argument("address", metavar="HOST:PORT", help="where the chief listens")
    worker.add_argument("settings", nargs="*", metavar="key=value", help="this machine's own, such as timeouts.join=60")
    worker.add_argument("--processes", type=at_least(1), default=1, metavar="N", help="worker processes (default 1)")

    _with_config(add(commands.check))
    _with_run_or_address(add(commands.status)).add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_arguments(add(evaluate.run, "evaluate", evaluate.__doc__))

    plot = add(commands.plot)
    plot.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="directories of runs or of sweeps")
    plot.add_argument(
        "--metric", action="append", metavar="M", help="one from metrics.jsonl, or evaluation/NAME; repeat it for more"
    )
    plot.add_argument("--output", type=Path, metavar="F", help="a .png, .svg or .pdf (default: plot.png in the first)")

    export = add(commands.export)
    export.add_argument("run", metavar="RUN", help="a run directory, or one checkpoint file")
    export.add_argument("out", metavar="OUT", type=Path, help="a folder for a SavedModel, or a file for LiteRT or ONNX")
    by_ending = "unless set, litert if OUT ends in .tflite, and onnx if in .onnx"
    export.add_argument("--format", choices=("savedmodel", "litert", "onnx"), type=str.lower, help=by_ending)
    add_choice_of_policy(export)
    export.add_argument("--policy", metavar="NAME", help="which one, if the run has several")

    pin = _with_run_or_address(add(commands.pin)).add_mutually_exclusive_group()
    pin.add_argument("--version", type=at_least(0), metavar="N", help="a recent or saved one, not the served one")
    pin.add_argument("--rollback", action="store_true", help="pin the checkpoint before; under a gate, the fallback")
    pin.add_argument("--release", action="store_true", help="serve the newest version, or follow the gate, again")

    serve = _with_config(add(commands.serve))
    serve.add_argument("--address", default="127.0.0.1:8000", metavar="HOST:PORT", help="default: 127.0.0.1:8000")
    serve.add_argument("--processes", type=at_least(1), default=1, metavar="N", help="that answer (default 1)")
    serve.add_argument("--fallback", metavar="MODULE:FUNCTION", help="your rule, used until a policy is better")

    pods = _with_config(add(commands.manifests))
    pods.add_argument("--image", required=True, metavar="I", help="holds tfdist and the env; see launch/Dockerfile")
    pods.add_argument("--kind", choices=("job", "jobset", "tfjob"), type=str.lower, default="job", help="default: job")
    pods.add_argument("--name", help="of the objects (default: from the config's directory or env)")
    pods.add_argument("--gpus", type=at_least(0), default=0, metavar="N", help="for the chief, or each learner")
    pods.add_argument("--memory", default="4Gi", metavar="SIZE", help="for each pod (default 4Gi)")
    pods.add_argument("--storage", default="10Gi", metavar="SIZE", help="for the checkpoints (default 10Gi)")
    pods.add_argument("--servers", type=at_least(0), metavar="N", help="pods of `serve`, for a live run (default 2)")
    pods.add_argument("--fallback", metavar="MODULE:FUNCTION", help="your rule, for those pods")
    pods.add_argument("--claim", metavar="NAME", help="an existing PersistentVolumeClaim to keep the run in")
    pods.add_argument("--token-secret", metavar="NAME", help="an existing Secret whose key `token` is the token")
    pods.add_argument("--tls-secret", metavar="NAME", help="a Secret with tls.crt, tls.key and ca.crt, for mutual TLS")
    return top, group.choices


def _with_config(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a YAML or JSON file, or a run directory")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="overrides, such as algorithm.epochs=4")
    return parser


def _with_run_or_address(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("run", metavar="RUN_OR_ADDRESS", help="a run directory, or its chief's HOST:PORT")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as security.token_file=FILE")
    return parser


def _parse(words: list[str]) -> Namespace:
    top, by_name = parsers()
    if not words or words[0] not in by_name:
        return top.parse_args(words or ["--help"])
    # Subparsers cannot take options between key=value words, so the command's own parser is asked directly.
    parser = by_name[words[0]]
    arguments, unknown = parser.parse_known_intermixed_args(words[1:])
    if unknown:
        hint = "; give a setting with no dashes, as in steps=1000" if "config" in arguments else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    fill_closed_streams()
    if argv is None:  # the process is the command's own
        hide_from_tensorflow()
        prefer_quiet_logs()
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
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
