"""Run a whole cluster on this machine. A run directory in place of CONFIG, or as `directory`, resumes."""

from __future__ import annotations

import argparse

from tfdist.cli.arguments import add_config, read_config

add_arguments = add_config


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments)
    from tfdist.training.loop import run_training

    run_training(config, start_loopback_tasks=True)
