"""Prepares a run from its config: fills in defaults, picks its source of data, and starts its cluster."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.cluster.control.cluster import Cluster, GrpcCluster
from tfdist.cluster.control.in_process import InProcessCluster
from tfdist.cluster.launch.role import about_unused_tf_config
from tfdist.cluster.sizes import refuse_too_many_processes
from tfdist.cluster.source import Source
from tfdist.cluster.spec import Placement, spare_workers, with_default_envs
from tfdist.cluster.task_start import PackedEnv
from tfdist.cluster.worker_source import WorkerSource
from tfdist.config.algorithms import OnlineReplaySettings, with_dqn_defaults
from tfdist.config.policies import with_whole_algorithms
from tfdist.config.schema import Config
from tfdist.config.sections import normalizes_observations
from tfdist.config.sources import LIVE_AGENTS, STORED_DATA, WORKERS, SourceKind
from tfdist.config.unused import unused_settings
from tfdist.core.errors import ConfigError, Warn, one_line
from tfdist.core.snapshot import has_normalizer
from tfdist.envs.factories import EnvFactory
from tfdist.live.trainer.source import AgentSource
from tfdist.offline.source import DataSource, with_room_for_data
from tfdist.policy.program import Programs
from tfdist.store.checkpoints import newest_first
from tfdist.store.directory import RunDirectory
from tfdist.store.finding import find_policy
from tfdist.store.migrations import asked_to_normalize

SOURCES: Mapping[SourceKind, type[Source]] = {WORKERS: WorkerSource, LIVE_AGENTS: AgentSource, STORED_DATA: DataSource}


def with_training_defaults(config: Config) -> Config:
    """Returns the config with the defaults that `train` computes, such as the number of envs, filled in."""
    config = _with_scaling(with_room_for_data(_with_source_defaults(with_env_count(config))))
    config = with_whole_algorithms(config, _with_source_defaults)
    return config.model_copy(update={"progress": True}) if config.progress is None else config


def _with_source_defaults(config: Config) -> Config:
    """Fills in the defaults that follow from where the experience comes from, such as the algorithm's exploration."""
    config = SOURCES[config.source].with_defaults(config)
    is_live = config.source is LIVE_AGENTS
    algorithm = with_dqn_defaults(config.algorithm, is_live=is_live, chooses_items=bool(config.choose))
    return config.model_copy(update={"algorithm": algorithm})


def with_env_count(config: Config) -> Config:
    """Fills in the default of `envs` for a new run. A run that resumes keeps the count that it has stored."""
    is_resumed = config.directory and newest_first(config.directory / "checkpoints")
    return config if is_resumed else with_default_envs(config)


def _with_scaling(config: Config) -> Config:
    """Fills in whether observations and rewards are scaled, to suit a warm start's weights or else the model."""
    algorithm = config.algorithm
    update = _scaling_of_warm_start(config)
    if algorithm.normalize_observations is None and not config.policies:  # each of those may have its own model
        update.setdefault("normalize_observations", normalizes_observations(None, config.model))
    return config.model_copy(update={"algorithm": algorithm.model_copy(update=update)}) if update else config


def _scaling_of_warm_start(config: Config) -> dict[str, Any]:
    source = None
    path = None if config.imitates_baseline else config.warm_start
    with contextlib.suppress(ConfigError):  # the run says what is wrong with it, unless it resumes and needs none
        source = find_policy(path, "latest", lambda _: None) if path else None
    if source is None:
        return {}
    algorithm = config.algorithm
    settings = source.about.get("settings") or {}
    stored = settings.get("algorithm") or {}
    if stored.get("name") in ("bc", "iql") and not algorithm.is_offline:  # its network is imitated, and not loaded
        return {}
    update = {}
    was_left_to_each_policy = settings.get("policies") and stored.get("normalize_observations") is None
    if algorithm.normalize_observations is None and not was_left_to_each_policy:
        update["normalize_observations"] = has_normalizer(source.snapshot) or asked_to_normalize(source.about)
    is_open = isinstance(algorithm, OnlineReplaySettings) and "normalize_rewards" not in algorithm.model_fields_set
    if is_open and stored.get("name", algorithm.name) == algorithm.name:  # its critics have learned in that scale
        update["normalize_rewards"] = stored.get("normalize_rewards", False)
    return update


