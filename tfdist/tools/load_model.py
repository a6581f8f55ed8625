"""Loads a stored policy as a Keras model."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.config.policies import stored_for_policy
from tfdist.config.writing import PythonValue
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.quiet import import_tensorflow
from tfdist.core.snapshot import is_of_privileged_critic
from tfdist.core.spaces import centre_and_radius
from tfdist.policy.comparing import CLOSE, greedy_outputs, outputs_agree, random_observations, run_graph
from tfdist.policy.program import Q_HEADS, Architecture, draw_noise
from tfdist.store import tracked
from tfdist.store.checkpoints import StoredPolicy
from tfdist.store.finding import choose, find_policy
from tfdist.store.settings import StoredSettings

if TYPE_CHECKING:
    import keras

    from tfdist.policy.network import Network

_COMPARED_ROWS = 64


def load_model(
    run: str | os.PathLike[str],
    /,
    *,
    model: object = None,
    best: bool = False,
    latest: bool = False,
    policy: str | None = None,
) -> keras.Model:
    """Returns a run's policy as a Keras model, which maps a batch of raw observations to a dict of outputs.

    The model holds the normaliser, and needs no cluster and no env. `run` is a run directory or a checkpoint file. If
    the run trained a model that was given as an object, `model` is a fresh one of that shape, or a factory for one.
    `best`, `latest` and `policy` pick the policy, as they do for `load_policy`.

    actions = tfdist.load_model("runs/cartpole").predict(observations)["logits"].argmax(-1)
    """
    checkpoint = find_policy(run, choose(best, latest)).of_policy(policy)
    path = Path(run).expanduser()
    architecture = checkpoint.program.architecture or _guess_architecture(checkpoint, _settings(path, checkpoint), path)
    if architecture.is_default and model is not None:
        raise ConfigError(f"model: {one_line(path)} trained the default network, which needs no `model`; leave it out")
    if not architecture.is_default and model is None:
        model = _settings(path, checkpoint).get("model")
        if not isinstance(model, str):
            name = f" ({json.loads(model.written)})" if isinstance(model, PythonValue) else ""
            raise ConfigError(
                f"model: {one_line(path)} trained a model of your own{name}, and does not store its code. Pass a fresh "
                f"one of that shape, or a factory for one: tfdist.load_model({str(path)!r}, model=...)."
            )
    tf = import_tensorflow()
    from tfdist.policy.network import RebuiltNetwork, as_keras_model

    if not (architecture.is_default or isinstance(model, str | tf.Module) or callable(model)):
        raise ConfigError(f"model: give a model, a factory, module:callable or a .keras file, not {model!r:.100}")
    network = RebuiltNetwork(checkpoint.program.spaces, architecture, model)
    _load_weights(network, checkpoint)
    is_certain = architecture.is_default and checkpoint.program.architecture is not None
    if not is_certain and not _acts_as_stored(network, checkpoint):
        raise ConfigError(
            "model: with the stored weights, this model acts differently from the trained one. Pass a model that is "
            "built as the trained one was, with the same activations. One that load_model returned will not do, since "
            "it holds the normaliser too."
        )
    return as_keras_model(network)


def _load_weights(network: Network, checkpoint: StoredPolicy) -> None:
    """Puts the checkpoint's weights into the network. Raises ConfigError if their shapes do not fit."""
    snapshot = checkpoint.snapshot
    weights = snapshot.weights[:-1] if snapshot.names[-1:] == ("epsilon:0",) else snapshot.weights
    weights = weights[: len(weights) - sum(map(is_of_privileged_critic, snapshot.names))]
    built = [tuple(variable.shape) for variable in network.variables]
    stored = [weight.shape for weight in weights]
    if built != stored:
        raise ConfigError(
            f"model: the run's network has variables of shapes {stored!s:.300}, but this one has {built!s:.300}. "
            "Pass a model that is built as the trained one was."
        )
    tracked.load_weights(network, weights)


def _acts_as_stored(network: Network, checkpoint: StoredPolicy) -> bool:
    """Returns True if the network gives the same outputs as the checkpoint's own graph, on random observations."""
    from tfdist.policy.epsilon_greedy import QValues, as_actions

    tf = import_tensorflow()
    program = checkpoint.program
    if network.state_size != program.state_size:
        return False
    observations = random_observations(program.spaces, _COMPARED_ROWS, np.random.default_rng(0))
    state = [np.zeros((_COMPARED_ROWS, program.state_size), np.float32)] if program.state_size else []
    outputs = network(program.spaces.observation.nest(observations), *map(tf.constant, state))
    if program.outputs_graph:
        *expected, _value, _epsilon = run_graph(program.outputs_graph.graph, checkpoint.snapshot, observations + state)
        return outputs_agree(expected, [tensor for of_leaf in outputs.parameters for tensor in of_leaf.values()], CLOSE)

    # The checkpoint holds only the acting graph, so greedy actions are all that can be compared.
    expected = greedy_outputs(program, checkpoint.snapshot, observations)
    if network.head == "policy":
        no_noise = draw_noise(program.noise, None, 1, np.zeros(_COMPARED_ROWS))[0]
        actions, log_probs = network.act(outputs, None, tf.constant(no_noise))
        return outputs_agree(expected, [*actions, log_probs], CLOSE)
    if network.head in Q_HEADS:
        best = QValues(network.choices, outputs.parameters[0]["q_values"]).best()
        return outputs_agree(expected[:-1], as_actions(network.choices, best), CLOSE)
    actions = []
    for leaf, parameters in zip(program.spaces.action.leaves, outputs.parameters, strict=True):
        centre, radius = centre_and_radius(leaf)
        actions.append(np.reshape(centre + radius * np.tanh(parameters["mean"]), (-1, *leaf.shape)))
    return outputs_agree(expected[:-1], actions, CLOSE)


def _settings(path: Path, checkpoint: StoredPolicy) -> dict[str, Any]:
    """Returns the run's stored settings, with a `PythonValue` in place of each object, or {} if none are stored."""
    directory = path.resolve().parent.parent if path.is_file() else path
    stored = StoredSettings.read(directory) if path.is_dir() or (directory / "run.json").exists() else None
    values = (stored or StoredSettings.guessed(checkpoint.about.get("settings") or {}, checkpoint.about)).restored()
    return stored_for_policy(values, checkpoint.about.get("policy", "")) if values else {}


def _guess_architecture(checkpoint: StoredPolicy, settings: dict[str, Any], path: Path) -> Architecture:
    """Infers the network's architecture for a checkpoint that lacks it, from the settings and the variables' names."""
    if not settings:
        raise ConfigError(
            f"{one_line(path)} does not say how its network is built, because tfdist 0.1 or a live agent wrote it. "
            "Name the run directory that trained it, or use tfdist.load_policy."
        )
    names = checkpoint.snapshot.names
    model = settings.get("model", {})
    layers = model if isinstance(model, dict) else {}
    is_dqn = "epsilon:0" in names
    is_sac = settings.get("algorithm", {}).get("name") == "sac"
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
