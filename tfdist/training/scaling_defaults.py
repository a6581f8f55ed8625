"""Decides whether a run scales its observations and rewards, where its settings leave that open."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from tfdist.config.algorithms import OnlineReplaySettings
from tfdist.config.schema import Config
from tfdist.config.sections import normalizes_observations
from tfdist.core.errors import ConfigError
from tfdist.core.snapshot import Snapshot
from tfdist.store.checkpoints import Checkpoint
from tfdist.store.finding import find_policy
from tfdist.store.migrations import migrate_settings


def has_normalizer(snapshot: Snapshot) -> bool:
    return any("normalizer_" in name for name in snapshot.names)


def with_scaling(config: Config) -> Config:
    """Fills in what a warm start's weights need, or else what suits the model, so that the run stores it."""
    algorithm = config.algorithm
    update = _of_warm_start(config)
    if algorithm.normalize_observations is None and not config.policies:  # each of those may have its own model
        update.setdefault("normalize_observations", normalizes_observations(None, config.model))
    return config.model_copy(update={"algorithm": algorithm.model_copy(update=update)}) if update else config


def _of_warm_start(config: Config) -> dict[str, Any]:
    source, algorithm = None, config.algorithm
    with contextlib.suppress(ConfigError):  # the run says what is wrong with it, unless it resumes and needs none
        source = find_policy(config.warm_start, "latest", lambda _: None) if config.warm_start else None
    if source is None:
        return {}
    stored = migrate_settings(source.about.get("settings") or {}).get("algorithm") or {}
    if stored.get("name") in ("bc", "iql") and not algorithm.is_offline:  # its network is imitated, and not loaded
        return {}
    update = {}
    if algorithm.normalize_observations is None and not _leaves_it_to_each_policy(source, stored):
        update["normalize_observations"] = _normalized(source, stored)
    is_open = isinstance(algorithm, OnlineReplaySettings) and "normalize_rewards" not in algorithm.model_fields_set
    if is_open and stored.get("name", algorithm.name) == algorithm.name:  # its critics have learned in that scale
        update["normalize_rewards"] = stored.get("normalize_rewards", False)
    return update


def _leaves_it_to_each_policy(source: Checkpoint, stored: Mapping[str, Any]) -> bool:
    return bool((source.about.get("settings") or {}).get("policies")) and stored.get("normalize_observations") is None


def _normalized(source: Checkpoint, stored: Mapping[str, Any]) -> bool:
    """The setting may have been true with nothing to normalise. A `Chief` of 0.2 stored it, and did not use it."""
    is_own_loop = source.about.get("identity", {}).get("algorithm") != stored.get("name")
    return has_normalizer(source.snapshot) or (bool(stored.get("normalize_observations")) and not is_own_loop)