def as_placed(config: Config, placement: Placement, directory: RunDirectory | None) -> Config:
    """Returns the config as the run stores it, with the values that were worked out for this machine filled in."""
    update: dict[str, object] = {"max_policy_lag": config.policy_lag, "sweep": None}
    if directory:
        update["directory"] = directory.shown
    return config.model_copy(update={**update, **counts_of(config, placement)})


def counts_of(config: Config, placement: Placement) -> dict[str, int]:
    """Returns the settings `workers` and `envs_per_worker` as a placement has them, where they apply."""
    counts = {} if config.envs else {"envs_per_worker": placement.envs_per_worker}
    if config.cluster.worker is None and placement.tasks("worker") and not placement.is_in_process:
        counts["workers"] = len(placement.tasks("worker"))
    return counts


def warn_of_settings(given: Config, placement: Placement, own_loop: bool, warn: Warn) -> None:
    """Warns of each setting that a run will not use, and of workers that will have nothing to do."""
    for warning in unused_settings(given, own_loop):
        warn(warning)
    if unused := about_unused_tf_config(os.environ.get("TF_CONFIG"), given.cluster):
        warn(unused)
    knows_batches = given.envs or not own_loop
    if knows_batches and (spare := spare_workers(given, placement.planned_workers * given.source.has_envs)):
        warn(spare)


def pack_envs(config: Config, placement: Placement) -> dict[str, PackedEnv]:
    """Returns the env factories for the tasks that the chief starts, by job. Raises if a task could not use one."""
    refuse_too_many_processes(config, placement)
    packed = {}
    for job, factory in EnvFactory.by_job(config).items():
        if placement.is_in_process:
            factory.resolved()
            continue
        if placement.is_local(job):
            packed[job] = PackedEnv.of(factory)
        remote = set(placement.tasks(job)) - set(placement.local) or (job == "worker" and job not in packed)
        if remote and EnvFactory("", baseline=factory.baseline).to_text() is None:
            raise ConfigError("baseline: an evaluator on another host imports it by name; give it as module:function")
        if remote and factory.to_text() is None:
            raise ConfigError(
                f"env: other hosts make the env by name, which {one_line(factory.name)} or its env_kwargs do not "
                "allow. Name it as module:callable, with plain data for its arguments."
            )
    return packed


def start_cluster(
    config: Config,
    placement: Placement,
    envs: Mapping[str, PackedEnv],
    cluster_id: str,
    log: logging.Logger,
    logs: Path | None,
    is_for_many_runs: bool = False,
) -> Cluster:
    """Starts the tasks of `placement`. They print into files in the folder `logs`, if there is one."""
    if placement.is_in_process:
        return InProcessCluster()
    return GrpcCluster(config, placement, cluster_id, envs, log, logs, is_for_many_runs)


def check_programs(config: Config, programs: Programs) -> None:
    if config.source.is_served and any(program.state_size for program in programs.by_policy.values()):
        raise ConfigError("model: a live agent's policy cannot be recurrent; put the history in the observation")


def describe_tasks(config: Config, placement: Placement, address: str) -> str:
    """Returns the part of a run's first log line that gives its counts of workers and envs, and its address."""
    workers = placement.tasks("worker")
    envs = placement.training_envs
    envs_text = f"{envs} env{'s' * (envs != 1)}"
    if placement.is_in_process:
        return f": {envs_text} in this process" if envs else ", in this process"
    if placement.is_usual:  # a later line gives the layout
        return f": {envs_text}, chief at {address}"
    if workers:
        return f": {len(workers)} worker{'s' * (len(workers) != 1)} with {envs_text} in all, chief at {address}"
    return f"{': workers may join' * config.source.has_envs}, chief at {address}"
