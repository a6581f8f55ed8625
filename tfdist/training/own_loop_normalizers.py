"""The observation normalisers of a `Chief`, which learn only if the user has asked for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience, weighted_mean

if TYPE_CHECKING:
    import keras
    import numpy as np

    from tfdist.policy.network import Network


class OwnLoopNormalizers:
    """A normaliser that was not asked for has come with stored weights, and stays as it is."""

    def __init__(self, config: Config, networks: Mapping[str, Network]) -> None:
        from tfdist.policy.functional import default_model_with_normalizer

        self._learning = {
            name: network.normalizer
            for name, network in networks.items()
            if network.normalizer.variables and config.of_policy(name).algorithm.normalize_observations
        }
        self._whole_models = {
            network: default_model_with_normalizer(network)
            for name, network in networks.items()
            if network.normalizer.variables and network.is_default and name not in self._learning
        }
        self._noted: dict[str, tuple[int, list[np.ndarray]]] = {}

    def model_of(self, network: Network) -> keras.Model:
        """Returns a model that takes raw observations, unless the user has asked for a normaliser in front of it."""
        return self._whole_models.get(network, network.model)

    def note(self, policy: str, experience: Experience) -> None:
        if policy not in self._learning:
            return
        steps = experience.rewards.size
        moments = self._learning[policy].moments(experience.observations)
        earlier_steps, earlier = self._noted.get(policy, (0, moments))
        self._noted[policy] = (earlier_steps + steps, weighted_mean([earlier, moments], [earlier_steps, steps]))

    def update(self) -> None:
        """Takes in what was noted. Until then, the working copy gives the log-probabilities that the workers did."""
        while self._noted:
            policy, (steps, moments) = self._noted.popitem()
            self._learning[policy].merge(steps, moments)

    def refuse_gradients(self) -> None:
        if self._learning:
            raise ConfigError(
                "gradients() cannot go with algorithm.normalize_observations, because the chief sees no observations "
                "to learn their scale from. Use batches() or episodes(), or scale them in the model."
            )
