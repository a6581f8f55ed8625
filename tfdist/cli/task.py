"""Run one task of a cluster. Its role comes from TF_CONFIG, or from --job and --index."""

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
    from tfdist.cluster.tf_config import find_role

    config = read_given_config(arguments, env_is_optional=True)
    task, cluster = find_role(os.environ.get("TF_CONFIG"), config.cluster, arguments.job, arguments.index)
    if task.job == "chief":
        from tfdist.tasks.chief.training import run_training

        run_training(read_config(arguments).model_copy(update={"cluster": cluster}))
    else:
        from tfdist.tasks.host import host

        processes = config.worker_processes if task.job == "worker" else 1
        tasks = [dataclasses.replace(task, process=process) for process in range(processes)]
        host(tasks, (cluster.chief or ("",))[0], config)
