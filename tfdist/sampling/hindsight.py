"""Hindsight experience replay (Andrychowicz et al., 2017): copies episodes with other goals, which the env scores."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Dict

from tfdist.core.chunk import PER_STEP, Unrolls
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience, Nest, join_rows, map_nested, map_rows
from tfdist.core.spaces import Spaces
from tfdist.envs.info import Info
from tfdist.envs.pool import GoalFunction, GoalFunctions

GOALS_PER_STEP = 4
LONGEST_STRETCH = 1000
"""The most steps that are given new goals together in hindsight replay. A longer episode is handled in parts."""

_LEAST_PIECE_STEPS = 4


def has_goals(spaces: Spaces) -> bool:
    space = spaces.observation.space
    return isinstance(space, Dict) and {"achieved_goal", "desired_goal"} <= set(space.spaces)


def require_goals(spaces: Spaces) -> None:
    if not has_goals(spaces):
        raise ConfigError(
            f"algorithm.hindsight needs Dict observations with achieved_goal and desired_goal, but the env has "
            f"{spaces.observation.space!s:.200}. Add those keys, or unset it."
        )
    if any(one.whole.path[0] in ("achieved_goal", "desired_goal") for one in spaces.observation.sets):
        raise ConfigError("algorithm.hindsight cannot go with a goal that is a Sequence; give the goals a fixed size")
    achieved, desired = (
        [(leaf.path[1:], leaf.shape) for leaf in spaces.observation.leaves if leaf.path[0] == key]
        for key in ("achieved_goal", "desired_goal")
    )
    if achieved != desired:
        raise ConfigError("algorithm.hindsight: achieved_goal and desired_goal have different shapes; make them equal")


def piece_steps(n_steps: int) -> int:
    """Returns how many consecutive steps share one new goal in hindsight replay, for returns over `n_steps` steps."""
    return max(_LEAST_PIECE_STEPS, 2 * n_steps)


class _GoalEndings:
    """Stands in for `compute_terminated` in an env that has none, and whose `compute_reward` is sparse.

    A sparse reward has one value at the goal and another elsewhere, so it tells whether a goal is reached. Reaching
    one is taken to end the episode, until a real step reaches its goal and goes on. The opposite guess would pay
    the goal's reward again and again, which the env may never do.
    """

    def __init__(self, reward: GoalFunction) -> None:
        self._reward = reward
        self._rewards_seen: set[float] = set()
        self._is_ruled_out = False

    def after(self, episode: Experience, infos: Sequence[Info]) -> GoalFunction | None:
        """Checks a real episode for evidence that reaching a goal does not end an episode.

        It returns None once there is such evidence, or the reward proves not to be sparse. Otherwise it returns a
        function that stands in for the env's `compute_terminated`.
        """
        if self._is_ruled_out:
            return None
        steps = zip(_goals(episode, "achieved_goal"), _goals(episode, "desired_goal"), infos, strict=True)
        for (achieved, desired, info), terminated in zip(steps, episode.terminated[:, 0], strict=True):
            real = self._reward(achieved, desired, info)
            at_goal = self._reward(achieved, achieved, info)
            self._rewards_seen |= {real, at_goal}
            if len(self._rewards_seen) > 2 or (real >= at_goal and not terminated):
                self._is_ruled_out = True
                return None
        best = max(self._rewards_seen)
        return lambda achieved, desired, info: self._reward(achieved, desired, info) >= best


def _goals(episode: Experience, key: str) -> list[Nest]:
    goals = episode.next_observations[key]
    return [map_nested(operator.itemgetter((t, 0)), goals) for t in range(len(episode.rewards))]


class Relabeller:
    """Makes hindsight copies of one env's episodes, in which each step's goal is one that was reached later on.

    It buffers steps until their episode ends.
    """

    def __init__(self, spaces: Spaces, functions: GoalFunctions, generator: np.random.Generator, piece: int) -> None:
        self._spaces = spaces
        self._functions = functions
        self._generator = generator
        self._piece = piece
        self._held_steps: list[Experience] = []
        self._held_infos: list[Info] = []
        self._has_tried_functions = False
        self._goal_endings = None if functions.terminated else _GoalEndings(functions.reward)

    def add(self, unroll: Experience, infos: Sequence[Info]) -> Unrolls | None:
        """Takes the env's next `[T, 1]` steps. Returns copies of the episodes that they complete, with other goals."""
        if not self._has_tried_functions:  # so that a fault in them shows before a long episode has ended
            first = np.zeros(1, int)
            relabel(unroll, infos[:1], first, first, np.ones(1, bool), self._functions)
            self._has_tried_functions = True
        relabelled = [] if self._follows_on(unroll) else self._flush()
        ends = np.flatnonzero((unroll.terminated | unroll.truncated)[:, 0]) + 1
        for start, stop in itertools.pairwise(dict.fromkeys([0, *ends.tolist(), len(infos)])):
            self._held_steps.append(map_rows(operator.itemgetter(slice(start, stop)), unroll))
            self._held_infos += infos[start:stop]
            if stop in ends or len(self._held_infos) >= LONGEST_STRETCH:
                relabelled += self._flush()
        return _as_unrolls(join_rows(relabelled), self._spaces) if relabelled else None

    def _follows_on(self, unroll: Experience) -> bool:
        """Returns True if `unroll` continues the held steps, and False if the env was reset or replaced in between."""
        if not self._held_steps:
            return True
        ends = self._spaces.observation.flatten(self._held_steps[-1].next_observations)
        starts = self._spaces.observation.flatten(unroll.observations)
        return all(np.array_equal(end[-1], start[0]) for end, start in zip(ends, starts, strict=True))

    def _flush(self) -> list[Experience]:
        episode = join_rows(self._held_steps)
        infos = self._held_infos
        self._held_steps = []
        self._held_infos = []
        rows, goal_rows, is_last = self._draw_pieces(len(infos))
        functions = self._functions
        if self._goal_endings:
            functions = functions._replace(terminated=self._goal_endings.after(episode, infos))
        return [relabel(episode, infos, rows, goal_rows, is_last, functions)]

    def _draw_pieces(self, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cuts an episode into short pieces, and draws new goals for each piece from what was achieved in or after it.

        Returns the `rows`, `goal_rows` and `is_last` arguments of `relabel`.
        """
        rows = np.arange(length)
        firsts = rows[:: self._piece]
        goal_rows = self._generator.integers(firsts, length, (GOALS_PER_STEP, len(firsts)))[:, rows // self._piece]
        is_last = (rows % self._piece == self._piece - 1) | (rows == length - 1)
        return np.tile(rows, GOALS_PER_STEP), goal_rows.ravel(), np.tile(is_last, GOALS_PER_STEP)


def relabel(
    episode: Experience,
    infos: Sequence[Info],
    rows: np.ndarray,
    goal_rows: np.ndarray,
    is_last: np.ndarray,
    functions: GoalFunctions,
) -> Experience:
    """Returns a copy of each step `rows[i]` of an episode, as if its goal had been what step `goal_rows[i]` achieved.

    `is_last` marks the last of each run of steps that share a goal. The part of a reward that `compute_reward` does not
    explain, such as the cost of a crash, is kept.
    """
    achieved = _goals(episode, "achieved_goal")[: len(infos)]
    desired = _goals(episode, "desired_goal")[: len(infos)]

    def scores(function: GoalFunction) -> tuple[np.ndarray, np.ndarray]:
        """Returns the steps' rewards or terminations under the original and the new goals, as `[rows, 1]` each."""
        old = np.array([function(*step) for step in zip(achieved, desired, infos, strict=True)])
        new = np.array([function(achieved[t], achieved[g], infos[t]) for t, g in zip(rows, goal_rows, strict=True)])
        return old[rows, None], new[:, None]

    copies = map_rows(operator.itemgetter(rows), episode)
    new_goals = map_nested(
        lambda reached, wanted: reached[goal_rows].astype(wanted.dtype),
        episode.next_observations["achieved_goal"],
        episode.next_observations["desired_goal"],
    )
    old_rewards, new_rewards = scores(functions.reward)
    terminated = copies.terminated
    if functions.terminated:
        by_old_goal, by_new_goal = (flags.astype(bool) for flags in scores(functions.terminated))
        terminated = (terminated & ~by_old_goal) | by_new_goal
    return replace(
        copies,
        observations={**copies.observations, "desired_goal": new_goals},
        next_observations={**copies.next_observations, "desired_goal": new_goals},
        rewards=(copies.rewards - old_rewards + new_rewards).astype(np.float32),
        terminated=terminated,
        truncated=is_last[:, None] & ~terminated,
    )


def _as_unrolls(column: Experience, spaces: Spaces) -> Unrolls:
    """Converts a `[T, 1]` sequence of steps with new goals into `Unrolls`. Its last step must end an episode."""
    ended = column.terminated | column.truncated
    frames = spaces.join(column.observations, column.action_masks)
    following = spaces.join(column.next_observations, column.next_action_masks)
    return Unrolls(
        frames=[np.concatenate([array, after[-1:]]) for array, after in zip(frames, following, strict=True)],
        finals=[array[ended] for array in following],
        actions=spaces.action.flatten(column.actions),
        info=column.info,
        initial_state=None,
        env_indices=column.env_indices,
        **{name: getattr(column, name) for name in PER_STEP},
    )
