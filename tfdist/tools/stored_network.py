"""Builds the network that a checkpoint's weights fit, without its algorithm."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Box

from tfdist.config.sections import ModelSettings
from tfdist.core.errors import ConfigError
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.distributions import centre_and_radius
from tfdist.policy.engines import TensorFlowEngine
from tfdist.policy.network import Network
from tfdist.policy.program import Architecture, draw_noise
from tfdist.policy.random_inputs import random_observations
from tfdist.store import tracked
from tfdist.store.checkpoints import Checkpoint

_CHECKED_ROWS = 64


class _StoredNetwork(Network):
    orthogonal = False  # quicker, and the first weights are replaced

    def __init__(self, blueprint: Blueprint, architecture: Architecture) -> None:
        self.default_activation, self.batch_norm = architecture.activation, architecture.batch_norm
        if architecture.hidden is not None:
            self.default_hidden = architecture.hidden
        elif architecture.head != "policy":
            self.default_hidden = (256, 256)  # as DQN and SAC had in release 0.1
        super().__init__(blueprint, head=architecture.head, value=architecture.needs_value)


def restore_network(checkpoint: Checkpoint, architecture: Architecture, model: object) -> Network:
    """`model` is the user's, in any form that the setting takes, or None for the default network."""
    if architecture.is_default:
        memory = {"memory": architecture.memory, "memory_size": architecture.memory_size} if architecture.memory else {}
        model = ModelSettings.model_validate({"hidden": architecture.hidden, **memory})
    elif not (isinstance(model, str | tf.Module) or callable(model)):
        raise ConfigError(f"model: give a model, a factory, module:callable or a .keras file, not {model!r:.100}")
    blueprint = Blueprint(
        checkpoint.program.spaces, model, normalize_observations=architecture.normalizes, revision=architecture.revision
    )
    network = _StoredNetwork(blueprint, architecture)
    snapshot = checkpoint.snapshot
    weights = snapshot.weights[:-1] if snapshot.names[-1:] == ("epsilon:0",) else snapshot.weights
    built, stored = ([tuple(item.shape) for item in items] for items in (network.variables, weights))
    if built != stored:
        raise ConfigError(
            f"model: the run's network has variables of shapes {stored!s:.300}, but this one has {built!s:.300}. "
            "Pass a model that is built as the trained one was."
        )
    tracked.load_weights(network, weights)
    is_certain = architecture.is_default and checkpoint.program.architecture is not None
    if not is_certain and not _acts_as_stored(network, checkpoint):
        raise ConfigError(
            "model: with the stored weights, this model acts differently from the trained one. Pass a model that is "
            "built as the trained one was, with the same activations. One that load_model returned will not do, since "
            "it holds the normaliser too."
        )
    return network


def _acts_as_stored(network: Network, checkpoint: Checkpoint) -> bool:
    """Compares it with the stored graph, on random observations."""
    program, spaces = checkpoint.program, checkpoint.program.spaces
    if network.state_size != program.state_size:
        return False
    observations = random_observations(spaces, _CHECKED_ROWS, np.random.default_rng(0))
    masks = [np.ones((_CHECKED_ROWS, spaces.mask_size), bool)] if spaces.masked else []
    state = [np.zeros((_CHECKED_ROWS, program.state_size), np.float32)] if program.state_size else []
    noise = draw_noise(program.noise, None, 1, np.zeros(_CHECKED_ROWS))[0]
    outputs = network(spaces.observation.nest(observations), *map(tf.constant, state))
    engine = TensorFlowEngine(program.outputs_graph.graph if program.outputs_graph else program.graph)
    engine.load(checkpoint.snapshot.weights)
    if program.outputs_graph:
        expected = engine.run([*observations, *state])[:-2]
        found = [tensor for part in outputs.parameters for tensor in part.values()]
    else:
        acted, leaves = engine.run([*observations, *masks, noise, *state]), spaces.action.leaves
        expected = acted[: len(leaves)]
        if network.parts.head == "policy":
            actions, log_probs = network.act(outputs, None, tf.constant(noise))
            found, expected = [*actions, log_probs], [*expected, acted[2 * len(leaves)]]
        else:
            found = []
            for leaf, part in zip(leaves, outputs.parameters, strict=True):
                if isinstance(leaf.space, Box):
                    centre, radius = centre_and_radius(leaf)
                    found.append(np.reshape(centre + radius * np.tanh(part["mean"]), (-1, *leaf.shape)))
                else:
                    found.append(np.argmax(part["q_values"], -1))
    # Not every row must agree, since rounding can break a tie either way.
    return all(np.isclose(a, b, rtol=0.02, atol=0.01).mean() > 0.9 for a, b in zip(found, expected, strict=True))
