"""List the problems of a config, its env and its model. Starts no cluster."""

from __future__ import annotations

import argparse

from tfdist.cli.arguments import add_config, read_config

add_arguments = add_config


def run(arguments: argparse.Namespace) -> None:
    config = read_config(arguments)
    from tfdist.tools.check import check_config

    check_config(config)
