"""The policy that an agent decides with, and how a new one takes its place without a pause."""

from __future__ import annotations

import math
import threading
import time

import numpy as np

from tfdist.core.errors import TfdistError
from tfdist.core.shutdown import holding_exit
from tfdist.core.snapshot import Snapshot
from tfdist.policy.engines import Runner
from tfdist.policy.program import Program
from tfdist.sampling.recording import Decisions

_NOISE_ROWS = 256


class Served:
    """One engine, and the snapshot that it holds."""

    def __init__(self, program: Program, generator: np.random.Generator) -> None:
        self.program, self._generator = program, generator
        self._runner = Runner(program, 1, [generator.random()])
        self._lock = threading.Lock()
        self._no_noise = self._runner.noise(None, 1)[0]
        self._noise: list[np.ndarray] = []
        # Zeros, with no action masked.
        self._blank = [np.full((1, *spec.shape), spec.dtype == bool, spec.dtype) for spec in program.spaces.frame_specs]

    @classmethod
    @holding_exit()
    def of(cls, program: Program, snapshot: Snapshot, generator: np.random.Generator) -> Served:
        """For a policy that never changes."""
        served = cls(program, generator)
        served.load(snapshot, snapshot.session)
        return served

    def load(self, snapshot: Snapshot, session: str) -> None:
        """Raises, and changes nothing, if the policy is not fit to serve."""
        if name := snapshot.non_finite():
            raise TfdistError(f"policy version {snapshot.version} is not served, because {name} is NaN or infinite")
        with self._lock:
            self._runner.load(snapshot)
            self._runner.act(self._blank, None, self._no_noise)  # the first call is slow, and should not be a caller's
            self.snapshot, self._source = snapshot, (session, snapshot.version)
            self.loaded_at = time.monotonic()

    def decide(self, frame: list[np.ndarray], explore: bool) -> tuple[Decisions, tuple[str, int]]:
        with self._lock:
            if explore and not self._noise:
                self._noise = list(self._runner.noise(self._generator, _NOISE_ROWS))
            return self._runner.act(frame, None, self._noise.pop() if explore else self._no_noise), self._source


class Serving:
    """Two engines take turns: callers use `current` while the other is loaded. One thread calls `swap`."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator
        self.current: Served | None = None
        self._spare: Served | None = None

    @holding_exit()
    def swap(self, program: Program, snapshot: Snapshot, session: str) -> None:
        fresh = self._spare
        if fresh is None or fresh.program is not program:
            fresh = Served(program, self._generator.spawn(1)[0])
        fresh.load(snapshot, session)
        self._spare, self.current = self.current, fresh


def is_sound(decisions: Decisions) -> bool:
    """A huge observation can overflow a network whose weights are finite."""
    return math.isfinite(decisions.log_probs[0]) and all(
        action.dtype.kind != "f" or math.isfinite(action.sum()) for action in decisions.actions
    )
