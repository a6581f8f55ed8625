"""Whom the chief is waiting for, and for how long it will. A plain state machine."""

from __future__ import annotations

from collections.abc import Sequence

from tfdist.config.schema import TimeoutSettings
from tfdist.errors import ClusterError
from tfdist.run.console import Console
from tfdist.tasks.membership import Membership

_SAY_SECONDS = 15.0


def listing(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class Patience:
    def __init__(self, membership: Membership, timeouts: TimeoutSettings, resumed: bool, console: Console) -> None:
        self._membership, self._timeouts, self._console = membership, timeouts, console
        # Only a first start can be reproduced, so only it is worth a long wait for the last worker.
        self._assembly_seconds = timeouts.lease if resumed else timeouts.join
        self._waited: dict[str, float] = {}
        self.waiting_for = ""

    def pass_time(self, seconds: float, *, starting: bool, lost_servers: Sequence[str]) -> None:
        """`lost_servers` names the parameter servers, if none of them can be reached."""
        roster, dispatch = self._membership.roster, self._membership.dispatch
        absent: dict[str, Sequence[str]] = {"ps": lost_servers}
        if (starting or dispatch.needs_workers) and not roster.present("worker"):
            absent["worker"] = roster.awaited("worker") or ["a worker"]
        elif dispatch.round and not dispatch.assembled:
            absent["assembly"] = roster.awaited("worker")
        if dispatch.evaluations and not roster.present("evaluator"):
            absent["evaluator"] = roster.awaited("evaluator") or ["an evaluator"]
        absent = {job: names for job, names in absent.items() if names}
        self._waited = {job: self._waited.get(job, 0.0) + seconds for job in absent}
        for job, names in absent.items():
            self._judge(job, listing(names), self._waited[job], seconds)
        making = roster.awaited("worker") if starting else []
        self.waiting_for = listing([name for names in absent.values() for name in names])
        if making and not self.waiting_for:
            self.waiting_for = f"the envs of {listing(making)}"

    def _judge(self, job: str, names: str, waited: float, seconds: float) -> None:
        limit = self._assembly_seconds if job == "assembly" else self._timeouts.join
        if waited >= limit and job == "assembly":
            self._console.warn(f"going on without {names}, which did not join within {limit:g} s.")
            self._membership.dispatch.assembled = True
        elif waited >= limit:
            self._membership.fail(
                ClusterError(
                    f"the chief waited {limit:g} s for {names}, and gives up. Check that each is running and that "
                    "the hosts can reach each other, or raise timeouts.join."
                )
            )
        elif waited // _SAY_SECONDS > (waited - seconds) // _SAY_SECONDS:
            self._console.note(f"Waiting for {names}, for up to {limit - waited:.0f} s more.")
