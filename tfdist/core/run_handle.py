"""How the user's code reaches into a run that is going."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol, SupportsFloat


class RunHandle(Protocol):
    @property
    def env_state(self) -> Mapping[str, Any]:
        """What `set_env` has set, also before a resume. It is read-only."""

    def set_env(self, /, **attributes: Any) -> None:
        """Sets attributes or properties of each training env to plain data, before its next unroll.

            update.run.set_env(level=3)

        They are checkpointed, and reach workers that join or restart later. Evaluation envs are left alone.
        """

    def log(self, /, **numbers: SupportsFloat) -> None:
        """Writes the numbers into the next row of metrics.jsonl, and into TensorBoard."""


class OpenRun(RunHandle, Protocol):
    @property
    def is_open(self) -> bool: ...


class Event:
    """What a callback is given. Its `run` is kept in a slot, so it is no dataclass field, and is not in `vars`."""

    __slots__ = ("_run",)
    _run: OpenRun

    @property
    def run(self) -> RunHandle | None:
        """The run that is telling of this event. None outside a run."""
        run = getattr(self, "_run", None)
        return run if run and run.is_open else None

    def __getstate__(self) -> dict[str, Any]:
        return {key: dict(value) if type(value) is MappingProxyType else value for key, value in vars(self).items()}


def attach_run(event: Event, run: OpenRun) -> None:
    object.__setattr__(event, "_run", run)
