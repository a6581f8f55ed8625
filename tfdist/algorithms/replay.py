"""A preallocated replay that holds each observation once, with n-step returns and optional priorities."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tfdist.core.errors import ConfigError
from tfdist.core.experience import NOT_SAMPLED, Experience, Nest
from tfdist.core.spaces import ArraySpec, Spaces

_NONE = -1
_RARE_SHARE = 1 / 8
"""The fraction of a stratified minibatch that is drawn from the transitions with a rare, large reward."""
_DETAILS = {"truncated": "bool", "log_probs": "float32", "policy_versions": "int64", "env_indices": "int64"}
"""The fields of `Experience` that only an extra loss reads."""


class Replay:
    """A ring of slots. Each holds a frame and, once that is known, what was done there and which slot came next.

    A slot's successor is always younger, so the ring overwrites a transition before the frame that it leads to.
    """

    def __init__(
        self,
        spaces: Spaces,
        capacity: int,
        free_bytes: int | None,
        priority_exponent: float = 0.0,
        details: bool = False,
    ) -> None:
        """With `details`, it also stores what `first_steps` needs."""
        self._details = details
        self._spaces, self.capacity, self._exponent = spaces, capacity, priority_exponent
        specs = {f"frame{i}": spec for i, spec in enumerate(spaces.frame_specs)}
        specs |= {f"action{i}": spec for i, spec in enumerate(spaces.action_specs)}
        scalars = {"reward": "float32", "terminated": "bool", "following": "int64", "priority": "float32"}
        scalars |= {"discount": "float32", **(_DETAILS if details else {})}
        specs |= {name: ArraySpec(name, (), np.dtype(dtype)) for name, dtype in scalars.items()}
        size = capacity * sum(spec.nbytes for spec in specs.values())
        if free_bytes is not None and size > free_bytes:
            raise ConfigError(
                f"algorithm.replay_steps: a replay of {capacity:,} steps takes {size / 2**30:,.1f} GiB, but "
                f"{free_bytes / 2**30:,.1f} GiB of memory is free; at most {capacity * free_bytes // size:,} would "
                "fit. Unless it is set, it includes room for all of `data`."
            )
        self._slots = {name: spec.zeros(capacity) for name, spec in specs.items()}
        self._frames = [self._slots[f"frame{i}"] for i in range(len(spaces.frame_specs))]
        self._actions = [self._slots[f"action{i}"] for i in range(len(spaces.action_specs))]
        self._written = 0  # slots, ever
        self._tails: dict[int, int] = {}  # for each env in mid-episode, the value of `_written` at its last frame
        self._top_priority = 1.0

    @property
    def size(self) -> int:
        return min(self._written, self.capacity)

    @property
    def has_overwritten(self) -> bool:
        return self._written > self.capacity

    def add(self, batch: Experience) -> None:
        frames = self._spaces.join(batch.observations, batch.action_masks)
        next_frames = self._spaces.join(batch.next_observations, batch.next_action_masks)
        actions, ended = self._spaces.action.flatten(batch.actions), batch.terminated | batch.truncated
        for column, env in enumerate(batch.env_indices.tolist()):
            tail = self._continued_tail(env, [array[0, column] for array in frames], margin=2 * len(ended))
            opens = np.concatenate([[tail is None], ended[:-1, column]])  # the rows whose frame is not stored yet
            after = self._written + np.cumsum(1 + opens) - 1
            at = after - 1
            at[0] = at[0] if tail is None else tail
            self._written = int(after[-1]) + 1
            if not ended[-1, column]:
                self._tails[env] = int(after[-1])
            at, after = at % self.capacity, after % self.capacity
            for stored, frame, next_frame in zip(self._frames, frames, next_frames, strict=True):
                stored[at[opens]], stored[after] = frame[opens, column], next_frame[:, column]
            for stored, action in zip(self._actions, actions, strict=True):
                stored[at] = action[:, column]
            slots = self._slots
            slots["reward"][at], slots["terminated"][at] = batch.rewards[:, column], batch.terminated[:, column]
            slots["discount"][at] = batch.discounts[:, column]
            slots["following"][after], slots["priority"][after] = _NONE, 0
            slots["following"][at], slots["priority"][at] = after, self._top_priority
            if self._details:
                for name in _DETAILS:
                    slots[name][at] = env if name == "env_indices" else getattr(batch, name)[:, column]

    def _continued_tail(self, env: int, frame: list[np.ndarray], margin: int) -> int | None:
        """Where the env's last unroll stopped, if this one goes on from there. Its worker may have restarted."""
        tail = self._tails.pop(env, None)
        if tail is None or self._written + margin - tail >= self.capacity:
            return None
        pairs = zip(self._frames, frame, strict=True)
        return tail if all(np.array_equal(stored[tail % self.capacity], now) for stored, now in pairs) else None

    def draw(
        self, generator: np.random.Generator, shape: tuple[int, int], correction: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots for minibatches, and their importance weights (Schaul et al., 2016), at most 1 in each."""
        priorities = self._slots["priority"][: self.size]
        if self._exponent:
            sums = np.cumsum(priorities, dtype=np.float64)
            slots = np.searchsorted(sums, generator.random(shape) * sums[-1], side="right")
            weights = priorities[slots] ** np.float32(-correction)
            return slots, weights / weights.max(axis=1, keepdims=True)
        slots = generator.integers(self.size, size=shape)
        while (idle := priorities[slots] == 0).any():  # the last frames of episodes start no transition
            slots[idle] = generator.integers(self.size, size=idle.sum())
        return slots, np.ones(shape, np.float32)

    def draw_stratified(
        self, generator: np.random.Generator, shape: tuple[int, int], large_reward: float, n_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws as `draw` does without priorities, but puts some rare, large rewards into every minibatch.

        The weights undo the bias. A uniform minibatch holds such a reward only now and then, and the values then swing
        by more than the actions differ.
        """
        is_rare = np.abs(self._slots["reward"][: self.size]) > large_reward
        if not is_rare.any():
            return self.draw(generator, shape, 0.0)
        following = self._slots["following"][: self.size]
        is_transition = following != _NONE
        is_rare &= is_transition
        for _ in range(n_steps - 1):  # the returns of the steps before hold the reward too
            is_rare |= is_transition & is_rare[following]
        rare = np.flatnonzero(is_rare)
        usual = np.flatnonzero(is_transition & ~is_rare)
        rare_share = len(rare) / (len(rare) + len(usual))
        minibatches, size = shape
        count = int(_RARE_SHARE * size)
        if not 0 < rare_share * size < count:
            return self.draw(generator, shape, 0.0)
        slots = [generator.choice(rare, (minibatches, count)), generator.choice(usual, (minibatches, size - count))]
        weights = np.full(shape, (1 - rare_share) * size / (size - count), np.float32)
        weights[:, :count] = rare_share * size / count
        return np.hstack(slots), weights

    def transitions(
        self, slots: np.ndarray, n_steps: int, discount: float, cap: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> dict[str, Nest]:
        """Each spans `n_steps`, or fewer where its episode or the data ends. A termination discounts by 0."""
        rewards, discounts = np.zeros(slots.shape, np.float32), np.ones(slots.shape, np.float32)
        at, held = slots, self._slots
        for _ in range(n_steps):
            going = held["following"][at] != _NONE
            rewards += going * discounts * cap(held["reward"][at])
            this_step = np.float32(discount) * held["discount"][at] * ~held["terminated"][at]
            discounts = np.where(going, discounts * this_step, discounts)
            at = np.where(going, held["following"][at], at)
        next_observations, next_masks = self._spaces.split([array[at] for array in self._frames])
        return {
            "observations": self._spaces.observation.nest([array[slots] for array in self._frames]),
            "actions": self._spaces.action.nest([array[slots] for array in self._actions]),
            "rewards": rewards,
            "discounts": discounts,
            "next_observations": next_observations,
            "next_masks": next_masks,
        }

    def rewards(self) -> np.ndarray:
        """Returns the reward of each transition that is held."""
        return self._slots["reward"][: self.size][self._slots["priority"][: self.size] > 0]

    def masks(self, slots: np.ndarray) -> np.ndarray | None:
        return self._frames[-1][slots] if self._spaces.masked else None

    def first_steps(self, slots: np.ndarray) -> dict[str, Nest]:
        """The fields of `Experience` for the one step that starts at each slot, except observations and actions."""
        held = self._slots
        following = np.maximum(held["following"][slots], 0)
        next_observations, next_masks = self._spaces.split([array[following] for array in self._frames])
        return {
            **{name: held[name][slots] for name in _DETAILS},
            "rewards": held["reward"][slots],
            "terminated": held["terminated"][slots],
            "discounts": held["discount"][slots],
            "action_masks": self.masks(slots),
            "next_observations": next_observations,
            "next_action_masks": next_masks,
        }

    def prioritize(self, slots: np.ndarray, errors: np.ndarray) -> None:
        if self._exponent and np.isfinite(errors).all():
            priorities = (np.abs(errors) + 1e-6) ** self._exponent
            self._slots["priority"][slots] = priorities
            self._top_priority = max(self._top_priority, float(priorities.max()))

    def state(self) -> dict[str, np.ndarray]:
        state = {name: array[: self.size] for name, array in self._slots.items()}
        tails = np.array(list(self._tails.items()), np.int64).reshape(-1, 2)
        return {**state, "written": np.array(self._written), "tails": tails, "top": np.array(self._top_priority)}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._written, stored = int(state["written"]), len(state["reward"])
        if stored != self.size:
            raise ConfigError(f"algorithm.replay_steps: the checkpoint's replay holds {stored:,} steps; set it to that")
        for name, array in self._slots.items():
            if name in _DETAILS and name not in state:  # the run had no extra loss until now
                array[:stored] = NOT_SAMPLED if name == "policy_versions" else 0
            elif name == "discount" and name not in state:  # stored by a release that kept none
                array[:stored] = 1
            elif hasattr(state, "read_into"):  # a checkpoint's, which then needs no second copy in memory
                state.read_into(name, array[:stored])
            else:
                array[:stored] = state[name]
        self._tails, self._top_priority = dict(state["tails"].tolist()), float(state["top"])
