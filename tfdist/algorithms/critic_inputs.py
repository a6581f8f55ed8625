"""Prepares observations for critics, which may see parts that the `critic_only` setting hides from the policy."""

import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.core.snapshot import PRIVILEGED_CRITIC
from tfdist.policy.blueprint import Blueprint, plan_inputs
from tfdist.policy.network import Network
from tfdist.policy.normalizer import ObservationNormalizer
from tfdist.policy.user_models import Variable


class CriticInputs:
    """Holds the encoding and the normaliser of the observations that an algorithm's critics get.

    Both are shared with the policy, unless the `critic_only` setting gives the critics more of the observation.
    """

    def __init__(self, policy: Network, blueprint: Blueprint) -> None:
        self._spaces = blueprint.spaces
        self.plans = policy.inputs
        self.normalizer = policy.normalizer
        self.variables: list[Variable] = []
        """The statistics of the critics' own normaliser, if they have one."""
        if blueprint.critic_only:
            layout = blueprint.spaces.observation
            # A user's model may scale its own inputs, which does nothing for the critics.
            normalizes = blueprint.normalize_observations or not policy.is_default
            self.plans = plan_inputs(layout, blueprint.revision, normalizes)
            with tf.name_scope(PRIVILEGED_CRITIC):
                self.normalizer = ObservationNormalizer(layout, self.plans, blueprint.revision)
            self.variables = list(self.normalizer.variables)

    def example(self) -> Nest:
        """Returns a batch of two all-zero observations, including the parts that only critics see."""
        return self._spaces.observation.nest([tf.constant(spec.zeros(2)) for spec in self._spaces.frame_specs])

    def update(self, observations: Nest) -> None:
        """Adds a batch of observations to the statistics of the critics' own normaliser, if they have one."""
        if self.variables:
            self.normalizer.update(observations)
