"""Bypasses the wrappers and options that would make a run's scores, or its stored policy, untrue.

A wrapper is bypassed where it lies, so one inside a factory is treated like one in `env_wrappers`. Wrappers are known
by their names, since Stable-Baselines3, CleanRL and old Gym each have their own. Subclasses count too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.core.errors import ConfigError

_CLIPS_REWARDS = {"ClipReward", "ClipRewardEnv"}
_CHANGES_REWARDS = {"RewardWrapper", "VectorRewardWrapper"}
_CHANGES_OBSERVATIONS = {"ObservationWrapper", "VectorObservationWrapper"}
_KEEPS_OBSERVED_VALUES = {"FlattenObservation", "ReshapeObservation", "TimeAwareObservation", "DelayObservation"}
_ENDS_AT_A_LOST_LIFE = "EpisodicLifeEnv"
_CHANGES_RETURNS = {*_CLIPS_REWARDS, "NormalizeReward", _ENDS_AT_A_LOST_LIFE}

ALE_OPTIONS = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}
"""The options of ALE's vector env that change its returns, with their defaults."""
ENVPOOL_OPTIONS = ("reward_clip", "episodic_life")
_ENVPOOL_SEED = 42


@dataclass(frozen=True, kw_only=True)
class WrapperRules:
    """Says which of an env's wrappers are bypassed. By default, none is."""

    true_scores: bool = False
    """Whether to bypass what clips or normalises rewards, or ends an episode at a lost life."""
    keeps_listed_wrappers: bool = False
    """Whether the listed wrappers were asked for in scoring, so that `true_scores` applies only beneath them."""
    normalize_observation: Literal["keep", "replace", "refuse"] = "keep"
    """What becomes of that wrapper, whose statistics are each env's own and are not saved."""
    replaces_normalize_reward: bool = False
    warns_of_returns: bool = False
    """Whether these are training envs whose returns are the run's only score."""

    @classmethod
    def of(cls, config: Config, job: str, *, own_loop: bool = False, keeps_normalizers: bool = False) -> WrapperRules:
        """Returns the rules for a job's envs. A run that release 0.1 or 0.2 began `keeps_normalizers`."""
        is_evaluator = job == "evaluator"
        normalizes = config.algorithm.normalize_observations
        if normalizes is None:
            normalizes = isinstance(config.model, ModelSettings) and not own_loop
        scales_rewards = getattr(config.algorithm, "normalize_rewards", False) and not own_loop
        return cls(
            true_scores=is_evaluator,
            keeps_listed_wrappers=bool(is_evaluator and config.evaluation and config.evaluation.env_wrappers),
            normalize_observation="keep" if keeps_normalizers else "replace" if normalizes else "refuse",
            replaces_normalize_reward=scales_rewards and not keeps_normalizers,
            warns_of_returns=not is_evaluator and not config.evaluation,
        )


def layers(env: object) -> Iterator[Any]:
    """The env's wrappers, and then the env inside them."""
    yield env
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield from layers(env.env)


def _all_layers(env: object) -> Iterator[Any]:
    """Also yields old Gym's wrappers inside an adapter."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        is_wrapper = _kinds(env) & {"Wrapper", "VectorWrapper"}
        env = own.get("env") if is_wrapper else own.get("inner") if "_Adapter" in _kinds(env) else None


def _sample_layers(env: object) -> Iterator[Any]:
    """Also yields the layers of the first env inside a vector of single envs."""
    for layer in _all_layers(env):
        yield layer
        if isinstance(layer, SyncVectorEnv):
            yield from _all_layers(layer.envs[0])


def _kinds(layer: object) -> set[str]:
    return {base.__name__ for base in type(layer).__mro__}


def is_from_envpool(thing: object) -> bool:
    """Whether it is one of EnvPool's functions or envs. Their classes are made at run time, in another module."""
    homes = [getattr(thing, "__module__", None), *(base.__module__ for base in type(thing).__mro__)]
    return any(str(home).partition(".")[0] == "envpool" for home in homes)


def has_envpools_default_seed(env: object) -> bool:
    return any(is_from_envpool(layer) and layer.config.get("seed") == _ENVPOOL_SEED for layer in layers(env))


