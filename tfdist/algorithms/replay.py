"""A preallocated replay buffer that holds each observation once, with n-step returns and optional priorities."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tfdist.algorithms.returns import discount_over
from tfdist.core.errors import ConfigError
from tfdist.core.experience import NOT_SAMPLED, Experience, Nest
from tfdist.core.spaces import ArraySpec, Spaces
from tfdist.store.replay_parts import OverwriteGuard, Ring, RingBuffer

_NONE = -1
_RARE_SHARE = 1 / 8
"""The fraction of a stratified minibatch that is drawn from the transitions with a rare, large reward."""
_DETAILS = {"truncated": "bool", "log_probs": "float32", "policy_versions": "int64", "env_indices": "int64"}
"""The dtypes of the `Experience` fields that the replay stores only for an extra loss."""
_INFO = "info/"
"""The prefix of the names of the replay's arrays that store values from the env's `info`."""


class Replay(RingBuffer):
    """A ring buffer of transitions. Each entry, or slot, holds an observation, action, reward and next entry's index.

    The next slot is always the newer one, so the ring overwrites a transition before the observation that it leads to.
    """

    def __init__(
        self,
        spaces: Spaces,
        capacity: int,
        free_bytes: int | None,
        priority_exponent: float = 0.0,
        details: bool = False,
        is_timed: bool = False,
    ) -> None:
        """Allocates a buffer for `capacity` observations, or raises ConfigError if it needs more than `free_bytes`.

        With `details`, the buffer also stores the fields that only a user's extra loss reads, such as
        log-probabilities. With `is_timed`, it stores the time that each step took, so that a resumed run may change the
        discount.
        """
        self._details = details
        self._is_timed = is_timed
        self._spaces = spaces
        self.capacity = capacity
        self._exponent = priority_exponent
        specs = {f"frame{i}": spec for i, spec in enumerate(spaces.frame_specs)}
        specs |= {f"action{i}": spec for i, spec in enumerate(spaces.action_specs)}
        scalars = {"reward": "float32", "terminated": "bool", "following": "int64", "priority": "float32"}
        scalars |= {"discount": "float32", **(_DETAILS if details else {})}
        scalars |= {"elapsed": "float32"} if is_timed else {}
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
        self._written = 0  # the number of slots that have ever been written
        self._tails: dict[int, int] = {}  # for each env in mid-episode, the value of `_written` at its last frame
        self._top_priority = 1.0
        self._guard = OverwriteGuard()

    @property
    def size(self) -> int:
        return min(self._written, self.capacity)

    @property
    def has_overwritten(self) -> bool:
        return self._written > self.capacity

    def add(self, batch: Experience) -> None:
        frames = self._spaces.join(batch.observations, batch.action_masks)
        next_frames = self._spaces.join(batch.next_observations, batch.next_action_masks)
        actions = self._spaces.action.flatten(batch.actions)
        ended = batch.terminated | batch.truncated
        self._guard.wait_to_overwrite(self._written + 2 * ended.size - self.capacity)  # a step takes at most 2 slots
        for key, values in batch.info.items() if self._details else ():
            self._make_room_for(_INFO + key, values.shape[2:])
        for column, env in enumerate(batch.env_indices.tolist()):
            tail = self._pop_tail(env, [array[0, column] for array in frames], margin=2 * len(ended))
            opens = np.concatenate([[tail is None], ended[:-1, column]])  # the rows whose frame is not stored yet
            after = self._written + np.cumsum(1 + opens) - 1
            at = after - 1
            at[0] = at[0] if tail is None else tail
            self._written = int(after[-1]) + 1
            if not ended[-1, column]:
                self._tails[env] = int(after[-1])
            at = at % self.capacity
            after = after % self.capacity
            for stored, frame, next_frame in zip(self._frames, frames, next_frames, strict=True):
                stored[at[opens]] = frame[opens, column]
                stored[after] = next_frame[:, column]
            for stored, action in zip(self._actions, actions, strict=True):
                stored[at] = action[:, column]
            slots = self._slots
            slots["reward"][at] = batch.rewards[:, column]
            slots["terminated"][at] = batch.terminated[:, column]
            slots["discount"][at] = batch.discounts[:, column]
            slots["following"][after] = _NONE
            slots["priority"][after] = 0
            slots["following"][at] = after
            slots["priority"][at] = self._top_priority
            if self._is_timed:
                slots["elapsed"][at] = batch.elapsed[:, column]
            if self._details:
                for name in _DETAILS:
                    slots[name][at] = env if name == "env_indices" else getattr(batch, name)[:, column]
                for key, stored in self._info().items():
                    stored[at] = batch.info[key][:, column] if key in batch.info else np.nan

    def _make_room_for(self, name: str, shape: tuple[int, ...]) -> None:
        """Allocates the array that stores one value of the env's `info`, filled with NaN for the earlier steps."""
        if name not in self._slots or self._slots[name].shape[1:] != shape:
            values = np.zeros((self.capacity, *shape), np.float32)
            values[: self.size] = np.nan
            self._slots[name] = values.view(np.uint32)  # as bits, because a checkpoint refuses NaN

    def _info(self) -> dict[str, np.ndarray]:
        names = (name for name in self._slots if name.startswith(_INFO))
        return {name.removeprefix(_INFO): self._slots[name].view(np.float32) for name in names}

    def _pop_tail(self, env: int, frame: list[np.ndarray], margin: int) -> int | None:
        """Returns the position of an env's last stored observation if it equals the observation `frame`, or else None.

        The two differ when the env's worker has restarted. The result is also None if `margin` more writes would
        overwrite the stored one. Either way, the position is forgotten.
        """
        tail = self._tails.pop(env, None)
        if tail is None or self._written + margin - tail >= self.capacity:
            return None
        pairs = zip(self._frames, frame, strict=True)
        return tail if all(np.array_equal(stored[tail % self.capacity], now) for stored, now in pairs) else None

    def draw(
        self, generator: np.random.Generator, shape: tuple[int, int], correction: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Samples buffer indices of `shape`, `[minibatches, size]`. Returns them with their importance weights.

        The weights are those of Schaul et al. (2016). The largest weight of each minibatch is 1.
        """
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
        """Samples buffer indices and importance weights, so that each minibatch has some rewards over `large_reward`.

        A uniform minibatch holds a rare reward only now and then, and the values then swing by more than the actions
        differ. If such rewards are absent or common, the sampling is uniform.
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
        """Returns the n-step transitions that start at the buffer indices `slots`.

        `cap` is a function that clips the rewards. A transition is shorter where its episode or the data ends. After a
        termination, its discount is 0.
        """
        rewards = np.zeros(slots.shape, np.float32)
        discounts = np.ones(slots.shape, np.float32)
        at = slots
        held = self._slots
        for _ in range(n_steps):
            going = held["following"][at] != _NONE
            rewards += going * discounts * cap(held["reward"][at])
            for_time = discount_over(held["elapsed"][at], discount) if self._is_timed else np.float32(discount)
            this_step = for_time * held["discount"][at] * ~held["terminated"][at]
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
        """Returns the reward of each transition in the replay."""
        return self._slots["reward"][: self.size][self._slots["priority"][: self.size] > 0]

    def masks(self, slots: np.ndarray) -> np.ndarray | None:
        return self._frames[-1][slots] if self._spaces.masked else None

    def first_steps(self, slots: np.ndarray) -> dict[str, Nest]:
        """Returns the reward, end flag, discount, masks and next observation of the steps stored at these indices."""
        held = self._slots
        following = np.maximum(held["following"][slots], 0)
        next_observations, next_masks = self._spaces.split([array[following] for array in self._frames])
        return {
            **{name: held[name][slots] for name in _DETAILS},
            "rewards": held["reward"][slots],
            "terminated": held["terminated"][slots],
            "discounts": held["discount"][slots],
            "elapsed": held["elapsed"][slots] if self._is_timed else np.ones(slots.shape, np.float32),
            "info": {key: array[slots] for key, array in self._info().items()},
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

    def ring(self) -> Ring:
        # Learning changes priorities anywhere in the ring, so a checkpoint holds those whole.
        columns = {name: array for name, array in self._slots.items() if not (self._exponent and name == "priority")}
        frames = [f"frame{i}" for i in range(len(self._frames))]
        return Ring(columns, self._written, list(self._tails.values()), frames, self._guard)

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._written = int(state["written"])
        stored = len(state["reward"])
        if stored != self.size:
            raise ConfigError(f"algorithm.replay_steps: the checkpoint's replay holds {stored:,} steps; set it to that")
        if self._is_timed and "elapsed" not in state:
            raise ConfigError(
                "elapsed: the run's replay was filled without it, so the time of those steps is not known. Unset it, "
                "or name this run as the warm_start of a new one."
            )
        for name in state if self._details else ():
            if name.startswith(_INFO):
                self._make_room_for(name, state[name].shape[1:])
        for name, array in self._slots.items():
            if name in _DETAILS and name not in state:  # the stored run had no extra loss
                array[:stored] = NOT_SAMPLED if name == "policy_versions" else 0
            elif name == "discount" and name not in state:  # releases before 0.3 stored no discounts
                array[:stored] = 1
            elif hasattr(state, "read_into"):  # reading in place needs no second copy in memory
                state.read_into(name, array[:stored])
            else:
                array[:stored] = state[name]
        self._tails = dict(state["tails"].tolist())
        self._top_priority = float(state["top"])
