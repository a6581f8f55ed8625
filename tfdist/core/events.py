"""The events that a run sends to the user's callbacks, and the handle by which a callback controls the run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, SupportsFloat

if TYPE_CHECKING:
    from tfdist.policy.policy import Policy


class RunHandle(Protocol):
    """Lets the user's code change the envs of a running run, and add to its metrics."""

    @property
    def env_state(self) -> Mapping[str, Any]:
        """A read-only mapping of the env attributes that `set_env` has set, including those set before a resume."""

    def set_env(self, /, **attributes: Any) -> None:
        """Sets attributes or properties of each training env to plain data, before its next unroll.

            update.run.set_env(level=3)

        They are checkpointed, and reach workers that join or restart later. Evaluation envs are left alone.
        """

    def log(self, /, **numbers: SupportsFloat) -> None:
        """Writes the numbers into the next row of metrics.jsonl, and into TensorBoard."""


class Event:
    """The base class of the objects that a callback receives."""

    __slots__ = ("_run",)  # a slot is no dataclass field, and is not in `vars`

    @property
    def run(self) -> RunHandle | None:
        """The handle of the run that sent this event, or None once that run has ended."""
        run = getattr(self, "_run", None)
        return run if run and run.is_open else None

    def __getstate__(self) -> dict[str, Any]:
        return {key: dict(value) if type(value) is MappingProxyType else value for key, value in vars(self).items()}


def attach_run(event: Event, run: RunHandle) -> None:
    """Links an event to the run that sends it, so that `event.run` returns `run` until that run is closed."""
    object.__setattr__(event, "_run", run)


class Match(NamedTuple):
    """The result of an episode against an opponent."""

    side: str
    opponent: str
    outcome: int
    """1 if the learning policy won, 0 for a draw, and -1 if it lost."""


@dataclass(frozen=True)
class Episode(Event):
    """The return and the length of an episode that has ended."""

    total_reward: float
    """The sum of the episode's rewards. With several agents, this is the mean over the agents that learn."""
    length: int
    env_index: int
    info: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The numbers in the `info` of the episode's last step. Nested keys are joined by a slash."""
    policy_returns: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The mean return of each policy's agents, by the policy's name. It is empty for an env with one agent."""
    match: Match | None = field(default=None, repr=False)
    """The result against an opponent, if the episode had one. This field is for tfdist's own use."""


@dataclass(frozen=True, kw_only=True)
class Update(Event):
    """The event that a run sends each time it has published a new version of the policy."""

    steps: int
    episodes: int
    policy_version: int
    metrics: Mapping[str, float]
    """The training metrics of this update alone, by name, as a row of metrics.jsonl would hold them."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(Event):
    """The score of one version of the policy, on episodes with fixed seeds, or with new seeds for the final policy."""

    steps: int
    training_episodes: int
    policy_version: int
    episodes: int
    mean_return: float
    std_return: float
    standard_error: float | None = None
    """The standard error of `mean_return`, or None if there was only one episode."""
    baseline_return: float | None = None
    """The mean return of the run's `baseline` on the same episodes. A slow env's final score has the fixed ones'."""
    mean_length: float
    capped_episodes: int
    """The number of episodes that did not end, and were cut off."""
    crashed_episodes: int = 0
    """The number of further episodes that have no return because their simulator died. They count as failures."""
    deterministic: bool = True
    """True if the policy took its likeliest actions, and false if it sampled them."""
    returns: tuple[float, ...]
    info: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The mean of each number in `Episode.info`, over the episodes that have it."""
    success_rate: float | None = None
    """The mean of `info["is_success"]` over all episodes, crashed ones too, or None if the env has no such key."""
    policy_returns: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The mean return of each policy's agents, by the policy's name. It is empty for an env with one agent."""
    win_rate: float | None = None
    """The share of games won against opponents. With several sides or opponents, `info` holds a rate for each."""
    draw_rate: float | None = None
    loss_rate: float | None = None
    policy: Policy = field(repr=False)
    policies: Mapping[str, Policy] = field(default_factory=dict, repr=False, hash=False)


@dataclass(frozen=True, kw_only=True)
class Saved(Event):
    """The event that a run sends each time it has written a checkpoint."""

    path: Path
    steps: int
    policy_version: int


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a finished run. The counts cover the whole run, also the part before any resume."""

    directory: Path | None
    steps: int
    episodes: int
    updates: int
    policy_version: int
    steps_per_second: float | None
    """The env steps sampled per second, from the first update after starting or resuming. It is None if none were."""
    worker_restarts: int
    weights_sha256: str
    evaluation: Evaluation | None = field(repr=False)
    """The score of the final policy, or None if evaluation is off."""
    policy: Policy = field(repr=False)
    """The trained policy. Using it raises if the run trained several, or if a live agent's fallback still acts."""
    policies: Mapping[str, Policy] = field(default_factory=dict, repr=False, hash=False)


class Callback:
    """Receives a run's events. Override any method, and return True from it to stop the run.

        class StopWhenSolved(tfdist.Callback):
            def on_evaluation(self, evaluation):
                return evaluation.mean_return >= 475

    The methods run on the chief, in the thread that trains.
    """

    def on_update(self, update: Update) -> bool | None: ...

    def on_episode(self, episode: Episode) -> bool | None: ...

    def on_evaluation(self, evaluation: Evaluation) -> bool | None: ...

    def on_checkpoint(self, checkpoint: Saved) -> bool | None: ...

    def on_end(self, result: Result) -> None: ...
