"""Run one task of a cluster. Its role comes from --job and --index, from TF_CONFIG, or from Slurm."""

from __future__ import annotations

import argparse
import dataclasses
import os

from tfdist.cli.arguments import add_config, at_least, read_config, read_given_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--job", help="chief, ps, worker or evaluator")
    parser.add_argument("--index", type=at_least(0), help="which task of that job, from 0")


def run(arguments: argparse.Namespace) -> None:
    from tfdist.cluster.launch.slurm import SlurmStep
    from tfdist.cluster.launch.tf_config import find_role

    config, slurm = read_given_config(arguments, env_is_optional=True), SlurmStep.of(os.environ)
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
