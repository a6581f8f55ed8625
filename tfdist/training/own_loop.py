"""The learner for a `Chief`: it holds the networks that the user's own training loop updates."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.errors import ConfigError, Warn
from tfdist.core.experience import Experience, weighted_mean
from tfdist.core.snapshot import Snapshot
from tfdist.policy.blueprint import Blueprint
from tfdist.policy.mapping import PolicyMapping
from tfdist.store.trained_variables import TrainedVariables
from tfdist.training.learner import Learner, build_for_each_policy
from tfdist.training.other_runs import frozen_policies
from tfdist.training.starting_point import StartingPoint

if TYPE_CHECKING:
    import keras

    from tfdist.policy.network import Network

_REQUESTS_BETWEEN_CHECKS = 10


class OwnLoopLearner(Learner):
    """Builds the networks for a user's own loop, and updates their observation normalisers.

    A normaliser is updated only if `normalize_observations` is set. One that just came with stored weights is frozen.
    """

    def __init__(
        self, config: Config, mapping: PolicyMapping, start: StartingPoint, tracked: Mapping[str, Any], warn: Warn
    ) -> None:
        from tfdist.policy.network import Network

        def build(name: str, own: Config, blueprint: Blueprint) -> Network:
            asked = own.algorithm.normalize_observations
            normalizes = start.has_normalizer(name, default=bool(asked))
            if normalizes and asked is False:
                raise ConfigError(
                    "algorithm.normalize_observations: the stored weights need their normaliser; unset it"
                )
            if asked and not normalizes:
                warn("algorithm.normalize_observations is not used: the stored weights have learned without it.")
            blueprint = dataclasses.replace(blueprint, normalize_observations=normalizes)
            return Network(blueprint, value=isinstance(blueprint.model, ModelSettings))

        networks = build_for_each_policy(config, mapping, start.network_revision, build, warn)
        frozen = frozen_policies(config, mapping, start.resumed, warn)
        is_shadow = config.deployment and config.deployment.mode == "shadow"  # then no version samples anything
        if tracked:
            variables = [variable for network in networks.values() for variable in network.variables]
            tracked = {"tfdist.trained_variables": TrainedVariables(tracked, variables), **tracked}
        super().__init__(mapping, networks, frozen, tracked, not is_shadow)
        self._learning = {
            name: network.normalizer
            for name, network in networks.items()
            if network.normalizer.variables and config.of_policy(name).algorithm.normalize_observations
        }
        self._whole_models: dict[Network, keras.Model] = {}
        self._noted: dict[str, tuple[int, list[np.ndarray]]] = {}
        self._warn = warn
        self._requests = 0
        self._first_spreads: list[list[float]] = []
        self._has_checked_habits = False

    def first_version(self, session: str, version: int) -> Snapshot:
        from tfdist.policy.network import default_model_with_normalizer

        # These models hold a copy of the normalisers' statistics, so they are built once those have been restored.
        self._whole_models = {
            network: default_model_with_normalizer(network)
            for name, network in self.networks.items()
            if network.normalizer.variables and network.is_default and name not in self._learning
        }
        self._first_version = version
        return super().first_version(session, version)

    def _added_spreads(self) -> list[list[float]]:
        """Returns the values of each `log_std` that tfdist has added to a user's model."""
        return [
            variable.numpy().tolist()
            for network in self.networks.values()
            if not network.is_default
            for variable in network.trainable_variables[len(network.model.trainable_variables) :]
        ]

    def has_new_first_weights(self) -> bool:
        """Returns True if the loop has yet to sample or publish, and has changed the weights, as by loading its own."""
        is_at_start = not self._requests and self.snapshot.version == self._first_version
        return is_at_start and self.has_unpublished_changes()

    def note_request(self) -> None:
        """Counts a request for experience, and warns once if the loop's updates seem to miss the workers or a part."""
        if not self._requests:
            self._first_version = self.snapshot.version
            self._first_spreads = self._added_spreads()
        self._requests += 1
        if self._has_checked_habits or self._requests % _REQUESTS_BETWEEN_CHECKS:
            return
        if self.snapshot.version > self._first_version:
            self._has_checked_habits = True
            if self._first_spreads and self._added_spreads() == self._first_spreads:
                self._warn(
                    "the spread of the Box actions is not being trained. tfdist has added it as log_std, which is in "
                    "chief.trainable_variables and not in the model's. Train those, or have the model return `log_std`."
                )
        elif self.has_unpublished_changes():
            self._has_checked_habits = True
            self._warn(
                "the model has changed, but the workers still act with its first weights. Call chief.publish() after "
                "each update."
            )

    def model_of(self, network: Network) -> keras.Model:
        """Returns a network's Keras model, which takes raw observations unless the user asked for a normaliser."""
        return self._whole_models.get(network, network.model)

    def note(self, policy: str, experience: Experience) -> None:
        """Collects statistics of a batch's observations, to update the policy's normaliser at the next publish."""
        if policy not in self._learning:
            return
        steps = experience.rewards.size
        moments = self._learning[policy].moments(experience.observations)
        earlier_steps, earlier = self._noted.get(policy, (0, moments))
        self._noted[policy] = (earlier_steps + steps, weighted_mean([earlier, moments], [earlier_steps, steps]))

    def next_version(self, metrics: Mapping[str, float], steps: int) -> Snapshot:
        # The normalisers change only now, so that until now the networks gave the workers' log-probabilities.
        while self._noted:
            policy, (noted_steps, moments) = self._noted.popitem()
            self._learning[policy].merge(noted_steps, moments)
        return super().next_version(metrics, steps)

    def refuse_gradients(self) -> None:
        if self._learning:
            raise ConfigError(
                "gradients() cannot go with algorithm.normalize_observations, because the chief sees no observations "
                "to learn their scale from. Use batches() or episodes(), or scale them in the model."
            )
