"""Steps a native vector env as a pool, in any of Gymnasium's three autoreset modes."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tfdist.config.secrets import masked_traceback
from tfdist.core.errors import BadValue, ConfigError, EnvCrash, TfdistError
from tfdist.core.experience import Nest
from tfdist.core.spaces import LARGEST_FLOAT32, ArraySpec, Spaces
from tfdist.envs.attributes import no_such_attribute, set_attribute, settable_names
from tfdist.envs.info import (
    DISCOUNT_KEY,
    Info,
    columns_in,
    elapsed_in,
    find_mask,
    first_few,
    look_up,
    mask_method,
    part_of,
)
from tfdist.envs.pool import (
    EnvPool,
    EnvState,
    EpisodeEnd,
    ResetOptions,
    StepBuffers,
    as_discount,
    changed_attributes,
    checked,
)
from tfdist.envs.wrappers import is_from_envpool

_ALE_START = 100
"""An upper bound on the number of emulator frames that an Atari (ALE) env plays during a reset."""


class VectorPool(EnvPool):
    """A pool that steps all of its envs in one call of a vector env."""

    steps_together = True
    _env: Any = None
    _ale_frames: np.ndarray = np.zeros(())
    _state: EnvState = MappingProxyType({})
    _times_are_whole: bool | None = None

    def open(self, seeds: Sequence[int]) -> None:
        with self._blaming(0, "while it was being made"):
            self._env = env = self._factory.make_vector(self.env_indices[0], self.size, seeds[0])
        if getattr(env, "num_envs", None) != self.size:
            raise ConfigError(f"vector_env: {self.name} did not return a vector env of {self.size} envs")
        if getattr(env.unwrapped, "batch_size", self.size) != self.size:
            raise ConfigError(f"vector_env: {self.name} steps only some of its envs at a time; unset its batch_size")
        self._mode = _reset_mode(env)
        self.time_limit = getattr(env, "max_episode_steps", None) or getattr(env.spec, "max_episode_steps", None) or 0
        self._reward = ArraySpec("reward", (self.size,), np.dtype(np.float32))
        self._are_whole: dict[str, bool] = {}  # for each of `info_keys`
        self._no_envs = np.zeros(self.size, bool)
        self._all_envs = np.ones(self.size, bool)
        self._set_attributes({})
        with self._blaming(0, "in reset"):
            observations, info = env.reset(seed=self._for_reset(seeds[0]))
            self._mask_method = mask_method(env) or _masks_of_parts(env)
            masked = find_mask(observations, info, self._mask_method) is not None
            self.spaces = Spaces(env.single_observation_space, env.single_action_space, masked, sets=self._sets)
            self._inspect(env, masked, self.spaces)
            self._specs = [ArraySpec(s.name, (self.size, *s.shape), s.dtype) for s in self.spaces.frame_specs]
            self._begin(observations, info)

    def _for_reset(self, seed: int | None) -> int | None:
        """Returns the seed for a reset, or None for EnvPool, which was seeded when it was made and would only warn."""
        return None if is_from_envpool(self._env) else seed

    def set_state(self, envs: Sequence[int], state: EnvState) -> None:
        self.set_names.update(state)
        old = self._state
        self._state = state
        if old is not state and self._env is not None:
            self._set_attributes(old)

    def _set_attributes(self, old: EnvState) -> None:
        """Sets the changed attributes on each env inside one of Gymnasium's vectors, or else on the vector env."""
        vector = self._env.unwrapped
        for name, value in changed_attributes(old, self._state).items():
            with self._blaming(0, "in set_env"):
                if isinstance(vector, SyncVectorEnv):
                    for env in vector.envs:
                        set_attribute(env, name, copy.deepcopy(value))
                elif not isinstance(vector, AsyncVectorEnv):
                    set_attribute(self._env, name, value)
                elif not all(vector.call("set_wrapper_attr", name, value, force=False)):
                    raise no_such_attribute(name, set())

    def settable_names(self) -> set[str]:
        vector = self._env.unwrapped
        if isinstance(vector, AsyncVectorEnv):
            return set()
        return settable_names(vector.envs[0] if isinstance(vector, SyncVectorEnv) else self._env)

    def _begin(self, observations: Nest, info: Info) -> None:
        self.resetting = self._no_envs if self._mode == "NextStep" else None
        self.frame = self._read(observations, info, self._no_envs)

    def _read(self, observations: Nest, info: Info, unplayed: np.ndarray) -> list[np.ndarray]:
        """Checks a vector env's observations and action masks, and returns them as arrays.

        `unplayed` flags the envs in which no action will follow this observation, and whose masks may allow nothing.
        """
        if not isinstance(info, Mapping):
            raise BadValue(f"info should be a dict with an array for each key, but is {info!r:.200}")
        layout = self.spaces.observation
        padded = checked(partial(layout.padded, is_batch=True), observations) if layout.sets else observations
        arrays = checked(layout.flatten, padded)
        frame = [checked(spec.cast, array) for spec, array in zip(self._specs, arrays, strict=False)]
        checked(self.spaces.check_choices, frame)
        return [*frame, checked(self._masks, observations, info, unplayed, frame)] if self.spaces.masked else frame

    def _masks(self, observations: Nest, info: Info, unplayed: np.ndarray, frame: list[np.ndarray]) -> np.ndarray:
        masks = find_mask(observations, info, self._mask_method)
        given = self._no_envs if masks is None else info.get("_action_mask", self._all_envs)
        if self.spaces.has_own_masks and not (given | unplayed).all():
            raise ValueError("the action mask is missing; give one after every reset and step")
        if chosen := self.spaces.observation.chosen_set:
            rows = (masks[env] if given[env] else None for env in range(self.size))
            return np.array(list(map(chosen.action_mask, frame[chosen.mask_position], rows, unplayed)))
        if isinstance(masks, np.ndarray) and masks.dtype != object and given.all():
            flat = self._specs[-1].cast(masks.reshape(self.size, -1))
            self.spaces.check_masks(flat[~unplayed])
            return flat
        parts = (part_of(masks, env) if given[env] else None for env in range(self.size))
        return np.array([self.spaces.mask(part, final) for part, final in zip(parts, unplayed, strict=True)])

    def reset(self, envs: Sequence[int], seeds: Sequence[int | None], options: Sequence[ResetOptions]) -> None:
        if any(repr(option) != repr(options[0]) for option in options):
            raise ConfigError("a native vector env resets all its envs alike, so give one mapping of reset_options")
        if seeds[0] is not None and self._factory.rules.true_scores and is_from_envpool(self._factory.source):
            self.close()  # only a new pool plays the episodes of a given seed
            self.open([seeds[0]])
            return
        with self._blaming(0, "in reset"):
            self._begin(*self._env.reset(seed=self._for_reset(seeds[0]), options=options[0]))

    def step(
        self, envs: Sequence[int], actions: Sequence[np.ndarray], buffers: StepBuffers, autoreset: bool = True
    ) -> list[int]:
        self.watchdog.arm()
        try:
            observations, rewards, terminated, truncated, info = self._env.step(self.spaces.action.nest(actions))
            checked(self._reward.cast, rewards)
            t = buffers.step
            buffers.rewards[t] = rewards
            buffers.terminated[t] = terminated
            buffers.truncated[t] = truncated
            ended = buffers.terminated[t] | buffers.truncated[t]
            read_step = self._after_same_step if self._mode == "SameStep" else self._after_step
            read_step(observations, info, ended, buffers, autoreset)
            self._refuse_late_mask(info)
        except (Exception, SystemExit) as error:
            raise self._blame(error, 0, "in a step of its vector") from error
        return []

    def _after_step(
        self, observations: Nest, info: Info, ended: np.ndarray, buffers: StepBuffers, autoreset: bool
    ) -> None:
        """Records the results of a vector env's step, in the modes where an ended env returns its final observation."""
        self.frame = self._read(observations, info, ended)
        self._numbers = self._note(info, self._all_envs if self.resetting is None else ~self.resetting, buffers)
        if self.resetting is not None:
            self._refuse_played_fillers(self.resetting, info)
            self.resetting = ended
        if not ended.any():
            return
        for env in np.flatnonzero(ended).tolist():
            frame = [array[env].copy() for array in self.frame]
            buffers.ends.append(EpisodeEnd(buffers.step, env, frame, self.last_info(env)))
        if self._mode == "Disabled":
            observations, info = self._env.reset(options={"reset_mask": ended})
            fresh = self._read(observations, info, ~ended)  # the info covers only the envs that were reset
            if autoreset:
                for array, new in zip(self.frame, fresh, strict=True):
                    array[ended] = new[ended]

    def _refuse_played_fillers(self, fillers: np.ndarray, info: Info) -> None:
        """Raises ConfigError if an Atari vector env went on playing in a step that should only have reset an env."""
        before = self._ale_frames
        self._ale_frames = np.copy(info.get("episode_frame_number", 0))
        if before.ndim and "lives" in info and (fillers & (self._ale_frames > before) & (before > _ALE_START)).any():
            raise ConfigError(
                f"env: {self.name} ends an episode at a lost life without a reset. Have the factory pass "
                'autoreset_mode="SameStep" too, or name the game by its id.'
            )

    def _after_same_step(
        self, observations: Nest, info: Info, ended: np.ndarray, buffers: StepBuffers, autoreset: bool
    ) -> None:
        """Records the results of a vector env's step in SameStep mode, where final observations come in `info`."""
        self.frame = self._read(observations, info, self._no_envs)
        self._numbers = self._note(info, ~ended, buffers)
        if not ended.any():
            return
        if "final_obs" not in info:
            raise BadValue("info has no 'final_obs', which the SameStep mode of resetting needs")
        final_info = info.get("final_info", info)
        numbers = self._note(final_info, ended, buffers)
        for env in np.flatnonzero(ended).tolist():
            observation = info["final_obs"][env]
            masks = {key: value for key, value in final_info.items() if key in ("action_mask", "_action_mask")}
            frame = checked(self.spaces.frame, observation, find_mask(observation, part_of(masks, env), None), True)
            buffers.ends.append(EpisodeEnd(buffers.step, env, frame, _numbers_of(numbers, env)))
            if not autoreset:
                for array, final in zip(self.frame, frame, strict=True):
                    array[env] = final

    def _note(self, info: Info, stepped: np.ndarray, buffers: StepBuffers) -> dict[str, np.ndarray]:
        """Records the metrics, discounts and step durations from a vector env's `info`.

        Only the envs that the boolean array `stepped` flags are recorded. Returns the numbers in `info` by key, for all
        envs.
        """
        numbers = dict(columns_in(info, self.size)) if info else {}
        for key, values in numbers.items():
            if len(found := values[stepped & np.isfinite(values)]):
                self.info.add(key, float(found.sum()), len(found))
        if (discounts := numbers.get(DISCOUNT_KEY)) is not None:
            for env in np.flatnonzero(stepped & ~np.isnan(discounts)):
                buffers.discounts[buffers.step, env] = as_discount(discounts[env])
        if self._factory.elapsed:
            self._note_times(info, self._factory.elapsed, numbers, stepped, buffers)
        if self.info_reader:
            for index in np.flatnonzero(stepped).tolist():
                buffers.info[buffers.step, index] = self.info_reader.read(info, index)
            self._warn_of_rounding(info, self.info_reader.keys)
        return numbers

    def _warn_of_rounding(self, info: Info, keys: Sequence[str]) -> None:
        """Warns if one of `keys` in a vector env's `info` is an int at some steps and a float at others.

        Gymnasium casts the values of all envs to the first env's type, so floats may be rounded.
        """
        for key in keys:
            if isinstance(values := look_up(info, key), np.ndarray):
                are_whole = values.dtype.kind in "biu"
                if self._are_whole.setdefault(key, are_whole) != are_whole:
                    self.warn(
                        f"info_keys: info[{key!r}] is an int at some steps and a float at others. Gymnasium's vector "
                        "envs then round all envs' values down, so always give a float."
                    )

    def _note_times(
        self, info: Info, key: str, numbers: Mapping[str, np.ndarray], stepped: np.ndarray, buffers: StepBuffers
    ) -> None:
        """Records the step's duration, which `info` holds under `key`, for each env that `stepped` flags."""
        times = numbers.get(key, np.full(self.size, np.nan))
        is_valid = stepped & (times >= 0) & (times <= LARGEST_FLOAT32)
        buffers.elapsed[buffers.step, is_valid] = times[is_valid]
        for env in np.flatnonzero(stepped & ~is_valid).tolist():
            own = {key: float(times[env])} if not np.isnan(times[env]) else _numbers_of(numbers, env)
            buffers.elapsed[buffers.step, env] = elapsed_in(own, key, buffers.terminated[buffers.step, env])
        if is_valid.any():
            are_whole = look_up(info, key).dtype.kind in "biu"
            if self._times_are_whole not in (None, are_whole):
                raise BadValue(
                    f"elapsed={key}, and info[{key!r}] is an int at some steps and a float at others. Gymnasium's "
                    "vector envs then round all envs' times down, so always give a float"
                )
            self._times_are_whole = are_whole

    def last_info(self, env: int) -> dict[str, float]:
        return _numbers_of(self._numbers, env)

    def _blame(self, error: BaseException, env: int, when: str) -> TfdistError:
        """Converts a vector env's exception into the tfdist error to raise.

        An exception that the `restart_on` setting lists becomes an `EnvCrash`, which restarts the worker's process.
        """
        if self._may_restart(error):
            trace = masked_traceback(error)
            return EnvCrash(f"raised {type(error).__name__} in its vector env, which restart_on lists:\n{trace}")
        return super()._blame(error, env, when)

    def render(self) -> np.ndarray | None:
        with self._blaming(0, "in render"):
            pictures = self._env.render()
        return None if pictures is None else pictures[0]

    def close(self) -> None:
        env = self._env
        self._env = None
        if hasattr(env, "close"):
            self.watchdog.close_env(self.describe(0), env.close)


def _numbers_of(numbers: Mapping[str, np.ndarray], env: int) -> dict[str, float]:
    return first_few({key: float(values[env]) for key, values in numbers.items() if np.isfinite(values[env])})


def _reset_mode(env: Any) -> str:
    """Returns the autoreset mode in which to step a vector env.

    Autoreset is disabled where an unwrapped `SyncVectorEnv` or `AsyncVectorEnv` allows it, since a manual reset wastes
    no step.
    """
    mode = AutoresetMode(env.metadata.get("autoreset_mode", "NextStep"))
    if type(env) is SyncVectorEnv:
        env.autoreset_mode = mode = AutoresetMode.DISABLED
    elif type(env) is AsyncVectorEnv and mode == AutoresetMode.NEXT_STEP:
        mode = AutoresetMode.DISABLED  # an env that has been reset by hand is not reset again at the next step
    return str(mode.value)


def _masks_of_parts(env: Any) -> Any:
    """Returns a function that reads the `action_masks` of each env inside a vector env, or None if they have none."""
    inner = env.unwrapped
    if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", "action_masks")):
        return lambda: list(inner.call("action_masks"))
    return None
