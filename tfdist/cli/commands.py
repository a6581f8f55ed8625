"""The subcommands of `tfdist`. Each imports what it needs only when it runs, so that `--help` is quick."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tfdist.cli import evaluate
from tfdist.cli.arguments import (
    add_choice_of_policy,
    add_config,
    add_run_or_address,
    at_least,
    call_chief,
    is_address,
    own_settings,
    read_config,
    read_given_config,
    stored_status,
)
from tfdist.core.errors import ConfigError, one_line

_STALE_SECONDS = 15


class Command(NamedTuple):
    """A subcommand of `tfdist`: the function that declares its arguments, the function that runs it, and its help."""

    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]
    help: str | None


def train(arguments: argparse.Namespace) -> None:
    """Run a whole cluster on this machine. A run directory in place of CONFIG, or as `directory`, resumes."""
    config = read_config(arguments)
    from tfdist.training.loop import run_training

    run_training(config, start_loopback_tasks=True)


def sweep(arguments: argparse.Namespace) -> None:
    """Search for settings, and score the best on fresh seeds. With no sweep.space, run several seeds."""
    config = read_given_config(arguments, env_is_optional=False)
    from tfdist.sweeps.sweep import run_sweep

    run_sweep(config, start_loopback_tasks=True)


def _add_task_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--job", help="chief, ps, worker or evaluator")
    parser.add_argument("--index", type=at_least(0), help="which task of that job, from 0")


def task(arguments: argparse.Namespace) -> None:
    """Run one task of a cluster. Its role comes from --job and --index, from TF_CONFIG, or from Slurm."""
    from tfdist.cluster.launch.role import SlurmStep, find_role

    config = read_given_config(arguments, env_is_optional=True)
    slurm = SlurmStep.of(os.environ)
    task, cluster = find_role(os.environ.get("TF_CONFIG"), config.cluster, arguments.job, arguments.index, slurm)
    if slurm:
        if task.job == "chief" and config.directory is None:  # so that a requeued job resumes
            arguments.settings.append(f"directory=runs/slurm-{slurm.job_id}")
        if cluster.worker and "worker_processes" not in config.model_fields_set:
            arguments.settings.append(f"worker_processes={slurm.cpus}")
        config = read_given_config(arguments, env_is_optional=True)
    if task.job == "chief" and config.sweep:
        from tfdist.sweeps.sweep import run_sweep

        run_sweep(read_given_config(arguments, env_is_optional=False).model_copy(update={"cluster": cluster}))
    elif task.job == "chief":
        from tfdist.training.loop import run_training

        run_training(read_config(arguments).model_copy(update={"cluster": cluster}))
    else:
        from tfdist.cluster.host import host

        processes = config.worker_processes if task.job == "worker" else 1
        tasks = [dataclasses.replace(task, process=process) for process in range(processes)]
        host(tasks, (cluster.chief or ("",))[0], config)


def _add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST:PORT", help="where the chief listens")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="this machine's own, such as timeouts.join=60")
    parser.add_argument("--processes", type=at_least(1), default=1, metavar="N", help="worker processes (default 1)")


def worker(arguments: argparse.Namespace) -> None:
    """Join a running chief as one more worker. It needs no config."""
    from tfdist.cluster.host import host
    from tfdist.cluster.spec import Task
    from tfdist.config.limits import LIMITS
    from tfdist.config.values import read_address

    address = read_address(arguments.address)
    if arguments.processes > (limit := LIMITS["worker_processes"]):
        raise ConfigError(f"--processes: {arguments.processes:,} is over the limit of {limit:,}; lower it")
    config = own_settings(arguments.settings, "timeouts.join", "timeouts.lease", "start_method")
    label = f"worker-{socket.gethostname()[:60]}-{uuid.uuid4().hex[:6]}"
    host([Task("worker", process=process, label=label) for process in range(arguments.processes)], address, config)


def check(arguments: argparse.Namespace) -> None:
    """List the problems of a config, its env and its model. Starts no cluster."""
    config = read_config(arguments)
    from tfdist.tools.check import check_config

    check_config(config)


def _add_status_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_or_address(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def status(arguments: argparse.Namespace) -> None:
    """Show a run's progress, its tasks and its bottleneck."""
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
        _print_status(status)


def _print_status(status: dict[str, Any]) -> None:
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


def _add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="directories of runs or of sweeps")
    parser.add_argument(
        "--metric", action="append", metavar="M", help="one from metrics.jsonl, or evaluation/NAME; repeat it for more"
    )
    parser.add_argument(
        "--output", type=Path, metavar="F", help="a .png, .svg or .pdf (default: plot.png in the first)"
    )


def plot(arguments: argparse.Namespace) -> None:
    """Draw the learning curves and throughput of runs. Seeds of the same settings share a line and a band."""
    from tfdist.reporting.log import printable
    from tfdist.tools.plot import plot as draw

    output = arguments.output or arguments.runs[0] / "plot.png"
    draw(arguments.runs, output, arguments.metric or ())
    print(printable(f"Wrote {one_line(output)}"))


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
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


