"""Finds and loads the policy in a run directory or a checkpoint file."""

import logging
import os
from pathlib import Path
from typing import Literal

from tfdist.core.encoding import has_encoding
from tfdist.core.errors import ConfigError, Warn, one_line
from tfdist.core.spaces import Spaces
from tfdist.policy.policy import Policy
from tfdist.store.checkpoints import BEST, PINNED, PROMOTED, Checkpoint, latest_about, read_latest
from tfdist.store.files import Damaged
from tfdist.store.served import read_gate

Choice = Literal["served", "latest", "best"]
"""Says which of a run's policies to load. "served" is the one that live agents use, and otherwise the latest."""

_package_log = logging.getLogger("tfdist")


class ServesFallback(ConfigError):
    """The error for loading a live run's deployed policy while its agents use their fallback rule, and no policy."""


def choose(best: bool, latest: bool) -> Choice:
    """Converts the flags `best` and `latest` to "best", "latest" or, with neither, "served". Raises if both are set."""
    if best and latest:
        raise ConfigError("best and latest name two policies; ask for one")
    return "best" if best else "latest" if latest else "served"


def load_policy(
    location: str | os.PathLike[str], /, *, best: bool = False, latest: bool = False, policy: str | None = None
) -> Policy:
    """Loads the policy of a run directory, or the one in a checkpoint file.

        action = tfdist.load_policy("runs/cartpole").act(observation)

    By default a run gives its latest policy, and with `best` the one that scored highest in evaluation. A live run
    whose agents get only tested or operator-chosen versions gives the version that they use. If they use their fallback
    rule instead, this raises. `latest` always loads the newest version. In a run with several policies, `policy` is the
    name of the one to load.
    """
    checkpoint = find_policy(location, choose(best, latest)).of_policy(policy)
    return Policy(checkpoint.program, checkpoint.snapshot)


def find_policy(
    location: str | os.PathLike[str], choice: Choice, warn: Warn = _package_log.warning, policy_only: bool = True
) -> Checkpoint:
    """Reads a checkpoint file, or the checkpoint of a run directory that `choice` names.

    `choice` is "latest", "best" (by evaluation) or "served" (the one that live agents use, or else the latest).
    """
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"expected the path of a run, such as result.directory, but got {location!r:.100}")
    path = Path(location).expanduser()
    shown = one_line(path)
    folder = path / "checkpoints"
    if path.suffix == ".keras" and path.is_file():
        raise ConfigError(f"{shown} is a Keras model, not a run; read it with keras.models.load_model")
    if path.suffix.lower() in (".yaml", ".yml", ".json") and path.is_file():
        raise ConfigError(f"{shown} is a config, not a run; give the `directory` of the run that it has trained")
    if path.is_file():
        return Checkpoint.read(path, policy_only)
    if (path / "sweep.json").exists():
        raise ConfigError(f"{shown} is a sweep; name one of the runs inside it, which its sweep.json lists")
    if not (path / "run.json").exists() and not folder.exists():
        raise ConfigError(f"{shown} is not a run directory or a checkpoint; give the `directory` of a run")
    if choice == "best":
        if not (folder / BEST).exists():
            raise ConfigError(
                f"{shown} has no best policy, because nothing was evaluated, or episodes were cut off each time. Use "
                "the latest instead, or set evaluation.max_episode_steps to score an endless env."
            )
        return Checkpoint.read(folder / BEST, policy_only=True)
    served = choice == "served" and pinned_or_promoted(path)
    if found := served or read_latest(folder, warn, policy_only, needs_replay=False):
        return found
    raise ConfigError(f"{shown} has no checkpoint yet; wait for the first, or stop the run with Ctrl-C, which saves")


def encoded_spaces(run: Path | None) -> Spaces | None:
    """Returns a stored run's spaces if they encode a data table's raw columns or named actions, and otherwise None."""
    if not run:
        return None
    spaces = find_policy(run, "latest", lambda _: None).programs.mapping.env.distinct[0]
    return spaces if has_encoding(spaces.observation.space) or has_encoding(spaces.action.space) else None


def pinned_or_promoted(directory: Path) -> Checkpoint | None:
    """Returns the policy that a live run's agents use, if an operator chose (pinned) it or a trial promoted it.

    It returns None if they simply use the latest policy, and raises `ServesFallback` if they use their fallback rule.
    """
    folder = directory / "checkpoints"
    try:
        if (folder / PINNED).exists():
            return Checkpoint.read(folder / PINNED, policy_only=True)
        gate = read_gate(folder)
        settings = (latest_about(folder).get("settings") or {}).get("deployment") or {}
        mode = (gate and gate.mode) or settings.get("mode", "direct")
        if mode == "direct":
            return None
        if mode == "shadow":
            reason = "its deployment is shadow"
        elif gate and gate.pins_fallback:
            reason = "it has been pinned to that"
        elif not (folder / PROMOTED).exists():
            reason = "the gate has no promoted policy"
        else:
            return Checkpoint.read(folder / PROMOTED, policy_only=True)
    except Damaged as error:
        reason = str(error)
    raise ServesFallback(
        f"{one_line(directory)} serves its agents' fallback, because {reason}. For its newest network, which has "
        f"not been shown to be better, use tfdist.load_policy({str(directory)!r}, latest=True), or --latest with a "
        "command."
    )
