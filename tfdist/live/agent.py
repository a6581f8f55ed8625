"""`Agent`: decides in the caller's process, and is trained elsewhere."""

from __future__ import annotations

import inspect
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Space

from tfdist.config.addresses import read_address
from tfdist.config.loading import Source, load_config
from tfdist.config.schema import Config
from tfdist.envs.masks import find_mask
from tfdist.envs.spaces import LARGEST_FLOAT32, Spaces
from tfdist.errors import ConfigError
from tfdist.experience import Nest
from tfdist.live.exchange import Exchange
from tfdist.live.open_decisions import OpenDecision, OpenDecisions
from tfdist.live.serving import Serving, is_sound
from tfdist.wire.client import Client
from tfdist.wire.credentials import Credentials

if TYPE_CHECKING:
    from tfdist.cluster.supervised_tasks import SupervisedTasks


@dataclass(frozen=True, slots=True)
class Decision:
    id: int
    """For `Agent.reward`."""
    action: Nest
    """Nested as its space is: an `int` for a Discrete, and an array for the others."""
    policy_version: int | None
    """None if the fallback decided."""


class Agent:
    """Every method is thread-safe, and none but `close` waits for the network.

        with tfdist.Agent("trainer:2222", observation_space=o, action_space=a, fallback=least_loaded) as agent:
            decision = agent.act(features)
            agent.reward(decision.id, -latency)  # later, from any thread

    `fallback(observation)`, or `fallback(observation, mask)`, decides until there is a policy; without one, a legal
    action is drawn at random. `cache` is a file in which the last good policy outlasts this process. A decision with
    no reward after `reward_timeout` seconds gets `missing_reward`, or if that is None, expires; a stream that is idle
    for that long has ended. Up to `buffer_size` decisions wait to be sent, and past that the oldest is dropped.
    """

    explore: bool
    """Whether to sample, rather than take the best action. It may be changed at any time."""

    def __init__(
        self,
        address: str,
        /,
        *,
        observation_space: Space | Mapping[str, Any],
        action_space: Space | Mapping[str, Any],
        fallback: Callable[..., Nest] | None = None,
        explore: bool = True,
        reward_timeout: float = 60.0,
        missing_reward: float | None = None,
        buffer_size: int = 100_000,
        cache: str | os.PathLike[str] | None = None,
        security: Mapping[str, Any] | None = None,
    ) -> None:
        config = load_config(
            {"observation_space": observation_space, "action_space": action_space, "security": security}
        )
        self._spaces = spaces = Spaces.live(config)
        if not (fallback is None or callable(fallback)):
            raise ConfigError(f"fallback: expected a function of the observation, but got {fallback!r:.100}")
        for name, value in (("reward_timeout", reward_timeout), ("buffer_size", buffer_size)):
            if not (isinstance(value, int | float) and value > 0):
                raise ConfigError(f"{name}: expected a number above 0, but got {value!r}")
        missing_reward = None if missing_reward is None else _reward("missing_reward", missing_reward)
        self.explore, self._fallback, self._fallback_takes_mask = explore, fallback, _takes_mask(fallback)
        self._fallbacks, self._closed, self._pid = 0, False, os.getpid()
        self._trainer: SupervisedTasks | None = None
        first = spaces.frame_specs[0]
        is_one_row = len(spaces.observation.leaves) == 1 and not spaces.observation.leaves[0].path
        self._row_shape = first.shape if is_one_row and len(first.shape) == 1 and first.dtype.kind == "f" else None
        self._no_mask = [np.ones((1, spaces.mask_size), bool)] * spaces.masked
        self._generator, self._lock = np.random.default_rng(), threading.Lock()
        # Ids start at random, so that another agent's is not taken for one of these. They fit a JSON number.
        self._decisions = OpenDecisions(int(buffer_size), reward_timeout, missing_reward, secrets.randbits(52))
        self._serving = Serving(self._generator.spawn(1)[0])
        client = Client(read_address(address), Credentials.of(config.security))
        path = None if cache is None else Path(cache).expanduser().absolute()
        self._exchange = Exchange(client, spaces, self._decisions, self._lock, self._serving, path)

    @classmethod
    def local(cls, config: Source = None, /, **settings: Any) -> Agent:
        """Starts a trainer on this machine, which ends with the agent. It takes `Agent`'s options and `train`'s.

        with tfdist.Agent.local(observation_space=o, action_space=a, algorithm="dqn", directory="runs/lb") as agent:
            ...
        """
        from tfdist.live.trainer import own_address_and_directory, start_trainer
        from tfdist.run.settings import load_run_config
        from tfdist.tasks.chief.setup import check_algorithm

        own = ("fallback", "explore", "reward_timeout", "missing_reward", "buffer_size", "cache")
        options = {name: settings.pop(name) for name in own if name in settings}
        for name in settings.keys() - Config.model_fields.keys():
            if near := get_close_matches(name, own, n=1, cutoff=0.8):
                raise ConfigError(f"keyword: {name}: unknown key; did you mean {near[0]!r}?")
        loaded = load_run_config(config, keywords=settings)
        if loaded.env is not None:
            raise ConfigError("an agent has no env; give observation_space and action_space instead")
        check_algorithm(loaded, Spaces.live(loaded))
        loaded = own_address_and_directory(loaded)
        options.setdefault("cache", Path(str(loaded.directory), "served.zip"))
        options |= {name: getattr(loaded, name) for name in ("observation_space", "action_space", "security")}
        agent = cls((loaded.cluster.chief or ("",))[0], **options)
        try:
            agent._trainer = start_trainer(loaded, agent._exchange.complain)
        except BaseException:
            agent.close()
            raise
        return agent

    def act(self, observation: Nest, *, stream: Hashable = None, mask: Nest = None) -> Decision:
        """The next decision of a `stream` follows this one. With none, the decision stands alone, as in a bandit.

        `mask` is true for each legal action.
        """
        self._refuse_fork()
        frame, served, explore = self._frame(observation, mask), self._serving.current, self.explore
        if served and is_sound((made := served.decide(frame, explore))[0]):
            decisions, source = made
            action, version = [leaf[0] for leaf in decisions.env_actions], source[1]
            entry = OpenDecision(
                frame, decisions.actions, decisions.log_probs[0], source if explore else None, stream, 0
            )
            entry.greedy = not explore
        else:
            chosen, version = self._fall_back(observation, mask, frame), None
            entry = OpenDecision(frame, self._as_sampled(chosen), 0.0, None, stream, 0)
            leaves = self._spaces.action.leaves
            action = [np.array(leaf.pick(chosen), leaf.space.dtype).reshape(leaf.shape) for leaf in leaves]
        plain = self._spaces.action.nest([leaf if leaf.ndim else leaf.item() for leaf in action])
        _check_stream(stream)
        with self._lock:
            if self._closed:
                raise ConfigError("this Agent is closed")
            self._fallbacks += version is None
            entry.time = time.monotonic()
            return Decision(self._decisions.open(entry), plain, version)

    def _refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError("an Agent's thread does not survive a fork; make one in each process, after the fork")

    def _frame(self, observation: Nest, mask: Nest, final: bool = False) -> list[np.ndarray]:
        """A checked copy, as a batch of one."""
        if mask is None and type(observation) is np.ndarray and observation.shape == self._row_shape:  # noqa: SIM102
            if observation.dtype.kind == "f" and math.hypot(*observation.tolist()) < LARGEST_FLOAT32:
                return [observation.astype(np.float32)[None], *self._no_mask]
        if mask is not None and not self._spaces.masked:
            raise ConfigError("mask: only Discrete and MultiDiscrete actions can be masked")
        try:
            mask = find_mask(observation, None, None) if mask is None else mask
            return [array[None] for array in self._spaces.frame(observation, mask, final)]
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def _fall_back(self, observation: Nest, mask: Nest, frame: list[np.ndarray]) -> Nest:
        if self._fallback:
            return self._fallback(observation, mask=mask) if self._fallback_takes_mask else self._fallback(observation)
        with self._lock:
            drawn = self._spaces.random_action(frame[-1][0] if self._spaces.masked else None, self._generator)
        return self._spaces.action.nest([array[()] for array in drawn])

    def _as_sampled(self, action: Nest) -> list[np.ndarray]:
        try:
            return [array[None] for array in self._spaces.as_sampled(action)]
        except ValueError as error:
            raise ConfigError(f"fallback: it returned an action that does not fit: {error}") from None

    def reward(self, id: int, value: float, /) -> bool:
        """Says how a decision went. False if it has had its reward already, or has expired or been dropped."""
        self._refuse_fork()
        value = _reward("reward", value)
        with self._lock:
            if not (isinstance(id, int | np.integer) and self._decisions.issued(id)):
                raise ConfigError(
                    f"{id!r:.100} is not the id of one of this agent's decisions. Pass decision.id, an int, to the "
                    "agent that decided; one from before a restart cannot be rewarded."
                )
            return self._decisions.reward(id, value, time.monotonic())

    def end_episode(self, stream: Hashable, observation: Nest = None, *, truncated: bool = False) -> None:
        """Ends a stream's episode. One that is only `truncated` could have gone on, from its final `observation`."""
        self._refuse_fork()
        if truncated and observation is None:
            raise ConfigError("a truncated episode is valued from its final observation, so pass that too")
        frame = None if observation is None else self._frame(observation, None, final=True)
        _check_stream(stream)
        with self._lock:
            self._decisions.end_episode(stream, frame, not truncated)

    def stats(self) -> dict[str, Any]:
        """How stale the policy is, what is waiting, and what became of each decision. See docs/live-agent.md."""
        self._refuse_fork()
        exchange, served, now = self._exchange, self._serving.current, time.monotonic()
        version, newest = served.snapshot.version if served else None, exchange.newest_version
        with self._lock:
            decisions = self._decisions
            decisions.expire(now)
            return {
                "connected": exchange.connected,
                "error": exchange.error,
                "policy_version": version,
                "pinned": exchange.pinned,
                "versions_behind": None if version is None or newest is None else max(newest - version, 0),
                "policy_age_seconds": served and now - self._serving.swapped_at,
                "fallback_decisions": self._fallbacks,
                "open": len(decisions.held) - len(decisions.ready),
                "backlog": len(decisions.ready) + len(exchange.packet),
                **vars(decisions.counts),
            }

    def close(self) -> None:
        """Sends the rewarded decisions, for up to 10 s, and stops the trainer if this agent started it.

        Leaving the `with` block does this.
        """
        if os.getpid() != self._pid:
            return
        with self._lock:
            was_closed, self._closed = self._closed, True
        if not was_closed:
            self._exchange.close()
            if self._trainer:
                self._trainer.close()

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _reward(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes) and abs(number := float(value)) < LARGEST_FLOAT32:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{name}: expected a finite number, but got {value!r:.100}")


def _check_stream(stream: object) -> None:
    try:
        hash(stream)
    except TypeError:
        raise ConfigError(f"stream: expected a name or a number, but got {stream!r:.100}") from None


def _takes_mask(fallback: Callable[..., Nest] | None) -> bool:
    try:
        return fallback is not None and "mask" in inspect.signature(fallback).parameters
    except (TypeError, ValueError):
        return False
