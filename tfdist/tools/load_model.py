"""Loads a stored policy as a Keras model."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfdist.config import python_values
from tfdist.config.policies import stored_for_policy
from tfdist.core.errors import ConfigError
from tfdist.core.quiet import import_tensorflow
from tfdist.policy.program import Architecture
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.finding import choose, find_policy_and_warn
from tfdist.store.settings import StoredSettings

if TYPE_CHECKING:
    import keras


def load_model(
    run: str | os.PathLike[str],
    /,
    *,
    model: object = None,
    best: bool = False,
    latest: bool = False,
    policy: str | None = None,
) -> keras.Model:
    """A run's policy as a Keras model: a batch of raw observations in, and the dict of outputs out.

    It holds the normaliser, and needs no cluster and no env. `run` is a run directory or a checkpoint file. If the
    run trained a model that was given as an object, `model` is a fresh one of that shape, or a factory for one.
    `best`, `latest` and `policy` pick the policy, as they do for `load_policy`.

    actions = tfdist.load_model("runs/cartpole").predict(observations)["logits"].argmax(-1)
    """
    checkpoint = find_policy_and_warn(run, choose(best, latest)).of_policy(policy)
    path = Path(run).expanduser()
    architecture = checkpoint.program.architecture or _guess_architecture(checkpoint, _settings(path, checkpoint), path)
    if architecture.is_default and model is not None:
        raise ConfigError(f"model: {path} trained the default network, which needs no `model`; leave it out")
    if not architecture.is_default and model is None:
        model = _settings(path, checkpoint).get("model")
        if not isinstance(model, str):
            name = f" ({json.loads(model.written)})" if isinstance(model, python_values.PythonValue) else ""
            raise ConfigError(
                f"model: {path} trained a model of your own{name}, and does not store its code. Pass a fresh one of "
                f"that shape, or a factory for one: tfdist.load_model({str(path)!r}, model=...)."
            )
    import_tensorflow()
    from tfdist.policy.functional import whole_policy
    from tfdist.tools.stored_network import restore_network

    return whole_policy(restore_network(checkpoint, architecture, model))


def _settings(path: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of the run, with a `PythonValue` in place of each object. Empty if they are not stored."""
    directory = path.resolve().parent.parent if path.is_file() else path
    stored = StoredSettings.read(directory) if path.is_dir() or (directory / "run.json").exists() else None
    if not stored:
        values = checkpoint.about.get("settings") or {}
        stored = StoredSettings(
            values, list(python_values.guess_python_values(values, checkpoint.about.get("env"))), []
        )
    python_values.put_back(stored.values, stored.python_values)
    return stored_for_policy(stored.values, checkpoint.about.get("policy", "")) if stored.values else {}


def _guess_architecture(checkpoint: Checkpoint, settings: dict[str, Any], path: Path) -> Architecture:
    """For a checkpoint that stores none: from the run's settings, and the names of the variables."""
    if not settings:
        raise ConfigError(
            f"{path} does not say how its network is built, because tfdist 0.1 or a live agent wrote it. Name the run "
            "directory that trained it, or use tfdist.load_policy."
        )
    names, model = checkpoint.snapshot.names, settings.get("model", {})
    layers = model if isinstance(model, dict) else {}
    is_dqn, is_sac = "epsilon:0" in names, settings.get("algorithm", {}).get("name") == "sac"
    has_value = any(name.startswith(("policy/value_head/", "value/head/")) for name in names)
    hidden = layers.get("hidden")
    return Architecture(
        head=("dueling" if has_value else "q_values") if is_dqn else "squashed" if is_sac else "policy",
        needs_value=has_value and not is_dqn,
        is_default=isinstance(model, dict),
        hidden=None if hidden is None else tuple(hidden),
        activation=layers.get("activation") or ("relu" if is_dqn or is_sac else "tanh"),
        memory=layers.get("memory"),
        memory_size=layers.get("memory_size", 0),
        normalizes=any(name.startswith("normalizer_") for name in names),
        revision=checkpoint.network_revision,
    )
