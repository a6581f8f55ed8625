"""Teaches a run's networks to act as its baseline rule does, for `warm_start: baseline` (DAgger; Ross et al., 2011).

In each round the workers sample with the network as it is, and the rule says what it would have done. So the network
also learns to recover from its own mistakes, and no worker needs the rule.
"""

import logging
import math
from collections.abc import Callable

import numpy as np

from tfdist.config.schema import Config
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.critic_only import frame_positions
from tfdist.core.errors import ConfigError
from tfdist.envs.factories import find_rule
from tfdist.sampling.baseline import RulePlayer
from tfdist.sampling.batches import Batch, BatchRequest
from tfdist.training.learner import Learner

FAIR_AGREEMENT = 0.85
"""The share of observations in which a network must act as its teacher does, or else the user is warned."""

_ROUNDS = 4
_SHARE_OF_STEPS = 0.1
_LEAST_STEPS = 500
_MOST_STEPS = 16_000
_MOST_BYTES = 2**28
_EPSILON = 0.1
"""The share of random actions with which a Q-network samples while it imitates."""


def refuse_memory(learner: Learner) -> None:
    if any(network.state_size for network in learner.networks.values()):
        raise ConfigError("warm_start: a recurrent policy cannot start from the baseline; unset model.memory")


def imitate_baseline(
    config: Config, learner: Learner, sample: Callable[[BatchRequest], Batch], log: logging.Logger
) -> None:
    """Trains each network of `learner` to act as the rule does. `sample` gets a batch with their present weights."""
    from tfdist.algorithms.distillation import Student, parameters_for

    steps = min(max((config.steps or DEFAULT_STEPS) * _SHARE_OF_STEPS, _LEAST_STEPS), _MOST_STEPS)
    steps = min(steps, _MOST_BYTES / learner.mapping.frame_bytes)
    size = config.algorithm.unrolls
    request = BatchRequest(unroll_steps=math.ceil(steps / _ROUNDS / size), size=size, lock_step=True)
    rule = find_rule(config.rule)
    students = {name: Student(network, network.spaces) for name, network in learner.networks.items()}
    lessons: dict[str, list[list[np.ndarray]]] = {name: [] for name in students}
    agreements = {}
    sampled_steps = 0
    for _ in range(_ROUNDS):
        batch = sample(request)
        sampled_steps += batch.steps
        for name, experience in batch.experience.items():
            network = learner.networks[name]
            spaces = learner.mapping.policies[name].spaces
            frames = spaces.join(experience.observations, experience.action_masks)
            frames = [array.reshape(-1, *array.shape[2:]) for array in frames]
            actions = RulePlayer(rule, spaces).act(frames).actions
            seen = [frames[position] for position in frame_positions(network.spaces, spaces)]
            students[name].observe(seen)
            lessons[name].append([*seen, *actions])
            # Rows are repeated up to a fixed number, so that the update is compiled only once.
            arrays = [np.concatenate(parts) for parts in zip(*lessons[name], strict=True)]
            rows = np.arange(max(_ROUNDS * len(lessons[name][0][0]), len(arrays[0]))) % len(arrays[0])
            arrays = [array[rows] for array in arrays]
            taught = parameters_for(spaces.action.leaves, arrays[len(seen) :])
            agreements[name] = students[name].learn(arrays[: len(seen)], taught)
            if hasattr(network, "epsilon"):
                network.epsilon.assign(_EPSILON)
    for name in students:
        if name not in agreements:
            raise ConfigError(
                f"warm_start: the policy {name} took too few steps to imitate the baseline; raise `steps`"
            )
        learner.warm_start(name, {})
    agreement = min(agreements.values())
    said = (
        f"warm_start: from {sampled_steps:,} extra steps, the network has learned to act as the baseline does in "
        f"{agreement:.0%} of those observations."
    )
    if agreement < FAIR_AGREEMENT:
        log.warning(f"{said} The rule may draw at random, keep a state, or need a larger model.")
    else:
        log.info(said)
