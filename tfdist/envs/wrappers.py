"""Finds and corrects the env wrappers and options that would make a run's scores, goals or stored policy wrong.

Reward clipping hides the true score, a normalising wrapper keeps statistics that are not saved, and ending an episode
at a lost life restarts the whole game. A wrapper is bypassed in place, so one inside a factory is treated like one in
`env_wrappers`. Wrappers and their subclasses are recognised by name, since Stable-Baselines3, CleanRL and old Gym each
have their own classes.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tfdist.config.schema import Config
from tfdist.config.sections import normalizes_observations
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Nest
from tfdist.envs.attributes import class_names, own_attribute

_CLIPS_REWARDS = {"ClipReward", "ClipRewardEnv"}
_CHANGES_REWARDS = {"RewardWrapper", "VectorRewardWrapper"}
_CHANGES_OBSERVATIONS = {"ObservationWrapper", "VectorObservationWrapper"}
_KEEPS_OBSERVED_VALUES = {"FlattenObservation", "ReshapeObservation", "TimeAwareObservation", "DelayObservation"}
_ENDS_AT_A_LOST_LIFE = "EpisodicLifeEnv"
_CHANGES_RETURNS = {*_CLIPS_REWARDS, "NormalizeReward", _ENDS_AT_A_LOST_LIFE}

ALE_OPTIONS = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}
"""The default of each option of the Atari (ALE) vector env that changes episode returns, such as reward clipping."""
ENVPOOL_OPTIONS = ("reward_clip", "episodic_life")
_ENVPOOL_SEED = 42
_RECENT_GOALS = 16


@dataclass(frozen=True, kw_only=True)
class WrapperRules:
    """Says which of an env's wrappers, such as reward clipping, are bypassed (switched off). By default, none is."""

    true_scores: bool = False
    """True to bypass the wrappers that clip or normalise rewards, or that end an episode at a lost life."""
    keeps_listed_wrappers: bool = False
    """True if the wrappers in `evaluation.env_wrappers` stay on, even those that clip or normalise rewards."""
    normalize_observation: Literal["keep", "replace", "refuse"] = "keep"
    """Says whether a `NormalizeObservation` wrapper is kept, replaced by tfdist's normaliser, or refused."""
    replaces_normalize_reward: bool = False
    """True to bypass a `NormalizeReward` wrapper, because the algorithm scales rewards itself."""
    warns_of_returns: bool = False
    """True to warn if a wrapper changes the returns, for training envs whose returns are the run's only score."""

    @classmethod
    def of(cls, config: Config, job: str, *, own_loop: bool = False, keeps_normalizers: bool = False) -> WrapperRules:
        """Returns the rules for which wrappers to switch off in the envs of `job`, "worker" or "evaluator".

        `own_loop` is true if the user writes the training loop. `keeps_normalizers` leaves normalising wrappers on, as
        a run that release 0.1 or 0.2 began needs.
        """
        if config.evaluation and config.evaluation.keeps_all_wrappers:
            return cls()
        is_evaluator = job == "evaluator"
        normalizes = normalizes_observations(config.algorithm.normalize_observations, config.model, own_loop=own_loop)
        scales_rewards = getattr(config.algorithm, "normalize_rewards", False) and not own_loop
        return cls(
            true_scores=is_evaluator,
            keeps_listed_wrappers=bool(is_evaluator and config.evaluation and config.evaluation.env_wrappers),
            normalize_observation="keep" if keeps_normalizers else "replace" if normalizes else "refuse",
            replaces_normalize_reward=scales_rewards and not keeps_normalizers,
            warns_of_returns=not is_evaluator and not config.evaluation,
        )


def layers(env: object) -> Iterator[Any]:
    """Yields an env's Gymnasium wrappers from the outermost inwards, and then the env inside them."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from layers(env.env)


def _all_layers(env: object) -> Iterator[Any]:
    """Yields an env's wrappers and then the env itself, including old Gym's wrappers inside an adapter."""
    while env is not None:
        yield env
        if class_names(env) & {"Wrapper", "VectorWrapper"}:
            env = own_attribute(env, "env")
        elif "_Adapter" in class_names(env):
            env = own_attribute(env, "inner")
        else:
            return


def _layers_with_first_sub_env(env: object) -> Iterator[Any]:
    """Yields an env's wrappers and the env, and for a `SyncVectorEnv` also those of its first sub-env."""
    for layer in _all_layers(env):
        yield layer
        if isinstance(layer, SyncVectorEnv):
            yield from _all_layers(layer.envs[0])


