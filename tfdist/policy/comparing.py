"""Checks that two forms of a policy give the same outputs on random inputs.

The two may be one graph in two engines, or the model that trained some weights and a model that is to load them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Leaf, Spaces
from tfdist.policy.engines import TensorFlowEngine
from tfdist.policy.program import Graph, Program, draw_noise

_ROWS = 32


@dataclass(frozen=True)
class Tolerance:
    """Says how far outputs may be from the expected outputs and still count as the same."""

    absolute: float
    relative: float
    of_spread: float
    """A further allowed error in each output, as a fraction of that output's standard deviation over the batch."""
    differing_rows: float
    """The fraction of the batch's rows that may differ, since rounding can break a tie between actions either way."""


STRICT = Tolerance(absolute=1e-3, relative=1e-3, of_spread=0, differing_rows=0)
"""The tolerance within which another runtime, such as LiteRT, must match TensorFlow for workers to use it."""
CLOSE = Tolerance(absolute=0.01, relative=0.02, of_spread=0.03, differing_rows=0.1)
"""The tolerance for a model that is exported or loaded, which may round differently from the trained model."""
LOOSE = Tolerance(absolute=1e-4, relative=0.02, of_spread=0.1, differing_rows=0.25)
"""The tolerance for a model that goes on training from stored weights, perhaps in another precision."""


def outputs_agree(expected: Sequence[np.ndarray], found: Sequence[np.ndarray], tolerance: Tolerance) -> bool:
    """Returns True if two lists of `[N, ...]` outputs have the same shapes, and the same values within `tolerance`."""
    if [np.shape(output) for output in expected] != [np.shape(output) for output in found]:
        return False
    expected_rows = _as_table(expected)
    spread = np.where(np.isfinite(expected_rows), expected_rows, 0).std(axis=0)
    absolute = tolerance.absolute + tolerance.of_spread * spread
    # The rows are divided, since NumPy 1 fails on an array as `atol` if any number is not finite.
    is_close = np.isclose(_as_table(found) / absolute, expected_rows / absolute, rtol=tolerance.relative, atol=1)
    return bool(np.mean(~is_close.all(axis=1)) <= tolerance.differing_rows)


def _as_table(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Joins `[N, ...]` outputs into one float64 array of `[N, numbers]`."""
    return np.hstack([np.asarray(output, np.float64).reshape(len(output), -1) for output in outputs])


def act_alike(old: Program, new: Program, snapshot: Snapshot) -> bool:
    """Returns False if two policy graphs, given the same weights, clearly differ on random observations.

    Their greedy actions and log-probabilities are compared. If the comparison cannot be made, the answer is True.
    """
    if old.graph.graph_def == new.graph.graph_def:
        return True
    observations = random_observations(old.spaces, _ROWS, np.random.default_rng(0), whole_range=True)
    try:
        first, again, found = (greedy_outputs(program, snapshot, observations) for program in (old, old, new))
    except Exception:  # for example, an embedding has got a code that the env never sends
        return True
    is_repeatable = np.isfinite(_as_table(first)).all() and outputs_agree(first, again, LOOSE)
    return not is_repeatable or outputs_agree(first, found, LOOSE)


def greedy_outputs(program: Program, snapshot: Snapshot, observations: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns a policy's greedy actions, as an array for each part of the action, and then their log-probabilities."""
    outputs = run_graph(program.graph, snapshot, acting_inputs(program, observations))
    leaves = len(program.spaces.action.leaves)
    return [*outputs[:leaves], outputs[2 * leaves]]


def run_graph(graph: Graph, snapshot: Snapshot, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a traced graph once in TensorFlow, with the snapshot's weights, and returns its outputs."""
    engine = TensorFlowEngine(graph)
    engine.load(snapshot.weights)
    return engine.run(inputs)


def acting_inputs(
    program: Program, observations: Sequence[np.ndarray], generator: np.random.Generator | None = None
) -> list[np.ndarray]:
    """Returns all the inputs that a policy's graph needs to act on `observations`, with every action allowed.

    The sampling noise and the recurrent state are drawn from the random `generator`, or are zero if it is None.
    """
    rows = len(observations[0])
    inputs = list(observations)
    if program.spaces.masked:
        inputs.append(np.ones((rows, program.spaces.mask_size), bool))
    inputs.append(draw_noise(program.noise, generator, 1, np.linspace(0, 1, rows))[0])
    if program.state_size:
        shape = (rows, program.state_size)
        state = generator.uniform(-1, 1, shape) if generator else np.zeros(shape)
        inputs.append(state.astype(np.float32))
    return inputs


def random_observations(
    spaces: Spaces, rows: int, generator: np.random.Generator, *, whole_range: bool = False
) -> list[np.ndarray]:
    """Returns a batch of random observations, as one `[rows, ...]` array for each part of the observation space.

    The values of a Box are near 0, or near its bound. With `whole_range`, bounded integers take any allowed value.
    """
    pairs = zip(spaces.observation.leaves, spaces.frame_specs, strict=False)
    arrays = {leaf.name: _random_values(leaf, rows, generator, whole_range).astype(spec.dtype) for leaf, spec in pairs}
    if chosen := spaces.observation.chosen_set:  # equal items tie, and rounding may break a tie either way
        _hide_repeated_items([arrays[leaf.name] for leaf in chosen.items], arrays[chosen.mask.name])
    return list(arrays.values())


def _hide_repeated_items(fields: Sequence[np.ndarray], masks: np.ndarray) -> None:
    """Clears the flag in the `[N, capacity]` masks of each item that equals an earlier item of its set."""
    for row, mask in enumerate(masks):
        _, firsts = np.unique(_as_table([field[row] for field in fields]), axis=0, return_index=True)
        mask[np.setdiff1d(np.arange(len(mask)), firsts)] = False


def _random_values(leaf: Leaf, rows: int, generator: np.random.Generator, whole_range: bool) -> np.ndarray:
    space = leaf.space
    shape = (rows, *leaf.shape)
    if leaf.choices:
        return generator.integers(0, np.reshape(leaf.choices, leaf.shape), shape) + space.start
    if not isinstance(space, Box):
        return generator.integers(0, 2, shape)
    if whole_range and space.dtype.kind != "f" and space.is_bounded():
        return generator.integers(space.low, space.high, shape, space.dtype, endpoint=True)
    # The bounds may be the largest floats, so the values stay within twice the allowed value that is nearest to 0.
    near = np.clip(0.0, space.low, space.high).astype(np.float64)
    far = np.clip(2 * near, space.low, space.high)
    values = generator.normal(size=shape) + near + (far - near) * generator.random(shape)
    return np.clip(values, space.low, space.high)
