"""A policy whose values come from a critic that sees the whole game (MAPPO; Yu et al., 2022)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import tensorflow as tf
from gymnasium.spaces import Tuple

from tfdist.core.experience import Array, Experience, Nest
from tfdist.core.spaces import Layout
from tfdist.policy.inputs import plan_inputs
from tfdist.policy.models import ValueModel
from tfdist.policy.network import Blueprint, Network, Outputs
from tfdist.policy.normalizer import ObservationNormalizer
from tfdist.policy.strategies import scope_of
from tfdist.policy.user_models import Variable


class CentralCritic:
    """Values an agent's own observation together with the global state. It stays on the chief."""

    def __init__(self, actor: Network, blueprint: Blueprint) -> None:
        assert blueprint.state_space is not None
        self._layout = Layout(Tuple([blueprint.spaces.observation.space, blueprint.state_space]), "critic's input")
        inputs = plan_inputs(self._layout, blueprint.revision, blueprint.normalize_observations)
        self.normalizer = ObservationNormalizer(self._layout, inputs, blueprint.revision, lambda warning: None, False)
        style = replace(actor.style, hidden=actor.style.hidden or actor.default_hidden)
        self.model = ValueModel(inputs, style, "central_critic")
        arrays = [tf.zeros([1, 1, *leaf.shape], leaf.space.dtype) for leaf in self._layout.leaves]
        self(*self._layout.nest(arrays))

    @property
    def variables(self) -> list[Variable]:
        return [*self.model.variables, *self.normalizer.variables]

    def start_from(self, state: Mapping[str, np.ndarray], warn: Callable[[str], None]) -> None:
        """Takes the critic of another run, whose env may have had another state."""
        stored = [state[key] for key in state if key.startswith("central_critic/")]
        if [array.shape for array in stored] != [tuple(variable.shape) for variable in self.variables]:
            warn("warm_start: it holds no central critic that fits, so that starts afresh.")
            return
        for variable, array in zip(self.variables, stored, strict=True):
            variable.assign(array)

    def __call__(self, observations: Nest, states: Array) -> tf.Tensor:
        """Takes `[T, B, ...]`."""
        pairs = zip(self._layout.flatten((observations, states)), self._layout.leaves, strict=True)
        rows = self._layout.nest([tf.reshape(array, [-1, *leaf.shape]) for array, leaf in pairs])
        return tf.reshape(self.model(self.normalizer(rows)), tf.shape(states)[:2])


class CentralNetwork(Network):
    """Its snapshots hold only the actor."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        with scope_of(self.model):
            self.critic = CentralCritic(self, blueprint)

    @property
    def trainable_variables(self) -> list[Variable]:
        return [*super().trainable_variables, *self.critic.model.trainable_variables]

    def unroll(self, batch: Experience, training: bool = False, named: bool = False) -> Outputs:
        outputs = super().unroll(batch, training, named)
        value = self.critic(batch.observations, batch.global_states)
        return outputs._replace(value=value, named=outputs.named and {**outputs.named, "value": value})