def is_from_envpool(thing: object) -> bool:
    """Returns True for one of EnvPool's functions or envs."""
    # EnvPool makes its env classes at run time, in another module, so only their base classes show it.
    homes = [getattr(thing, "__module__", None), *(base.__module__ for base in type(thing).__mro__)]
    return any(str(home).partition(".")[0] == "envpool" for home in homes)


def has_envpools_default_seed(env: object) -> bool:
    return any(is_from_envpool(layer) and layer.config.get("seed") == _ENVPOOL_SEED for layer in layers(env))


def apply_rules(env: object, rules: WrapperRules, outer: tuple[Any, ...] = ()) -> None:
    """Switches off, in place, the env's wrappers that `rules` say to bypass, such as reward clipping.

    If `env` is itself inside other wrappers, `outer` lists those.
    """
    for layer in _all_layers(env):
        if _has_running_statistics(layer, "NormalizeObservation"):
            _replace_observation_statistics(layer, outer, rules)
        elif "NormalizeReward" in class_names(layer):
            if rules.true_scores or (rules.replaces_normalize_reward and _has_running_statistics(layer)):
                # Reward wrappers further out, such as a clip to 10, expect normalised rewards.
                for wrapper in (layer, *(other for other in outer if class_names(other) & _CHANGES_REWARDS)):
                    _bypass(wrapper)
        elif rules.true_scores and class_names(layer) & {*_CLIPS_REWARDS, _ENDS_AT_A_LOST_LIFE}:
            _bypass(layer)
        elif rules.true_scores and _ends_at_lost_life(layer):
            layer.terminal_on_life_loss = False
        elif isinstance(layer, SyncVectorEnv):
            for single in layer.envs:
                apply_rules(single, rules, outer)
        elif isinstance(layer, AsyncVectorEnv):
            _apply_in_subprocesses(layer, rules, outer)
        outer = (*outer, layer)


def _has_running_statistics(layer: object, kind: str = "NormalizeReward") -> bool:
    """Returns True if `layer` is a normalising wrapper of the class `kind` whose statistics are not frozen."""
    return kind in class_names(layer) and getattr(layer, "update_running_mean", True)


def _ends_at_lost_life(layer: object) -> bool:
    return bool(own_attribute(layer, "terminal_on_life_loss"))


def _replace_observation_statistics(layer: Any, outer: tuple[Any, ...], rules: WrapperRules) -> None:
    """Leaves a `NormalizeObservation` wrapper on, switches it off, or raises ConfigError, as `rules` say."""
    problem = (
        f"{type(layer).__name__} keeps statistics in each env, which a stored or exported policy would lack, so it "
        "would act on other numbers than it has learned from."
    )
    if rules.normalize_observation == "refuse":
        raise ConfigError(f"{problem} Set algorithm.normalize_observations=true, which then takes its place.")
    if rules.normalize_observation == "replace":
        for other in outer:
            if class_names(other) & _CHANGES_OBSERVATIONS and not class_names(other) & _KEEPS_OBSERVED_VALUES:
                raise ConfigError(
                    f"{problem} tfdist normalises observations itself, and clips them, but cannot stand in beneath "
                    f"{type(other).__name__}. Remove both wrappers, or put that one inside the other."
                )
        _bypass(layer)


def _bypass(layer: Any) -> None:
    """Makes a wrapper pass `step` and `reset` straight to the env inside it."""
    layer.step = layer.env.step
    layer.reset = layer.env.reset
    if "RewardWrapper" in class_names(layer):  # hindsight passes its rewards through this
        layer.reward = lambda reward: reward


