"""Write a trained policy that runs without tfdist: raw observations in, env actions out."""

from __future__ import annotations

import argparse
from pathlib import Path

from tfdist.cli.arguments import add_choice_of_policy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, or one checkpoint file")
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder for a SavedModel, or a file for LiteRT or ONNX")
    parser.add_argument(
        "--format",
        choices=("savedmodel", "litert", "onnx"),
        type=str.lower,
        help="unless set, litert if OUT ends in .tflite, and onnx if in .onnx",
    )
    add_choice_of_policy(parser)
    parser.add_argument("--policy", metavar="NAME", help="which one, if the run has several")


def run(arguments: argparse.Namespace) -> None:
    from tfdist.reporting.log import RunLog, printable
    from tfdist.store.finding import choose, find_policy
    from tfdist.tools.export import export_checkpoint

    checkpoint = find_policy(arguments.run, choose(arguments.best, arguments.latest), RunLog(verbose=True).warning)
    signature = export_checkpoint(
        checkpoint.of_policy(arguments.policy, "--policy {}"), arguments.out, arguments.format
    )
    print(printable(f"Wrote policy version {checkpoint.snapshot.version} to {arguments.out}: {signature}"))
