"""Show a run's progress, its tasks and its bottleneck."""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path
from typing import Any

from tfdist.cli.arguments import add_run_or_address, call_chief, is_address, stored_status

_STALE_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_or_address(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    if is_address(arguments):
        from tfdist.cluster.wire import chief_pb2 as pb

        status = json.loads(call_chief(arguments, "Status", pb.StatusRequest()).json)
    else:
        status = stored_status(Path(arguments.run))
        if status["state"] in ("starting", "running") and time.time() - status["time"] > _STALE_SECONDS:
            status["state"] = "lost"  # its chief was killed, or is frozen
    if arguments.json:
        print(json.dumps(status))
    else:
        _show(status)


def _show(status: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from tfdist.reporting.log import printable
    from tfdist.reporting.progress import amount, describe

    print(printable(f"{status['state']} | policy version {status['policy_version']:,} | {describe(status)}"))
    if status.get("reason"):
        print(printable(status["reason"]))
    unit = "decisions/s" if status.get("source") == "agents" else "steps/s"
    table = Table("task", "job", "index", "host", "pid", unit, box=None, pad_edge=False)
    for task in status["tasks"]:
        rate = task["steps_per_second"]
        cells = [task[key] for key in ("name", "job", "index", "host", "pid")] + [rate and amount(rate)]
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in cells))
    Console().print(table)
