"""What follows from a config before anything starts: its source of experience, its defaults and its algorithm."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from gymnasium.spaces import Box, Discrete

from tfdist.cluster.processes.resources import free_memory
from tfdist.cluster.source import WorkerSource
from tfdist.cluster.spec import Placement
from tfdist.cluster.task_start import PackedEnv
from tfdist.config.algorithms import BUILT_IN, algorithm_reference
from tfdist.config.names import import_object
from tfdist.config.schema import Config
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces
from tfdist.envs.factories import EnvFactory
from tfdist.live.trainer.source import AgentSource
from tfdist.offline.source import DataSource, with_room_for_data
from tfdist.policy.policy_set import AnyProgram
from tfdist.policy.program import Program
from tfdist.training.scaling_defaults import normalizes_observations, with_scaling
from tfdist.training.sizes import refuse_too_many_processes
from tfdist.training.sources import ExperienceSource

if TYPE_CHECKING:
    from tfdist.algorithms.base import Algorithm
    from tfdist.policy.network import Blueprint


def source_class(config: Config) -> type[ExperienceSource]:
    sources: dict[str, type[ExperienceSource]] = {"workers": WorkerSource, "agents": AgentSource, "data": DataSource}
    return sources[config.source]


def with_training_defaults(config: Config) -> Config:
    config = with_scaling(with_room_for_data(source_class(config).with_training_defaults(config)))
    return config.model_copy(update={"progress": True}) if config.progress is None else config


def pack_envs(config: Config, placement: Placement) -> dict[str, PackedEnv]:
    """The env factories for the chief's own children. Raises now for what would fail in a task later."""
    refuse_too_many_processes(config, placement)
    packed = {}
    for job, factory in EnvFactory.by_job(config).items():
        if placement.is_local(job):
            packed[job] = PackedEnv.of(factory)
        remote = set(placement.tasks(job)) - set(placement.local) or (job == "worker" and job not in packed)
        if remote and factory.to_text() is None:
            raise ConfigError(
                f"env: other hosts make the env by name, which {factory.name} or its env_kwargs do not allow. "
                "Name it as module:callable, with plain data for its arguments."
            )
    return packed


def check_algorithm(config: Config, spaces: Spaces) -> None:
    settings, actions, has_envs = config.algorithm, spaces.action, source_class(config).has_envs
    kinds = {"any"}
    if isinstance(actions.space, Discrete):
        kinds.add("Discrete")
    if all(isinstance(leaf.space, Box) for leaf in actions.leaves):
        kinds.add("Box")
    usable = {name: known for name, (known, _) in BUILT_IN.items() if has_envs or not known.needs_workers}
    suited = ", ".join(name for name, known in usable.items() if known.actions in kinds and not known.is_offline)
    if settings.needs_workers and not has_envs:
        raise ConfigError(f"algorithm: {settings.name} needs workers, not live agents. These suit them: {suited}.")
    if settings.actions not in kinds:
        raise ConfigError(
            f"algorithm: {settings.name} needs {settings.actions} actions, but the env has {actions.space!s:.200}. "
            f"These suit it: {suited}."
        )


def check_program(config: Config, program: AnyProgram) -> None:
    if config.source == "agents" and isinstance(program, Program) and program.state_size:
        raise ConfigError("model: a live agent's policy cannot be recurrent; put the history in the observation")


def build_algorithm(config: Config, blueprint: Blueprint) -> Algorithm:
    settings = config.algorithm
    check_algorithm(config, blueprint.spaces)
    blueprint = dataclasses.replace(
        blueprint, normalize_observations=normalizes_observations(config), free_bytes=free_memory()
    )
    return import_object(algorithm_reference(settings.name))(settings, blueprint)
