"""Whom the chief is waiting for, and for how long it will. A plain state machine."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from tfdist.cluster.control.members import MemberTable
from tfdist.cluster.control.membership import Membership
from tfdist.cluster.control.plan import RunPlan
from tfdist.core.errors import ClusterError

_REMINDER_SECONDS = 15.0
_LAST_WORKERS = "the last workers"  # the run can go on without these


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class Deadlines:
    def __init__(self, plan: RunPlan, members: MemberTable, membership: Membership, log: logging.Logger) -> None:
        self._members, self._membership, self._log = members, membership, log
        self._join_seconds, self._has_shared_envs = plan.config.timeouts.join, bool(plan.config.envs)
        # Only a first start can be reproduced, so only it is worth a long wait for the last worker.
        self._assembly_seconds = plan.config.timeouts.lease if plan.starts else self._join_seconds
        self._waited: dict[str, float] = {}
        self.waiting_for = ""

    def pass_time(
        self,
        seconds: float,
        *,
        needs_spaces: bool = False,
        needs_workers: bool = False,
        has_rounds: bool = False,
        needs_evaluator: bool = False,
        lost_servers: Sequence[str] = (),
    ) -> None:
        """`lost_servers` names the parameter servers, if none of them can be reached."""
        members, absent = self._members, {"ps": lost_servers}
        if (needs_spaces or needs_workers) and not members.present("worker"):
            absent["worker"] = members.awaited("worker") or ["a worker"]
        elif (has_rounds or self._has_shared_envs) and not self._membership.has_assembled():
            awaited = self._membership.awaited_workers()  # making the first envs has its own deadline
            absent[_LAST_WORKERS] = [name for name in awaited if not (needs_spaces and name in members.by_name)]
        if needs_evaluator and not members.present("evaluator"):
            absent["evaluator"] = members.awaited("evaluator") or ["an evaluator"]
        absent = {group: names for group, names in absent.items() if names}
        self._waited = {group: self._waited.get(group, 0.0) + seconds for group in absent}
        for group, names in absent.items():
            self._enforce(group, _listed(names), seconds)
        self.waiting_for = _listed([name for names in absent.values() for name in names])
        if needs_spaces and not self.waiting_for and (making := members.awaited("worker")):
            self.waiting_for = f"the envs of {_listed(making)}"

    def _enforce(self, group: str, names: str, seconds: float) -> None:
        waited, limit = self._waited[group], self._assembly_seconds if group == _LAST_WORKERS else self._join_seconds
        if waited >= limit and group == _LAST_WORKERS:
            self._log.warning(f"going on without {names}, which did not join within {limit:g} s.")
            self._membership.stop_waiting()
        elif waited >= limit:
            self._membership.fail(
                ClusterError(
                    f"the chief waited {limit:g} s for {names}, and gives up. Check that each is running and that "
                    "the hosts can reach each other, or raise timeouts.join."
                )
            )
        elif waited // _REMINDER_SECONDS > (waited - seconds) // _REMINDER_SECONDS:
            self._log.info(f"Waiting for {names}, for up to {limit - waited:.0f} s more.")
