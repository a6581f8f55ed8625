"""Tells the user when an on-policy trainer drops live decisions for a reason that a setting would mend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_UNSAMPLED_SECONDS = 10.0


class DropWatch:
    """A plain state machine: time is passed in. Each warning is given once."""

    def __init__(self) -> None:
        self._progress = 0
        self._unsampled = 0
        self._unsampled_since: float | None = None
        self._warned_of: set[str] = set()

    def look(self, dropped: Mapping[Any, int], progress: int, deployment: str, now: float) -> str | None:
        """`dropped` counts the decisions by their reason. `progress` rises with each usable one."""
        warnings = {}
        if dropped.get("behind"):
            warnings["behind"] = (
                f"the trainer is slower than its agents, and has dropped {dropped['behind']:,} decisions. It goes on "
                "dropping the oldest, since this algorithm needs recent ones. dqn, sac and crossq drop none."
            )
        if dropped.get("stale"):
            warnings["stale"] = f"{dropped['stale']:,} decisions were dropped as too old; raise max_policy_lag."
        if self._has_had_only_unsampled(dropped.get("unsampled", 0), progress, now) and deployment == "direct":
            warnings["unsampled"] = (
                f"for {_UNSAMPLED_SECONDS:.0f} s no agent has sent an action that the policy sampled, and this "
                "algorithm learns from no other. Set explore=True on the agents, or use dqn or sac."
            )
        for reason in warnings.keys() - self._warned_of:
            self._warned_of.add(reason)
            return warnings[reason]
        return None

    def _has_had_only_unsampled(self, unsampled: int, progress: int, now: float) -> bool:
        """A short spell is usual, since an agent that has just joined sends its fallback's backlog."""
        has_more = unsampled > self._unsampled
        if progress != self._progress:
            self._unsampled_since = None
        elif has_more and self._unsampled_since is None:
            self._unsampled_since = now
        self._progress = progress
        self._unsampled = unsampled
        return has_more and self._unsampled_since is not None and now - self._unsampled_since >= _UNSAMPLED_SECONDS
