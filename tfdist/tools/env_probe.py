"""Plays an env with random actions, and replays parts of that with changes, to gather evidence of how it behaves."""

from __future__ import annotations

import contextlib
import random
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from tfdist.core.chunk import Unrolls
from tfdist.core.padding import SetLayout
from tfdist.core.spaces import Leaf, Spaces, is_bounded
from tfdist.envs.global_generators import GlobalGenerators
from tfdist.envs.pool import EnvPool, Pool, StepBuffers
from tfdist.policy.mapping import PolicyMapping
from tfdist.sampling.factory import make_random_sampler
from tfdist.sampling.players import RandomPlayer
from tfdist.sampling.sampler import SamplingOptions, seed_globals

_RANDOM_SECONDS = 4.0
_REPLAY_SECONDS = 4.0
_MOST_STEPS = 8000
_LONGEST_REPLAY = 60
_SEEDED_EPISODES = 12
_LEAST_SEEDED_EPISODES = 3
_LEAST_TRIES = 10
_MOST_FEATURES = 512
_MOST_COMPARED = 24
_LEVELS = (-0.95, -0.55, -0.2, 0.2, 0.55, 0.95)
"""The continuous actions whose effects are compared, where -1 and 1 are the bounds of the action space."""

Frame = Sequence[np.ndarray]
Action = list[np.ndarray]
Choose = Callable[[int, Action], Action]
"""A function that returns the action to take, given the number of the step and a random legal action."""


@dataclass(frozen=True)
class ItemFeature(Leaf):
    """One numeric feature of the items in a `Sequence`, such as a job's size, or one whole field if that is large."""

    count_column: int
    """The column, in a row of `Features`, that holds the number of the set's items."""


