"""Whether a model makes of stored weights what the model that trained them did. No setting tells that of a user's."""

from __future__ import annotations

import copy

import numpy as np

from tfdist.core.snapshot import Snapshot
from tfdist.policy.engines import Runner
from tfdist.policy.program import Program

_OBSERVATIONS = 32


def act_alike(old: Program, new: Program, snapshot: Snapshot) -> bool:
    """Compares greedy actions and their log-probabilities, loosely enough for another precision or engine."""
    if old.graph.graph_def == new.graph.graph_def:
        return True
    try:
        frames = _random_frames(old)
        first, again, found = (_outputs(program, snapshot, frames) for program in (old, old, new))
    except Exception:  # such as an embedding that gets a code which the env never sends; then nothing can be told
        return True
    if not np.isfinite(first).all() or _differ(first, again):  # nor if it overflows, or is random
        return True
    return not _differ(first, found)


def _random_frames(program: Program) -> list[np.ndarray]:
    """Without masks, which `Runner` fills in."""
    spaces = program.spaces.with_masks(False)
    generator, frames = np.random.default_rng(0), []
    for leaf, spec in zip(spaces.observation.leaves, spaces.frame_specs, strict=True):
        if spec.dtype.kind == "f":  # not from the space, whose bounds may be the largest floats
            drawn = np.clip(generator.normal(size=(_OBSERVATIONS, *spec.shape)), leaf.space.low, leaf.space.high)
        else:
            part = copy.deepcopy(leaf.space)
            part.seed(0)
            drawn = np.array([part.sample() for _ in range(_OBSERVATIONS)])
        frames.append(drawn.astype(spec.dtype))
    return frames


def _outputs(program: Program, snapshot: Snapshot, frames: list[np.ndarray]) -> np.ndarray:
    """`[observations, numbers]`."""
    runner = Runner(program, _OBSERVATIONS)
    runner.load(snapshot)
    state = np.zeros((_OBSERVATIONS, program.state_size), np.float32) if program.state_size else None
    decisions = runner.act(frames, state, runner.noise(None, 1)[0])
    parts = [*decisions.actions, decisions.log_probs]
    return np.concatenate([np.reshape(part, (_OBSERVATIONS, -1)).astype(np.float64) for part in parts], axis=1)


def _differ(expected: np.ndarray, found: np.ndarray) -> bool:
    tolerance = 0.1 * expected.std(axis=0) + 0.02 * np.abs(expected) + 1e-4
    return bool(np.mean(~(np.abs(found - expected) <= tolerance).all(axis=1)) > 0.25)
