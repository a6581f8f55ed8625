"""Which settings go with each source of experience."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfdist.config.algorithms import BUILT_IN, ReplaySettings

if TYPE_CHECKING:
    from tfdist.config.schema import Config


def check_source(config: Config) -> None:
    """Raises ValueError."""
    _check_data(config)
    spaces = sum(space is not None for space in (config.observation_space, config.action_space))
    if (config.env is not None and spaces) or (config.source == "agents" and spaces != 2):
        raise ValueError(
            "give an env, such as env=CartPole-v1, or else, for live agents, observation_space and action_space"
        )
    if config.deployment and config.source != "agents":
        raise ValueError(f"deployment: it is for live agents, but this run learns from {config.source}; unset it")
    if config.source != "workers":
        _refuse_what_needs_workers(config, "live agents" if config.source == "agents" else "data alone")
    if config.source == "agents":
        _check_live(config)


def _leaves_algorithm_open(config: Config) -> bool:
    """A live trainer with no `algorithm` picks one when it starts, and is then checked again."""
    return config.action_space is not None and "algorithm" not in config.model_fields_set


def _check_data(config: Config) -> None:
    name = config.algorithm.name
    if config.algorithm.is_offline and not config.data:
        raise ValueError(f"algorithm: {name} learns from stored decisions; give those as data=PATH")
    if not config.data or config.algorithm.is_offline or _leaves_algorithm_open(config):
        return
    if not isinstance(config.algorithm, ReplaySettings) or name not in BUILT_IN:
        raise ValueError(
            f"data: {name} cannot learn from stored decisions. Set algorithm=bc to imitate them, or algorithm=iql to "
            "improve on them; warm_start then takes that run. dqn, sac and crossq can fill their replay with them."
        )
    if config.env is None and config.observation_space is None and config.action_space is None:
        raise ValueError(
            f"data: it only fills the replay of {name}, which also needs an env, or for live agents the two spaces. "
            "To learn from data alone, set algorithm=iql."
        )


def _refuse_what_needs_workers(config: Config, source: str) -> None:
    if config.evaluation and config.evaluation.env is None and config.env is None:
        raise ValueError(f"a run on {source} has no env, so it allows no evaluation without evaluation.env")
    for key in ("hindsight", "noise_correlation"):
        if getattr(config.algorithm, key, None):
            raise ValueError(f"algorithm.{key} is done by workers, so it cannot go with {source}; unset it")
    if keys := config.keys_for_several_agents:
        raise ValueError(f"{keys[0]} is for a PettingZoo env, so it cannot go with {source}; unset it")


def _check_live(config: Config) -> None:
    name = config.algorithm.name
    if config.max_policy_lag == 0:
        raise ValueError("live agents allow no max_policy_lag=0, since they do not wait for the learner; unset it")
    if config.reproducible:
        raise ValueError("reproducible: live agents decide in their own time, so their run cannot repeat; unset it")
    is_on_policy = name in BUILT_IN and not isinstance(config.algorithm, ReplaySettings)
    is_shadow = config.deployment and config.deployment.mode == "shadow"
    if is_shadow and is_on_policy and not _leaves_algorithm_open(config):
        raise ValueError(
            f"deployment: in shadow the fallback always decides, but {name} learns only from its own actions. Use dqn, "
            "sac or crossq, or deployment=gated."
        )