class Features:
    """Names the numbers in an observation, and flattens observations into rows of those numbers.

    A picture, or any other very large array, is kept as three numbers: its lowest, its highest, and a checksum. So
    is each `ItemFeature` of a set, whose padding is left out.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.leaves: list[Leaf] = []
        self.columns: list[slice] = []
        """The columns that each of `leaves` has in a row."""
        self.names: list[str] = []
        self._readers: list[Callable[[Frame], Any]] = []
        layout = spaces.observation
        for position, leaf in enumerate(layout.leaves):
            if not layout.set_of(leaf):
                self._add(leaf, partial(_read_summary if is_summarized(leaf) else _read_array, position))
        for one in layout.sets:
            self._add_set(one, [layout.leaves.index(leaf) for leaf in one.items])

    def _add(self, leaf: Leaf, read: Callable[[Frame], Any]) -> None:
        places = [""] * 3 if is_summarized(leaf) else [str(list(at)) * bool(at) for at in np.ndindex(leaf.shape)]
        self.leaves.append(leaf)
        self.columns.append(slice(len(self.names), len(self.names) + len(places)))
        self.names += [leaf.name + place for place in places]
        self._readers.append(read)

    def _add_set(self, one: SetLayout, positions: Sequence[int]) -> None:
        count_column = len(self.names)
        count = Leaf(f"len({one.whole.name})", (), Discrete(one.space.capacity + 1))
        self._add(count, lambda frame: [frame[one.mask_position].sum()])
        for part, position in zip(one.fields, positions, strict=True):
            for at in np.ndindex(part.shape) if part.size <= _MOST_COMPARED else [()]:
                space = part.space
                if isinstance(space, Box):
                    space = Box(space.low[at].min(), space.high[at].max(), (), space.dtype)
                leaf = ItemFeature(part.name + str(list(at)) * bool(at), (), space, count_column)
                self._add(leaf, partial(_read_items, position, one.mask_position, at))

    def row(self, frame: Frame) -> np.ndarray:
        return np.concatenate([read(frame) for read in self._readers], dtype=np.float64)

    def where(self, test: Callable[[Leaf], bool]) -> np.ndarray:
        """Returns a flag for each column, which says whether its part of the observation passes `test`."""
        return np.repeat([test(leaf) for leaf in self.leaves], [part.stop - part.start for part in self.columns])


def _read_array(position: int, frame: Frame) -> np.ndarray:
    return frame[position].ravel()


def _read_summary(position: int, frame: Frame) -> tuple[float, float, int]:
    array = frame[position]
    return (array.min(), array.max(), zlib.crc32(array.tobytes())) if array.size else (0, 0, 0)


def _read_items(position: int, mask_position: int, at: tuple[int, ...], frame: Frame) -> tuple[float, float, int]:
    present: tuple[Any, ...] = (frame[mask_position], *at)
    return _read_summary(0, [frame[position][present]])


def is_summarized(leaf: Leaf) -> bool:
    """Checks whether a row of `Features` holds only the lowest value, the highest and a checksum of this part."""
    is_picture = len(leaf.shape) > 1 and leaf.space.dtype == np.uint8
    return isinstance(leaf, ItemFeature) or is_picture or leaf.size > _MOST_FEATURES


def action_names(spaces: Spaces) -> list[str]:
    """Returns a name for each number in an action, such as `action[2]`."""
    return [leaf.name + str(list(at)) * bool(at) for leaf in spaces.action.leaves for at in np.ndindex(leaf.shape)]


@dataclass
class Trajectory:
    """The steps of one episode, or of its first part."""

    observations: list[np.ndarray]  # one more than there are steps, as rows of `Features`
    actions: list[Action] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[Mapping[str, float]] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def has_ended(self) -> bool:
        return self.terminated or self.truncated

    def first_difference(self, other: Trajectory) -> int | None:
        """Returns the first step after which two trajectories have different observations. The reset is step 0."""
        pairs = enumerate(zip(self.observations, other.observations, strict=False))
        return next((step for step, (ours, theirs) in pairs if not np.array_equal(ours, theirs)), None)

    def has_rewards_of(self, other: Trajectory) -> bool:
        return all(ours == theirs for ours, theirs in zip(self.rewards, other.rewards, strict=False))


@dataclass
class Evidence:
    """All that was seen of an env, or in a multi-agent env, of the agents that share one policy."""

    spaces: Spaces
    features: Features
    episodes: list[Trajectory]
    """The episodes of random actions, in the order in which they were played. The last may be unfinished."""
    time_limit: int = 0
    draws_globally: bool = False
    """True if the env has used a global random generator, of Python, NumPy or PyTorch."""
    repeats: list[tuple[Trajectory, Trajectory]] = field(default_factory=list)
    """Pairs of trajectories with the same seed and the same actions."""
    branches: list[tuple[Trajectory, Trajectory, int]] = field(default_factory=list)
    """Pairs of trajectories with the same seed, and the number of steps after which their actions first differ."""
    idle_parts: list[str] = field(default_factory=list)
    """The names of the numbers in an action whose value never changed an observation."""
    alike_actions: list[list[str]] = field(default_factory=list)
    """Groups of actions that always led to the same observations and rewards."""


def repeats_exactly(first: Trajectory, again: Trajectory) -> bool:
    """Returns whether a replay gave the same observations, rewards and ending, as far as it went."""
    has_ended_early = again.has_ended and (len(again) < len(first) or not first.has_ended)
    has_gone_on = first.has_ended and len(again) == len(first) and not again.has_ended
    return (
        first.first_difference(again) is None and first.has_rewards_of(again) and not (has_ended_early or has_gone_on)
    )


def gather_evidence(pool: Pool, random_steps: int = _MOST_STEPS) -> dict[str, Evidence]:
    """Plays the first env of a pool for a few seconds. Returns what was seen, by policy if there are several."""
    with _keeping_global_generators():
        if isinstance(pool, EnvPool):
            return {"": _Probe(pool).run(random_steps)}
        return _watch_game(pool, random_steps // 4)


@contextlib.contextmanager
def _keeping_global_generators() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _OutOfTime(Exception):
    """Raised when the time for replays has run out, so that a comparison that is not whole is not reported."""


class _Probe:
    """Runs the experiments on an env with one agent."""

    def __init__(self, pool: EnvPool) -> None:
        self._pool = pool
        self._spaces = pool.spaces
        self._random = RandomPlayer(pool.spaces)
        self._generator = np.random.default_rng(0)
        self._evidence = Evidence(pool.spaces, Features(pool.spaces), [], pool.time_limit)
        self._deadline = 0.0

    def run(self, steps_left: int) -> Evidence:
        started = time.monotonic()
        self._deadline = started + _RANDOM_SECONDS
        episodes = self._evidence.episodes
        global_generators = GlobalGenerators()
        while steps_left > 0 and time.monotonic() < self._deadline:
            # As in training, only the first reset has a seed.
            episodes.append(self._play(None if episodes else 0, steps_left, _at_random))
            steps_left -= max(len(episodes[-1]), 1)
        self._evidence.draws_globally = global_generators.have_changed()
        self._deadline = time.monotonic() + _REPLAY_SECONDS
        with contextlib.suppress(_OutOfTime):
            self._compare_replays(episodes[0], time.monotonic() - started)
        self._pool.reset([0], [None], [None])
        return self._evidence

    def _play(self, seed: int | None, steps: int, choose: Choose) -> Trajectory:
        """Resets the first env, and steps it until its episode ends, `steps` have been taken or time has run out."""
        pool = self._pool
        features = self._evidence.features
        pool.reset([0], [seed], [None])
        played = Trajectory([features.row([array[0] for array in pool.frame])], seed=seed)
        while len(played) < steps and not played.has_ended and time.monotonic() < self._deadline:
            actions = self._random.act(
                pool.frame, None, self._random.noise(self._generator, pool.size, 0.0)
            ).env_actions
            action = choose(len(played), [np.array(array[0]) for array in actions])
            # The other envs of a vector env act alike where they may, so that a replay repeats their resets too.
            for array, part in zip(actions, action, strict=True):
                array[: 1 if pool.spaces.masked else None] = part
            buffers = StepBuffers.for_one_step(pool.size)
            if pool.step([0], actions, buffers, autoreset=False):
                break
            played.observations.append(features.row([array[0] for array in pool.frame]))
            played.actions.append(action)
            played.rewards.append(float(buffers.rewards[0, 0]))
            played.infos.append(pool.last_info(0))
            played.terminated = bool(buffers.terminated[0, 0])
            played.truncated = bool(buffers.truncated[0, 0])
        return played

    def _replay(self, seed: int | None, steps: int, choose: Choose) -> Trajectory:
        if time.monotonic() < self._deadline:
            seed_globals(np.random.default_rng(seed))  # as in an evaluation
            played = self._play(seed, steps, choose)
            if time.monotonic() < self._deadline:
                return played
        raise _OutOfTime

    def _compare_replays(self, first: Trajectory, seconds: float) -> None:
        """Replays episodes with the same seeds, to see if the env repeats, and how its actions affect it.

        `first` is the first of the random episodes, which have taken `seconds` in all.
        """
        steps_a_second = sum(map(len, self._evidence.episodes)) / seconds
        length = int(np.clip(steps_a_second / 8, 2, _LONGEST_REPLAY))  # a slow env gets short replays
        self._repeats(first, length)  # the global generators were not seeded for that one
        originals = []
        for seed in range(1, _SEEDED_EPISODES + 1):
            originals.append(original := self._replay(seed, length, _at_random))
            if seed <= _LEAST_SEEDED_EPISODES and not self._repeats(original, length):
                return
            self._branch(original, 0 if seed % 2 else len(original) // 2)
        if not self._spaces.masked:  # with masks, the replaced actions might be illegal
            self._find_idle_parts(originals)
            self._find_alike_actions(originals)

    def _repeats(self, original: Trajectory, steps: int) -> bool:
        steps = min(len(original), steps)
        again = self._replay(original.seed, steps, partial(self._following, original, steps))
        self._evidence.repeats.append((original, again))
        return repeats_exactly(original, again)

    def _following(self, original: Trajectory, shared_steps: int, step: int, legal: Action) -> Action:
        return original.actions[step] if step < shared_steps and self._allows(original.actions[step]) else legal

    def _allows(self, action: Action) -> bool:
        spaces = self._spaces
        return not spaces.masked or spaces.allows(
            self._pool.frame[-1][0], spaces.as_sampled(spaces.action.nest(action))
        )

    def _branch(self, original: Trajectory, shared_steps: int) -> None:
        """Replays the first steps of a trajectory, and goes on with other random actions."""
        branch = self._replay(original.seed, len(original), partial(self._following, original, shared_steps))
        for step, (ours, theirs) in enumerate(zip(original.actions, branch.actions, strict=False)):
            if not all(map(np.array_equal, ours, theirs)):
                self._evidence.branches.append((original, branch, step))
                return

    def _find_idle_parts(self, originals: Sequence[Trajectory]) -> None:
        leaves = self._spaces.action.leaves
        places = [(number, at) for number, leaf in enumerate(leaves) for at in np.ndindex(leaf.shape)]
        if not 1 < len(places) <= _MOST_COMPARED:
            return
        for name, place in zip(action_names(self._spaces), places, strict=True):
            replays = (
                (original, self._replay(original.seed, len(original), partial(_with_random_part, original, place)))
                for original in originals
            )
            if all(original.first_difference(replay) is None for original, replay in replays):
                self._evidence.idle_parts.append(name)

    def _find_alike_actions(self, originals: Sequence[Trajectory]) -> None:
        """Finds groups of actions that have the same effect, by replaying episodes with each in every second step."""
        candidates = dict(self._actions_to_compare())
        groups = [list(candidates)] if len(candidates) > 1 else []
        for original in originals:
            outcomes: dict[tuple[object, ...], list[str]] = {}
            for number, group in enumerate(groups):
                for name in group:
                    choose = partial(_with_every_second_action, original, candidates[name])
                    replay = self._replay(original.seed, len(original), choose)
                    rewards = replay.rewards if isinstance(self._spaces.action.space, Discrete) else ()
                    outcome = (number, np.array(replay.observations).tobytes(), *rewards)
                    outcomes.setdefault(outcome, []).append(name)
            groups = [group for group in outcomes.values() if len(group) > 1]
        if sum(map(len, originals)) >= _LEAST_TRIES:
            self._evidence.alike_actions = groups

    def _actions_to_compare(self) -> Iterator[tuple[str, Action]]:
        space = self._spaces.action.space
        if isinstance(space, Discrete) and space.n <= _MOST_COMPARED:
            for choice in range(space.start, space.start + space.n):
                yield str(choice), [np.array(choice, space.dtype)]
        elif (
            isinstance(space, Box)
            and is_bounded(self._spaces.action.leaves[0]).all()
            and np.dtype(space.dtype).kind == "f"
        ):
            low, high = np.float64(space.low), np.float64(space.high)
            for level in _LEVELS:
                action = np.array(low + (level + 1) / 2 * (high - low), space.dtype)
                yield (
                    f"{action.flat[0]:.3g}" if np.ptp(action) == 0 else f"{(level + 1) / 2:.0%} of the range",
                    [action],
                )


def _at_random(step: int, legal: Action) -> Action:
    return legal


def _with_random_part(original: Trajectory, place: tuple[int, tuple[int, ...]], step: int, legal: Action) -> Action:
    leaf, at = place
    action = [array.copy() for array in original.actions[step]]
    action[leaf][at] = legal[leaf][at]
    return action


def _with_every_second_action(original: Trajectory, action: Action, step: int, legal: Action) -> Action:
    return original.actions[step] if step % 2 else action


def _watch_game(pool: Pool, steps: int) -> dict[str, Evidence]:
    """Plays a multi-agent env at random, and returns the episodes of each policy's agents."""
    sampler = make_random_sampler(pool, np.random.default_rng(0))
    spaces = PolicyMapping.default(pool.env_spaces).recorded_spaces
    found = {policy: Evidence(own, Features(own), []) for policy, own in spaces.items()}
    unfinished: dict[tuple[str, int], Trajectory] = {}
    global_generators = GlobalGenerators()
    deadline = time.monotonic() + _RANDOM_SECONDS
    for _ in range(steps):
        if time.monotonic() > deadline:
            break
        for unrolls in sampler.sample([0], 1, SamplingOptions()).unrolls:
            _add_track(unrolls, found[unrolls.policy], unfinished)
    next(iter(found.values())).draws_globally = global_generators.have_changed()
    pool.reset([0], [None], [None])
    return {policy if len(found) > 1 else "": seen for policy, seen in found.items() if seen.episodes}


def _add_track(unrolls: Unrolls, evidence: Evidence, unfinished: dict[tuple[str, int], Trajectory]) -> None:
    assert unrolls.track
    key = (unrolls.policy, unrolls.track.number)
    finals = zip(*unrolls.finals, strict=True)
    for step, reward in enumerate(unrolls.rewards[:, 0].tolist()):
        if key not in unfinished:
            unfinished[key] = Trajectory([evidence.features.row([array[step, 0] for array in unrolls.frames])])
            evidence.episodes.append(unfinished[key])
        played = unfinished[key]
        played.actions.append([array[step, 0] for array in unrolls.actions])
        played.rewards.append(reward)
        played.terminated = bool(unrolls.terminated[step, 0])
        played.truncated = bool(unrolls.truncated[step, 0])
        frame = next(finals) if played.has_ended else [array[step + 1, 0] for array in unrolls.frames]
        played.observations.append(evidence.features.row(frame))
        if played.has_ended:
            del unfinished[key]