def _apply_in_subprocesses(vector: Any, rules: WrapperRules, outer: tuple[Any, ...]) -> None:
    """Restarts an `AsyncVectorEnv` with envs that follow `rules`, if any of its wrappers must be bypassed.

    A restart is needed because its envs live in other processes, where they cannot be changed in place.
    """
    known = [*_CHANGES_RETURNS, "AtariPreprocessing"] if rules.true_scores else []
    known += ["NormalizeReward"] * rules.replaces_normalize_reward
    known += ["NormalizeObservation"] * (rules.normalize_observation != "keep")
    described = "".join(vector.call("__str__")) if known else ""
    if not any(f"<{name}" in described for name in known):
        return
    has_outer_transform = [other for other in outer if class_names(other) & (_CHANGES_REWARDS | _CHANGES_OBSERVATIONS)]
    if has_outer_transform and "<Normalize" in described:
        raise ConfigError(
            f"env: {type(has_outer_transform[0]).__name__} lies round an AsyncVectorEnv whose envs normalise by "
            "statistics of their own, which are not saved. Remove the normalising wrappers, since tfdist does that."
        )
    names = ("shared_memory", "copy", "context", "daemon", "worker", "observation_mode", "autoreset_mode")
    arguments = {name: getattr(vector, name) for name in names}
    vector.close()
    vector.closed = False
    AsyncVectorEnv.__init__(vector, [partial(_make_by_rules, make, rules) for make in vector.env_fns], **arguments)


def _make_by_rules(make: Callable[[], gymnasium.Env], rules: WrapperRules) -> gymnasium.Env:
    env = make()
    apply_rules(env, rules)
    return env


def is_supersuit_reward_clip(wrapper: object) -> bool:
    """Returns True if a wrapper for a PettingZoo env is SuperSuit's `clip_reward`."""
    return str(getattr(wrapper, "__name__", "")).startswith("clip_reward_v")


def options_that_change_returns(env: object, kwargs: Mapping[str, Any]) -> Iterator[str]:
    """Yields each ALE or EnvPool option that is on and changes the env's returns. The env was made with `kwargs`."""
    for layer in _all_layers(env):
        if "AtariVectorEnv" in class_names(layer):
            given = {**ALE_OPTIONS, **getattr(layer.spec, "kwargs", {}), **kwargs}
            yield from (option for option in ALE_OPTIONS if given[option])
        elif is_from_envpool(layer):
            yield from (option for option in ENVPOOL_OPTIONS if layer.config.get(option))


def warnings_about(env: object, kwargs: Mapping[str, Any], rules: WrapperRules) -> Iterator[str]:
    """Yields a warning for each wrapper or option that `rules` leave on, though it makes scores or exports wrong.

    Only a run that an earlier release began, or a run with no evaluation, can have any.
    """
    options = options_that_change_returns(env, kwargs) if rules.warns_of_returns else ()
    causes = [f"the env's {option}" for option in options]
    for layer in _layers_with_first_sub_env(env):
        name = type(layer).__name__
        if rules.normalize_observation == "keep" and _has_running_statistics(layer, "NormalizeObservation"):
            yield (
                f"this run began with the wrapper {name}, whose statistics are not saved, so evaluations and exports "
                "do not match its training. In a new run, tfdist's normaliser takes the wrapper's place."
            )
        if (class_names(layer) & _CHANGES_RETURNS and layer.step != layer.env.step) or _ends_at_lost_life(layer):
            causes.append(f"the wrapper {name}")
    if causes and rules.warns_of_returns:
        yield f"{causes[0]} changes the returns that training reports. For the true score, set evaluation=true."


