"""Draw the learning curves and throughput of runs. Seeds of the same settings share a line and a band."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="directories of runs or of sweeps")
    parser.add_argument(
        "--metric", action="append", metavar="M", help="one from metrics.jsonl, or evaluation/NAME; repeat it for more"
    )
    parser.add_argument(
        "--output", type=Path, metavar="F", help="a .png, .svg or .pdf (default: plot.png in the first)"
    )


def run(arguments: argparse.Namespace) -> None:
    from tfdist.reporting.log import printable
    from tfdist.tools.plot import plot

    output = arguments.output or arguments.runs[0] / "plot.png"
    plot(arguments.runs, output, arguments.metric or ())
    print(printable(f"Wrote {output}"))
