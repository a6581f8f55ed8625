"""Prepares observations for the critics that tfdist builds, which cannot always take them as the policy does."""

from collections.abc import Sequence

import tensorflow as tf

from tfdist.core.experience import Nest
from tfdist.policy.blueprint import Blueprint, InputPlan, plan_inputs
from tfdist.policy.normalizer import ObservationNormalizer
from tfdist.policy.user_models import Variable


class CriticInputs:
    """Holds the encoding and the normaliser of the observations that critics get.

    Both are the policy's, except in two cases. The `critic_only` setting gives critics more of the observation. And a
    user's model that gets raw observations may scale them inside itself, which does nothing for a critic.
    """

    def __init__(
        self, blueprint: Blueprint, plans: Sequence[InputPlan], normalizer: ObservationNormalizer, scope: str
    ) -> None:
        """Takes the policy's `plans` and `normalizer`. The names of any new variables start with `scope`."""
        self._spaces = blueprint.spaces
        self.plans = plans
        self.normalizer = normalizer
        self.own_normalizers: list[ObservationNormalizer] = []
        """Holds the critics' normaliser, unless that is the policy's."""
        if blueprint.critic_only or (blueprint.normalizes_for_critics and not normalizer.variables):
            layout = blueprint.spaces.observation
            self.plans = plan_inputs(layout, blueprint.revision, blueprint.normalizes_for_critics)
            with tf.name_scope(scope):
                self.normalizer = ObservationNormalizer(layout, self.plans, blueprint.revision)
            self.own_normalizers = [self.normalizer]

    @property
    def variables(self) -> list[Variable]:
        return [variable for normalizer in self.own_normalizers for variable in normalizer.variables]

    def example(self) -> Nest:
        """Returns a batch of two all-zero observations, including the parts that only critics see."""
        return self._spaces.observation.nest([tf.constant(spec.zeros(2)) for spec in self._spaces.frame_specs])
