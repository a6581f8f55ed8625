"""Show a run's progress, its tasks and its bottleneck."""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path
from typing import Any

from tfdist.cli.arguments import read_address
from tfdist.errors import ConfigError

_STALE_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN_OR_ADDRESS", help="a run directory, or its chief's HOST:PORT")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    is_address = ":" in arguments.run and not Path(arguments.run).exists()
    status = _ask(read_address(arguments.run)) if is_address else _read(Path(arguments.run))
    if arguments.json:
        print(json.dumps(status))
    else:
        _show(status)


def _ask(address: str) -> dict[str, Any]:
    from tfdist.wire import chief_pb2 as pb
    from tfdist.wire.client import Client

    client = Client(address)
    try:
        return json.loads(client.call("Status", pb.StatusRequest(), timeout=5).json)
    finally:
        client.close()


def _read(directory: Path) -> dict[str, Any]:
    try:
        status = json.loads((directory / "status.json").read_bytes())
    except (OSError, ValueError):
        if (directory / "run.json").exists():
            raise ConfigError(f"{directory} has not started training; see {directory / 'logs' / 'chief.log'}") from None
        raise ConfigError(f"{directory} is not a run directory; give the `directory` of a run, or HOST:PORT") from None
    if status["state"] in ("starting", "running") and time.time() - status["time"] > _STALE_SECONDS:
        status["state"] = "lost"  # its chief was killed, or is frozen
    return status


def _show(status: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from tfdist.run.console import printable
    from tfdist.run.progress import amount, describe

    print(printable(f"{status['state']} | policy version {status['policy_version']:,} | {describe(status)}"))
    if status.get("reason"):
        print(printable(status["reason"]))
    table = Table("task", "job", "index", "host", "pid", "steps/s", box=None, pad_edge=False)
    for task in status["tasks"]:
        rate = task["steps_per_second"]
        cells = [task[key] for key in ("name", "job", "index", "host", "pid")] + [rate and amount(rate)]
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in cells))
    Console().print(table)
