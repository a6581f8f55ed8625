"""Reads the command-line arguments that several subcommands share."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfdist.core.errors import ClusterError, ConfigError, one_line

if TYPE_CHECKING:
    from tfdist.config.schema import Config


def read_config(arguments: argparse.Namespace) -> Config:
    """Returns the config that the command line gives. If the run resumes, stored settings fill in the rest."""
    from tfdist.store.settings import load_run_config

    path, settings = config_words(arguments)
    if path is None and not settings:
        raise ConfigError("give a config file, a run directory, or at least an env: env=CartPole-v1")
    return load_run_config(path, settings)


def read_given_config(arguments: argparse.Namespace, env_is_optional: bool) -> Config:
    """Returns the config that the command line gives, without the settings stored in the config's `directory`."""
    from tfdist.config.loading import load_config
    from tfdist.store.settings import is_run

    path, settings = config_words(arguments)
    if is_run(path) or (path is None and not settings and not env_is_optional):
        return read_config(arguments)
    return load_config(path, settings, env_is_optional=env_is_optional)


def config_words(arguments: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Returns the path of the config, if the command line gives one, and the `key=value` words."""
    path = arguments.config
    settings = list(arguments.settings)
    if path is not None and "=" in path and not os.path.exists(path):
        return None, [path, *settings]
    return path, settings


def add_choice_of_policy(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--best", action="store_true", help="the best policy by evaluation, not the latest")
    choice.add_argument("--latest", action="store_true", help="a gated or pinned run's newest, not the served policy")


def at_least(lowest: int) -> Callable[[str], int]:
    """Returns an argparse type that reads a whole number of at least `lowest`."""

    def read(text: str) -> int:
        if not text.replace("_", "").isdecimal() or not lowest <= int(text.replace("_", "")) < 2**31:
            raise argparse.ArgumentTypeError(f"expected a whole number from {lowest}, but got {text!r}")
        return int(text.replace("_", ""))

    return read


def own_settings(words: Sequence[str], *more_keys: str) -> Config:
    """Parses the `key=value` `words` of a command that talks to a running chief, and returns them as a config.

    It raises ConfigError for any key other than the `security.*` settings and those in `more_keys`.
    """
    from tfdist.config.loading import load_config
    from tfdist.config.reading import read_override

    for layer in map(read_override, words):
        if layer.key[0] != "security" and ".".join(layer.key) not in more_keys:
            known = ", ".join(("security.*", *more_keys))
            raise ConfigError(f"{layer.origin}: this command takes only {known}; set the rest on the chief")
    return load_config(None, words, env_is_optional=True)


def is_address(arguments: argparse.Namespace) -> bool:
    return ":" in arguments.run and not os.path.exists(arguments.run)


def stored_status(directory: Path) -> dict[str, Any]:
    try:
        return json.loads((directory / "status.json").read_bytes())
    except (OSError, ValueError):
        problem = "is not a run directory; give the `directory` of a run, or HOST:PORT"
        if (directory / "run.json").exists():
            problem = f"has not started training; see {one_line(directory / 'logs' / 'chief.log')}"
        raise ConfigError(f"{one_line(directory)} {problem}") from None


def call_chief(arguments: argparse.Namespace, name: str, request: Any) -> Any:
    """Calls a method of the running chief that the command line names, and returns the reply."""
    from tfdist.cluster.wire.calls import Unreachable
    from tfdist.cluster.wire.client import Client
    from tfdist.cluster.wire.credentials import Credentials
    from tfdist.config.values import read_address

    address = read_address(arguments.run) if is_address(arguments) else stored_status(Path(arguments.run))["address"]
    if not address:
        raise ConfigError("this run has workers=0, so it has no address, and serves no live agents")
    with contextlib.closing(Client(address, Credentials.of(own_settings(arguments.settings).security))) as client:
        try:
            return client.call(name, request, timeout=20)
        except Unreachable as error:
            if is_address(arguments):
                raise
            run = one_line(arguments.run)
            raise ClusterError(f"{run} is not running, or not ready; try again once it is.\n{error}") from None