def vector_options(source: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments for making a vector env, changed so that a lost life does not restart an ALE game."""
    maker = source.vector_entry_point if isinstance(source, EnvSpec) else source
    given = {**(source.kwargs if isinstance(source, EnvSpec) else {}), **kwargs}
    if "AtariVectorEnv" in str(maker) and (given.get("episodic_life") or given.get("life_loss_info")):
        # In ALE's default autoreset mode, only some episodes end with a filler step, and nothing says which.
        return {**kwargs, "episodic_life": False, "life_loss_info": True, "autoreset_mode": "SameStep"}
    return dict(kwargs)


def with_later_lives(env: gymnasium.Env) -> gymnasium.Env:
    """Returns the env, wrapped in `LaterLives` if `AtariPreprocessing` ends its episodes at a lost life."""
    ends_at_lost_life = any(map(_ends_at_lost_life, layers(env)))
    return LaterLives(env) if ends_at_lost_life and hasattr(env.unwrapped, "ale") else env


class LaterLives(gymnasium.Wrapper):
    """An Atari wrapper whose `reset` after a lost life goes on with the next life, instead of restarting the game.

    Without this wrapper, a policy would never see a later life. A `reset` with a seed or options still restarts.
    """

    _after_lost_life: tuple[Any, dict[str, Any]] | None = None

    def step(self, action: Any) -> Any:
        result = observation, _, terminated, truncated, info = self.env.step(action)
        goes_on = terminated and not truncated and not self.env.unwrapped.ale.game_over()  # type: ignore[attr-defined]
        self._after_lost_life = (observation, info) if goes_on else None
        return result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        shown = self._after_lost_life
        self._after_lost_life = None
        return shown if shown and seed is None and not options else self.env.reset(seed=seed, options=options)


def with_goal_checks(env: gymnasium.Env) -> gymnasium.Env:
    """Wraps a goal-conditioned env so that its `compute_reward` agrees with the reward wrappers around it.

    An env with no `compute_reward`, or with no wrapper outside that method's owner, is returned as it is.
    """
    around: list[gymnasium.Wrapper] = []
    for layer in layers(env):
        if inspect.getattr_static(layer, "compute_reward", None) is not None:
            return WrappedGoals(env, around) if around else env
        around.append(layer)
    return env


class WrappedGoals(gymnasium.Wrapper):
    """A wrapper that applies a goal env's reward wrappers to `compute_reward` too.

    Its `step` raises ConfigError if another wrapper changes the goals so that `compute_reward` would be wrong.
    """

    def __init__(self, env: gymnasium.Env, around: list[gymnasium.Wrapper]) -> None:
        """Wraps a goal env. `around` lists the wrappers outside the owner of `compute_reward`, outermost first."""
        super().__init__(env)
        owner: Any = around[-1].env
        self._compute_reward = owner.compute_reward
        self._reward_wrappers = [layer for layer in reversed(around) if isinstance(layer, gymnasium.RewardWrapper)]
        self._inner_observation: Any = None
        # `step` is patched, because a new inner wrapper would hide the owner's attributes from the next wrapper.
        owner.step = functools.partial(self._inner_step, owner.step)
        self._recent: deque[tuple[Nest, Nest]] = deque(maxlen=_RECENT_GOALS)
        """Recently achieved goals, each as a pair: the goal as the env gave it, and as the wrappers changed it."""
        self._steps = 0

    def _inner_step(self, step: Callable[[Any], Any], action: Any) -> Any:
        result = step(action)
        self._inner_observation = copy.deepcopy(result[0])  # a wrapper may change it in place
        return result

    def compute_reward(self, achieved: Nest, desired: Nest, info: Mapping[str, Any]) -> Any:
        reward = self._compute_reward(achieved, desired, info)
        for wrapper in self._reward_wrappers:
            reward = wrapper.reward(reward)
        return reward

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        outer, *_, info = result
        inner = self._inner_observation
        keys = ("achieved_goal", "desired_goal")
        if isinstance(inner, Mapping) and all(key in inner for key in keys):
            achieved, desired = ((inner[key], copy.deepcopy(outer[key])) for key in keys)
            if not (_are_close(*achieved) and _are_close(*desired)):
                self._steps += 1
                self._recent.append(achieved)
                for goal in (desired, self._recent[self._steps % len(self._recent)]):
                    self._require_same_reward(achieved, goal, info)
        return result

    def _require_same_reward(self, achieved: tuple[Nest, Nest], goal: tuple[Nest, Nest], info: Any) -> None:
        inner, outer = (np.asarray(self._compute_reward(achieved[i], goal[i], info)).item() for i in range(2))
        if not math.isclose(inner, outer, rel_tol=1e-3, abs_tol=1e-4):
            raise ConfigError(
                f"algorithm.hindsight: a wrapper changes the goals, so compute_reward gives {outer:.4g} for a step "
                f"that the env scores as {inner:.4g}. Leave achieved_goal and desired_goal as they are, or give that "
                "wrapper a compute_reward of its own."
            )


def _are_close(first: Nest, second: Nest) -> bool:
    """Returns True if two goals are equal apart from rounding, such as a cast to float32."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_close(first[key], second[key]) for key in first)
    try:
        return np.shape(first) == np.shape(second) and bool(np.allclose(first, second))
    except (TypeError, ValueError):  # they are not arrays of numbers
        return False
