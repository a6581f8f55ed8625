"""Experience as it is recorded and sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfdist.core.experience import Experience
from tfdist.core.spaces import Spaces

PER_STEP = ("rewards", "terminated", "truncated", "log_probs", "policy_versions", "discounts")
"""The fields of `Unrolls` that hold one number a step."""


@dataclass(frozen=True)
class Unrolls:
    """T steps of B envs, with each frame held once."""

    frames: list[np.ndarray]  # [T + 1, B, ...]; after an episode ends, the first frame of the next
    finals: list[np.ndarray]  # [episodes ended, ...], in the row-major order of their ends
    actions: list[np.ndarray]  # [T, B, ...]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    log_probs: np.ndarray
    policy_versions: np.ndarray
    discounts: np.ndarray
    initial_state: np.ndarray | None
    env_indices: np.ndarray

    @classmethod
    def blank(cls, spaces: Spaces, state_size: int, steps: int, env_indices: Sequence[int], version: int) -> Unrolls:
        shape = (steps, len(env_indices))
        return cls(
            frames=[spec.zeros(steps + 1, shape[1]) for spec in spaces.frame_specs],
            finals=[spec.zeros(0) for spec in spaces.frame_specs],
            actions=[spec.zeros(*shape) for spec in spaces.action_specs],
            rewards=np.zeros(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            log_probs=np.zeros(shape, np.float32),
            policy_versions=np.full(shape, version, np.int64),
            discounts=np.ones(shape, np.float32),
            initial_state=np.zeros((shape[1], state_size), np.float32) if state_size else None,
            env_indices=np.array(env_indices, np.int64),
        )

    def experience(self, spaces: Spaces) -> Experience:
        following = [array[1:] for array in self.frames]
        for position, final in enumerate(self.finals):
            if len(final):
                following[position] = following[position].copy()
                following[position][self.terminated | self.truncated] = final
        observations, masks = spaces.split([array[:-1] for array in self.frames])
        next_observations, next_masks = spaces.split(following)
        return Experience(
            observations=observations,
            actions=spaces.action.nest(self.actions),
            rewards=self.rewards,
            next_observations=next_observations,
            terminated=self.terminated,
            truncated=self.truncated,
            log_probs=self.log_probs,
            policy_versions=self.policy_versions,
            discounts=self.discounts,
            action_masks=masks,
            next_action_masks=next_masks,
            initial_state=self.initial_state,
            env_indices=self.env_indices,
        )