def apply_rules(env: object, rules: WrapperRules, outer: tuple[Any, ...] = ()) -> None:
    """Bypasses the wrappers that `rules` name. `outer` are the wrappers round a vector env that holds `env`."""
    for layer in _all_layers(env):
        if _has_running_statistics(layer, "NormalizeObservation"):
            _replace_observation_statistics(layer, outer, rules)
        elif "NormalizeReward" in _kinds(layer):
            if rules.true_scores or (rules.replaces_normalize_reward and _has_running_statistics(layer)):
                # Those outside it were meant for rewards in its units, as a clip to 10 is.
                for wrapper in (layer, *(other for other in outer if _kinds(other) & _CHANGES_REWARDS)):
                    _bypass(wrapper)
        elif rules.true_scores and _kinds(layer) & {*_CLIPS_REWARDS, _ENDS_AT_A_LOST_LIFE}:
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
    """A wrapper whose statistics are frozen is a fixed transform, like any other."""
    return kind in _kinds(layer) and getattr(layer, "update_running_mean", True)


def _ends_at_lost_life(layer: object) -> bool:
    return bool(getattr(layer, "__dict__", {}).get("terminal_on_life_loss"))


def _replace_observation_statistics(layer: Any, outer: tuple[Any, ...], rules: WrapperRules) -> None:
    problem = (
        f"{type(layer).__name__} keeps statistics in each env, which a stored or exported policy would lack, so it "
        "would act on other numbers than it has learned from."
    )
    if rules.normalize_observation == "refuse":
        raise ConfigError(f"{problem} Set algorithm.normalize_observations=true, which then takes its place.")
    if rules.normalize_observation == "replace":
        for other in outer:
            if _kinds(other) & _CHANGES_OBSERVATIONS and not _kinds(other) & _KEEPS_OBSERVED_VALUES:
                raise ConfigError(
                    f"{problem} tfdist normalises observations itself, and clips them, but cannot stand in beneath "
                    f"{type(other).__name__}. Remove both wrappers, or put that one inside the other."
                )
        _bypass(layer)


def _bypass(layer: Any) -> None:
    layer.step = layer.env.step
    layer.reset = layer.env.reset
    if "RewardWrapper" in _kinds(layer):  # hindsight passes its rewards through this
        layer.reward = lambda reward: reward


def _apply_in_subprocesses(vector: Any, rules: WrapperRules, outer: tuple[Any, ...]) -> None:
    """The envs of an `AsyncVectorEnv` cannot be reached, so it is started again with envs that follow the rules."""
    known = [*_CHANGES_RETURNS, "AtariPreprocessing"] if rules.true_scores else []
    known += ["NormalizeReward"] * rules.replaces_normalize_reward
    known += ["NormalizeObservation"] * (rules.normalize_observation != "keep")
    described = "".join(vector.call("__str__")) if known else ""
    if not any(f"<{name}" in described for name in known):
        return
    has_outer_transform = [other for other in outer if _kinds(other) & (_CHANGES_REWARDS | _CHANGES_OBSERVATIONS)]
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


def clips_a_games_rewards(wrapper: object) -> bool:
    """Says whether a wrapper for a PettingZoo env is SuperSuit's `clip_reward`."""
    return str(getattr(wrapper, "__name__", "")).startswith("clip_reward_v")


def options_that_change_returns(env: object, kwargs: Mapping[str, Any]) -> Iterator[str]:
    """Yields those of ALE's or EnvPool's options that are on. `kwargs` are those that the env was made with."""
    for layer in _all_layers(env):
        if "AtariVectorEnv" in _kinds(layer):
            given = {**ALE_OPTIONS, **getattr(layer.spec, "kwargs", {}), **kwargs}
            yield from (option for option in ALE_OPTIONS if given[option])
        elif is_from_envpool(layer):
            yield from (option for option in ENVPOOL_OPTIONS if layer.config.get(option))


def warnings_about(env: object, kwargs: Mapping[str, Any], rules: WrapperRules) -> Iterator[str]:
    """Yields what is still untrue under `rules`. That takes a run of an earlier release, or one with no evaluation."""
    options = options_that_change_returns(env, kwargs) if rules.warns_of_returns else ()
    causes = [f"the env's {option}" for option in options]
    for layer in _sample_layers(env):
        name = type(layer).__name__
        if rules.normalize_observation == "keep" and _has_running_statistics(layer, "NormalizeObservation"):
            yield (
                f"this run began with the wrapper {name}, whose statistics are not saved, so evaluations and exports "
                "do not match its training. In a new run, tfdist's normaliser takes the wrapper's place."
            )
        if (_kinds(layer) & _CHANGES_RETURNS and layer.step != layer.env.step) or _ends_at_lost_life(layer):
            causes.append(f"the wrapper {name}")
    if causes and rules.warns_of_returns:
        yield f"{causes[0]} changes the returns that training reports. For the true score, set evaluation=true."
