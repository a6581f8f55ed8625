"""Search for settings, and score the best on fresh seeds. With no sweep.space, run several seeds."""

from __future__ import annotations

import argparse

from tfdist.cli.arguments import add_config, read_given_config

add_arguments = add_config


def run(arguments: argparse.Namespace) -> None:
    config = read_given_config(arguments, env_is_optional=False)
    from tfdist.sweeps.sweep import run_sweep

    run_sweep(config, start_loopback_tasks=True)
