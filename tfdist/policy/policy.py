"""A trained policy that acts on one observation at a time, with no model code."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from tfdist.envs.masks import find_mask
from tfdist.errors import ConfigError
from tfdist.policy.engines import Runner
from tfdist.policy.program import Program
from tfdist.policy.snapshot import Snapshot


class Policy:
    """One fixed snapshot. It takes raw observations, returns env actions, and is thread-safe.

    policy = tfdist.load_policy("runs/cartpole")
    action = policy.act(observation)
    """

    def __init__(self, program: Program, snapshot: Snapshot) -> None:
        self._program, self._snapshot = program, snapshot
        self._runner: Runner | None = None  # made at first use: most evaluations' policies never act
        self._generator = np.random.default_rng()
        self._lock = threading.Lock()

    @property
    def version(self) -> int:
        """How many times the chief had published when this snapshot was taken."""
        return self._snapshot.version

    @property
    def observation_space(self) -> Any:
        return self._program.spaces.observation.space

    @property
    def action_space(self) -> Any:
        return self._program.spaces.action.space

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for one observation. `mask` is true for each legal action."""
        if self._program.state_size:
            raise ConfigError("this policy is recurrent, so act through policy.actor(), which holds its state")
        return self._act(observation, mask, deterministic, None)[0]

    def actor(self) -> Actor:
        """Something that plays one episode after another, and holds a recurrent policy's state."""
        return Actor(self)

    def _act(self, observation: Any, mask: Any, deterministic: bool, state: np.ndarray | None) -> tuple[Any, Any]:
        spaces = self._program.spaces
        if mask is not None and not spaces.masked:
            raise ConfigError("this policy was trained without action masks, so it cannot take one")
        try:
            frame = spaces.frame(observation, find_mask(observation, None, None) if mask is None else mask)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        with self._lock:
            if self._runner is None:
                self._runner = Runner(self._program, 1)
                self._runner.load(self._snapshot)
            noise = self._runner.noise(None if deterministic else self._generator, 1)[0]
            decisions = self._runner.act([array[None] for array in frame], state, noise)
        return spaces.action.nest([array[0] for array in decisions.env_actions]), decisions.state


class Actor:
    """Call `reset` when an episode starts, and `act` at each of its steps."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.reset()

    def reset(self) -> None:
        size = self._policy._program.state_size
        self._state = np.zeros((1, size), np.float32) if size else None

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        action, self._state = self._policy._act(observation, mask, deterministic, self._state)
        return action