def export(arguments: argparse.Namespace) -> None:
    """Write a trained policy that runs without tfdist: raw observations in, env actions out."""
    from tfdist.reporting.log import RunLog, printable
    from tfdist.store.finding import choose, find_policy
    from tfdist.tools.export import export_checkpoint

    checkpoint = find_policy(arguments.run, choose(arguments.best, arguments.latest), RunLog(verbose=True).warning)
    signature = export_checkpoint(
        checkpoint.of_policy(arguments.policy, "--policy {}"), arguments.out, arguments.format
    )
    print(printable(f"Wrote policy version {checkpoint.snapshot.version} to {one_line(arguments.out)}: {signature}"))


def _add_pin_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_or_address(parser)
    change = parser.add_mutually_exclusive_group()
    change.add_argument("--version", type=at_least(0), metavar="N", help="a recent or saved one, not the served one")
    change.add_argument("--rollback", action="store_true", help="pin the checkpoint before; under a gate, the fallback")
    change.add_argument("--release", action="store_true", help="serve the newest version, or follow the gate, again")


def pin(arguments: argparse.Namespace) -> None:
    """Hold live agents at one policy version, roll it back, or release it. On-policy learning pauses meanwhile."""
    from tfdist.cluster.wire import chief_pb2 as pb
    from tfdist.live.gate.messages import describe_pin

    change = "RELEASE" if arguments.release else "ROLL_BACK" if arguments.rollback else "PIN"
    run_id = "" if is_address(arguments) else stored_status(Path(arguments.run))["run_id"]
    request = pb.PinRequest(change=change, version=arguments.version, run_id=run_id)
    print(describe_pin(call_chief(arguments, "Pin", request)))


def _add_manifests_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--image", required=True, metavar="I", help="holds tfdist and the env; see launch/Dockerfile")
    parser.add_argument("--kind", choices=("job", "tfjob"), type=str.lower, default="job", help="default: job")
    parser.add_argument("--name", help="of the objects (default: from the config's directory or env)")
    parser.add_argument("--gpus", type=at_least(0), default=0, metavar="N", help="for the chief (default 0)")
    parser.add_argument("--memory", default="4Gi", metavar="SIZE", help="for each pod (default 4Gi)")
    parser.add_argument("--storage", default="10Gi", metavar="SIZE", help="for the checkpoints (default 10Gi)")
    parser.add_argument("--claim", metavar="NAME", help="an existing PersistentVolumeClaim to keep the run in")
    parser.add_argument("--token-secret", metavar="NAME", help="an existing Secret whose key `token` is the token")
    parser.add_argument(
        "--tls-secret", metavar="NAME", help="a Secret with tls.crt, tls.key and ca.crt, for mutual TLS"
    )


def manifests(arguments: argparse.Namespace) -> None:
    """Print Kubernetes YAML that runs a config or its sweep, with one pod for each of its `workers`."""
    from tfdist.cluster.launch.manifests import ManifestOptions, name_from, render, worker_pods
    from tfdist.cluster.spec import spare_workers, with_default_envs
    from tfdist.cluster.wire.credentials import keys_of
    from tfdist.cluster.wire.token import find_token
    from tfdist.config.references import as_written, variables_in

    config = read_given_config(arguments, env_is_optional=False)
    name = arguments.name or name_from(
        Path(config.directory).name if config.directory else str(config.env or ("data" if config.data else "live"))
    )
    options = {
        key: getattr(arguments, key)
        for key in ("image", "gpus", "memory", "storage", "claim", "token_secret", "tls_secret")
    }
    # The run's token is the same at each rendering, and does not reveal the user's own.
    needs_token = not (arguments.token_secret or config.security.open)
    options["token"] = keys_of(find_token(None).text).derive(f"kubernetes {name}") if needs_token else None
    if config.sweep:
        from tfdist.sweeps.space import Space

        Space(config)  # so that a mistake shows here, and not in a pod
    print(render(config, ManifestOptions(name=name, tfjob=arguments.kind == "tfjob", **options)), end="")
    if variables := variables_in(as_written(config, given_only=True)):
        print(
            f"The pods need {', '.join(variables)}. Unless the image sets them, put them in a Secret: "
            f"kubectl create secret generic {name}-env --from-env-file=FILE",
            file=sys.stderr,
        )
    if spare := spare_workers(with_default_envs(config), worker_pods(config) * config.worker_processes):
        print(f"Warning: {spare}", file=sys.stderr)


COMMANDS = {
    "train": Command(add_config, train, train.__doc__),
    "sweep": Command(add_config, sweep, sweep.__doc__),
    "task": Command(_add_task_arguments, task, task.__doc__),
    "worker": Command(_add_worker_arguments, worker, worker.__doc__),
    "check": Command(add_config, check, check.__doc__),
    "status": Command(_add_status_arguments, status, status.__doc__),
    "evaluate": Command(evaluate.add_arguments, evaluate.run, evaluate.__doc__),
    "plot": Command(_add_plot_arguments, plot, plot.__doc__),
    "export": Command(_add_export_arguments, export, export.__doc__),
    "pin": Command(_add_pin_arguments, pin, pin.__doc__),
    "manifests": Command(_add_manifests_arguments, manifests, manifests.__doc__),
}
