"""Write a trained policy that runs without tfdist: raw observations in, env actions out."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, or one checkpoint file")
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder for a SavedModel, or a file for LiteRT")
    parser.add_argument(
        "--format", choices=("savedmodel", "litert"), type=str.lower, help="litert if OUT ends in .tflite, unless set"
    )
    parser.add_argument("--best", action="store_true", help="the best snapshot by evaluation, not the latest")


def run(arguments: argparse.Namespace) -> None:
    from tfdist.quiet import import_tensorflow
    from tfdist.reporting.log import RunLog, printable
    from tfdist.run.checkpoints import find_policy

    checkpoint = find_policy(arguments.run, arguments.best, RunLog(verbose=True).warning)
    import_tensorflow()
    from tfdist.tools.export import export

    litert = arguments.format == "litert" or (arguments.format is None and arguments.out.suffix == ".tflite")
    signature = export(checkpoint.program, checkpoint.snapshot, arguments.out, litert)
    print(printable(f"Wrote policy version {checkpoint.snapshot.version} to {arguments.out}: {signature}"))
