"""The subcommands of `tfdist`. Each imports what it needs only when it runs, so that `--help` is quick."""

import argparse
import dataclasses
import json
import os
import socket
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from tfdist.cli.arguments import (
    call_chief,
    config_words,
    is_address,
    own_settings,
    read_config,
    read_given_config,
    stored_status,
)
from tfdist.core.errors import ConfigError, one_line

_STALE_SECONDS = 15
_MOST_SERVERS = 256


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


def task(arguments: argparse.Namespace) -> None:
    """Run one task of a cluster. Its role comes from --job and --index, from TF_CONFIG, or from Slurm."""
    from tfdist.cluster.launch.role import SlurmStep, find_role
    from tfdist.config.schema import first_conflict

    config = read_given_config(arguments, env_is_optional=True)
    slurm = SlurmStep.of(os.environ)
    task, cluster = find_role(os.environ.get("TF_CONFIG"), config.cluster, arguments.job, arguments.index, slurm)
    if slurm:
        if task.job == "chief" and config.directory is None:  # so that a requeued job resumes
            arguments.settings.append(f"directory=runs/slurm-{slurm.job_id}")
        if cluster.worker and "worker_processes" not in config.model_fields_set:
            arguments.settings.append(f"worker_processes={slurm.cpus}")
        config = read_given_config(arguments, env_is_optional=True)
    if conflict := first_conflict(config.model_copy(update={"cluster": cluster}), with_source=False):
        raise ConfigError(f"with the cluster of TF_CONFIG, {conflict}")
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


def status(arguments: argparse.Namespace) -> None:
    """Show a run's progress, its tasks and its bottleneck, or a sweep's trials from the best to the worst."""
    from tfdist.reporting.progress import without_stale_parts

    is_sweep = os.path.exists(Path(arguments.run, "sweep.json"))
    if is_address(arguments):
        from tfdist.cluster.wire import chief_pb2 as pb

        status = json.loads(call_chief(arguments, "Status", pb.StatusRequest()).json)
    else:
        if arguments.settings:
            own_settings(arguments.settings)  # so that a second run, or a mistyped word, is not passed over
        status = (_status_of_sweep if is_sweep else stored_status)(Path(arguments.run))
        if status["state"] in ("starting", "running") and time.time() - status["time"] > _STALE_SECONDS:
            status["state"] = "lost"  # its chief was killed, or is frozen
    if not is_sweep:
        status = without_stale_parts(status)
    if arguments.json:
        print(json.dumps(status))
    elif is_sweep:
        from tfdist.sweeps.status import describe_sweep

        print(describe_sweep(status))
    else:
        _print_status(status)


def _status_of_sweep(directory: Path) -> dict[str, Any]:
    from tfdist.sweeps.status import read_status

    return read_status(directory)


def _print_status(status: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from tfdist.reporting.log import printable
    from tfdist.reporting.progress import amount, describe

    print(printable(f"{status['state']} | policy version {status['policy_version']:,} | {describe(status)}"))
    if status.get("reason"):
        print(printable(status["reason"]))
    if not status["tasks"]:
        return
    unit = "decisions/s" if status.get("source") == "agents" else "steps/s"
    table = Table("task", "job", "index", "host", "pid", unit, box=None, pad_edge=False)
    for task in status["tasks"]:
        rate = task["steps_per_second"]
        cells = [task[key] for key in ("name", "job", "index", "host", "pid")] + [rate and amount(rate)]
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in cells))
    Console().print(table)


def plot(arguments: argparse.Namespace) -> None:
    """Draw the learning curves and throughput of runs, and a sweep's scores against its settings."""
    from tfdist.reporting.log import printable
    from tfdist.sweeps.plot import plot as draw

    output = arguments.output or arguments.runs[0] / "plot.png"
    draw(arguments.runs, output, arguments.metric or ())
    print(printable(f"Wrote {one_line(output)}"))


