"""The arguments that several commands share. Commands import the rest late, so that `--help` is quick."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tfdist.errors import ConfigError

if TYPE_CHECKING:
    from tfdist.config.schema import Config


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a YAML or JSON file")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="overrides, such as algorithm.epochs=4")


def read_config(arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> Config:
    from tfdist.config.loading import load_config

    path, settings = arguments.config, list(arguments.settings)
    if path is not None and "=" in path and not os.path.isfile(path):
        path, settings = None, [path, *settings]
    if path is None and not settings and defaults is None:
        raise ConfigError("give a config file, or at least an env: env=CartPole-v1")
    return load_config(path, settings, defaults=defaults)


def at_least(lowest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.replace("_", "").isdecimal() or not lowest <= int(text.replace("_", "")) < 2**31:
            raise argparse.ArgumentTypeError(f"expected a whole number from {lowest}, but got {text!r}")
        return int(text.replace("_", ""))

    return read


def read_address(text: str) -> str:
    from tfdist.config.schema import join_address, split_address

    try:
        return join_address(*split_address(text))
    except ValueError as error:
        raise ConfigError(str(error)) from None
