"""Describes the three sources of experience: workers' envs, live agents and stored data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class SourceKind:
    """Describes one place that a run's experience can come from."""

    name: str
    """The name that the run's status gives to this source of experience, such as "workers"."""
    description: str
    """The words for the source in messages, as in "this run learns from stored data"."""
    job: str = ""
    """The cluster job, such as "worker", of the processes that bring the experience. It is empty if none do."""
    has_envs: bool = False
    """True if there are training envs, which can be told to play an episode or to compute a gradient."""
    is_served: bool = False
    """True if the policy serves a live service, which decides in its own time and keeps no recurrent state."""
    default_lag: int | None = None
    """The default of `max_policy_lag` for this source of experience, or None to use the algorithm's default."""
    bottleneck: str
    """The word that the run's status shows as the bottleneck when the learner waits for this source of experience."""
    waiting: str
    """The label, in the run's summary, of the time that the learner spent waiting for experience."""
    lost_steps: str = "About {:,} steps were lost since that checkpoint."
    """The sentence that tells what becomes of the steps after the checkpoint from which a run resumes."""


WORKERS = SourceKind(
    name="workers", description="an env", job="worker", has_envs=True, bottleneck="envs", waiting="waiting for the envs"
)
LIVE_AGENTS = SourceKind(
    name="agents",
    description="live agents",
    job="agent",
    is_served=True,
    default_lag=1000,  # a reward that was left out for being late would teach that slow answers never happen
    bottleneck="agents",
    waiting="waiting for decisions",
    lost_steps="The agents send the {:,} decisions since that checkpoint again.",
)
STORED_DATA = SourceKind(name="data", description="stored data", bottleneck="data", waiting="reading the data")


def learns_from_agents(settings: Mapping[str, Any]) -> bool:
    """Checks whether a run's stored settings are those of a trainer for live agents."""
    return bool(settings.get("action_space")) and settings["algorithm"].get("name") not in ("bc", "iql")