def export(arguments: argparse.Namespace) -> None:
    """Write a trained policy that runs without tfdist: raw observations in, env actions out."""
    from tfdist.reporting.log import RunLog, printable
    from tfdist.store.finding import choose, find_policy
    from tfdist.tools.export import export_checkpoint

    checkpoint = find_policy(arguments.run, choose(arguments.best, arguments.latest), RunLog(verbose=True).warning)
    policy = checkpoint.of_policy(arguments.policy, "--policy {}")
    signature = export_checkpoint(policy, arguments.out, arguments.format)
    print(printable(f"Wrote policy version {checkpoint.snapshot.version} to {one_line(arguments.out)}: {signature}"))
    if policy.program.samples:
        print(
            "This policy samples its actions, so give `noise` new uniform numbers from 0 to 1 at each call. All 0.5 "
            "gives the likeliest action."
        )


def pin(arguments: argparse.Namespace) -> None:
    """Hold live agents at one policy version, roll them back, or release them. A pin pauses on-policy learning."""
    from tfdist.cluster.wire import chief_pb2 as pb
    from tfdist.live.gate.messages import describe_pin

    change = "RELEASE" if arguments.release else "ROLL_BACK" if arguments.rollback else "PIN"
    run_id = "" if is_address(arguments) else stored_status(Path(arguments.run))["run_id"]
    request = pb.PinRequest(change=change, version=arguments.version, run_id=run_id)
    print(describe_pin(call_chief(arguments, "Pin", request)))


def serve(arguments: argparse.Namespace) -> None:
    """Decide over HTTP and JSON. With a config of spaces it learns, and with a finished run it only acts."""
    from tfdist.config.values import read_address
    from tfdist.live.serve import server

    source, words = config_words(arguments)
    if source is None and not words:
        raise ConfigError("give a config with observation_space and action_space, or the directory of a run")
    if arguments.processes > _MOST_SERVERS:
        raise ConfigError(f"--processes: {arguments.processes:,} is over the limit of {_MOST_SERVERS}; lower it")
    plan = server.ServePlan(source, words, arguments.fallback)
    server.serve(plan, read_address(arguments.address), arguments.processes)


def manifests(arguments: argparse.Namespace) -> None:
    """Print Kubernetes YAML that runs a config or its sweep, with one pod for each of its `workers`."""
    from tfdist.cluster.launch.manifests import ManifestOptions, name_from, render, worker_pods
    from tfdist.cluster.spec import spare_workers, with_default_envs
    from tfdist.cluster.wire.credentials import keys_of
    from tfdist.cluster.wire.token import find_token
    from tfdist.config.references import as_written, variables_in

    config = read_given_config(arguments, env_is_optional=False)
    subject = Path(config.directory).name if config.directory else config.env or ("data" if config.data else "live")
    name = arguments.name or name_from(str(subject))
    keys = ("kind", "image", "gpus", "memory", "storage", "claim", "token_secret", "tls_secret", "servers", "fallback")
    options = {key: getattr(arguments, key) for key in keys}
    # The run's token is the same at each rendering, and does not reveal the user's own.
    needs_token = not (arguments.token_secret or config.security.open)
    options["token"] = keys_of(find_token(None).text).derive(f"kubernetes {name}") if needs_token else None
    if config.source.is_served and not arguments.token_secret:
        options["serve_key"] = keys_of(find_token(None).text).derive(f"serve {name}")
    if config.sweep:
        from tfdist.sweeps.space import Space

        Space(config)  # so that a mistake shows here, and not in a pod
    print(render(config, ManifestOptions(name=name, **options)), end="")
    if variables := variables_in(as_written(config, given_only=True)):
        print(
            f"The pods need {', '.join(variables)}. Unless the image sets them, put them in a Secret: "
            f"kubectl create secret generic {name}-env --from-env-file=FILE",
            file=sys.stderr,
        )
    if spare := spare_workers(with_default_envs(config), worker_pods(config) * config.worker_processes):
        print(f"Warning: {spare}", file=sys.stderr)
