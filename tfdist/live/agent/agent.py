"""The live `Agent` makes decisions inside a service, while a trainer elsewhere improves its policy."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Space

from tfdist.cluster.wire.credentials import Credentials
from tfdist.config.loading import Source, load_config
from tfdist.config.schema import Config
from tfdist.config.values import read_address
from tfdist.core.encoding import TableRow, has_encoding, with_names, with_positions
from tfdist.core.errors import ClusterError, ConfigError
from tfdist.core.experience import Nest
from tfdist.core.sets import SetRules
from tfdist.core.spaces import LARGEST_FLOAT32, Spaces
from tfdist.envs.info import find_mask
from tfdist.live.agent import forks
from tfdist.live.agent.deciders import (
    Deciders,
    Fallback,
    LoadedPolicy,
    PolicyCache,
    hide_literts_first_message,
    is_sound,
    withdraw_unless_gated,
)
from tfdist.live.agent.exchange import Exchange, SharedState
from tfdist.live.agent.forwarder import Forwarder
from tfdist.live.agent.journal import float64_leaves, with_exact_leaves
from tfdist.live.agent.open_decisions import POSSIBLE_IDS, OpenDecision, OpenDecisions, random_first_id
from tfdist.live.agent.options import read_buffering, read_path, read_reward, read_switch
from tfdist.live.agent.problems import Problems
from tfdist.live.agent.record import Record
from tfdist.live.gate.messages import LEARNER

if TYPE_CHECKING:
    from tfdist.live.agent.local_trainer import LocalTrainer

_LONGEST_WAIT_SECONDS = 600.0


@dataclass(frozen=True, slots=True)
class Decision:
    """An action that `Agent.act` has chosen, and the id to pass to `Agent.reward` when its reward is known."""

    id: int
    """The number to pass to `Agent.reward`, of any agent of the run. It is exact as a JavaScript number."""
    action: Nest
    """The chosen action, nested as its space is: an `int` for a Discrete, a name for named choices, or an array."""
    policy_version: int | None
    """The version of the policy that chose the action, or None if the fallback rule or a random draw chose it."""
    probability: float | None = None
    """The probability with which the action was chosen, or for a Box its density. The value is None if your fallback
    function chose the action, or if a Box action was not sampled.
    """


class Agent:
    """Makes decisions inside a service, and sends their rewards to the trainer at `address`, which improves its policy.

    Every method is thread-safe, and works after a fork. Unless `wait` is set, only `close` waits for the network.

        with tfdist.Agent("trainer:2222", observation_space=o, action_space=a, fallback=least_loaded) as agent:
            decision = agent.act(features)
            agent.reward(decision.id, -latency)  # later, from any thread

    `fallback(observation)`, or `fallback(observation, mask)`, decides until a policy has been shown to be better,
    unless the trainer's deployment is `direct`. Without one, a legal action is drawn at random until there is a policy.
    `cache` is a file that keeps the last good policy for the next start. If the observation has a `Sequence`, give the
    same `choose` and `max_items` as the trainer has.

    A reward counts up to ten times `reward_timeout` seconds late. After that the decision gets `missing_reward` or, if
    that is None, the worst recent reward, and at most 0. An episode that is idle for `reward_timeout` is truncated.
    Up to `buffer_size` decisions wait to be sent, and past that the oldest is dropped.

    `record` is a folder that gets each decision as Parquet. The decisions that wait for a reward or for the trainer
    are kept there too, for the next start. If `record_bytes` is set, the oldest files are deleted past about that size.
    """

    explore: bool
    """If True, the newest policy samples its actions instead of taking the best one. It can be changed at any time."""
    wait: bool
    """If True, `act` waits for the trainer to keep up, as a simulator can. It can be changed at any time."""

    def __init__(
        self,
        address: str,
        /,
        *,
        observation_space: Space | Mapping[str, Any],
        action_space: Space | Mapping[str, Any],
        choose: str | None = None,
        max_items: int | None = None,
        fallback: Callable[..., Nest] | None = None,
        explore: bool = True,
        wait: bool = False,
        reward_timeout: float = 60.0,
        missing_reward: float | None = None,
        buffer_size: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        security: Mapping[str, Any] | None = None,
        record: str | os.PathLike[str] | None = None,
        record_bytes: int | None = None,
    ) -> None:
        settings = {"observation_space": observation_space, "action_space": action_space, "security": security}
        config = load_config({**settings, "choose": choose, "max_items": max_items})
        sets = SetRules.of(config)
        self._spaces = spaces = Spaces.live(config.observation_space, config.action_space, sets)
        sets.require_effect([spaces.observation.space])
        self._buffering = read_buffering(spaces, reward_timeout, missing_reward, buffer_size, record, record_bytes)
        self._cache_path = read_path("cache", "file", cache)
        self._address = read_address(address)
        self._credentials = Credentials.of(config.security)
        self.explore = read_switch("explore", explore)
        self.wait = read_switch("wait", wait)
        self._has_names = has_encoding(spaces.action.space)
        self._table_row = TableRow(row.features) if isinstance(row := spaces.observation.space, TableRow) else None
        has_named_rule = self._has_names and callable(fallback)
        self._rule = _giving_positions(fallback, spaces.action.space) if fallback and has_named_rule else fallback
        self._closed = False
        self._probability_of_the_best = None if spaces.action.has_box else 1.0
        self._trainer: LocalTrainer | None = None
        first = spaces.frame_specs[0]
        is_one_row = len(spaces.observation.leaves) == 1 and not spaces.observation.leaves[0].path
        self._row_shape = first.shape if is_one_row and len(first.shape) == 1 and first.dtype.kind == "f" else None
        self._no_mask = [np.ones((1, spaces.mask_size), bool)] * spaces.masked
        self._exact_features = float64_leaves(spaces.observation) if record else []
        self._exact_actions = float64_leaves(spaces.action) if record else []
        hide_literts_first_message()
        self._start(None)
        atexit.register(self.close)

    def _start(self, inherited: Deciders | None) -> None:
        """Makes all that belongs to one process. After a fork, `inherited` holds the parent's policies."""
        spaces = self._spaces
        buffering = self._buffering
        self._fallback = Fallback(self._rule, spaces, np.random.default_rng())
        self._fallbacks = 0
        self._lock = lock = threading.Lock()
        self._problems = problems = Problems()
        self._decisions = decisions = OpenDecisions(
            buffering.buffer_size, buffering.reward_timeout, buffering.missing_reward, random_first_id()
        )
        self._forwarder = forwarder = Forwarder(spaces, decisions)
        may_use_tensorflow = not (inherited and forks.has_parents_tensorflow)
        self._deciders = deciders = Deciders(spaces, np.random.default_rng(), lock, may_use_tensorflow)
        cache = PolicyCache(self._cache_path, deciders, problems)
        cache.serve(has_fallback=self._rule is not None)
        if inherited:
            with problems.reporting():
                deciders.serve_as(inherited)
        self._record = Record(buffering, spaces, decisions, forwarder, lock, problems) if buffering.record else None
        try:
            self._connect(SharedState(spaces, decisions, forwarder, deciders, lock, problems), cache)
        except BaseException:
            self._close_record()
            raise
        self._pid = os.getpid()

    def _connect(self, state: SharedState, cache: PolicyCache) -> None:
        client = forks.ForkSafeClient(self._address, self._credentials)
        self._exchange = Exchange(client, state, cache, self._record, self._rule is not None, waits=self.wait)

    def _disconnect(self) -> None:
        self._exchange.close()
        self._close_record()

    def _close_record(self) -> None:
        if self._record:
            self._record.close()

    def _start_if_forked(self) -> None:
        """Gives a forked child an agent of its own at its first call. The parent's decisions stay with the parent."""
        if os.getpid() == self._pid or self._closed:
            return
        with forks.restarting:
            if os.getpid() != self._pid:
                forks.require_fork_support()
                self._spaces.action.space.seed()  # or all the children would draw the same random actions
                self._start(self._deciders)
                if self._trainer:
                    self._trainer.start_after_fork(self._problems.report)

    @classmethod
    def local(cls, config: Source = None, /, **settings: Any) -> Agent:
        """Returns an agent for a trainer on this machine, which runs while any agent of its `directory` is open.

        with tfdist.Agent.local(observation_space=o, action_space=a, fallback=rule, directory="runs/lb") as agent:
            ...

        The keywords are the options of `Agent` and the settings of `train`. Given the same `directory` again, the
        trainer resumes, and the agent serves the last good policy at once.
        """
        options = {name: settings.pop(name) for name in OPTION_NAMES if name in settings}
        for name in settings.keys() - Config.model_fields.keys():
            if near := get_close_matches(name, OPTION_NAMES, n=1, cutoff=0.8):
                raise ConfigError(f"keyword: {name}: unknown key; did you mean {near[0]!r}?")
        return open_with_trainer(config, [], settings, options, Agent)

    def act(self, observation: Nest, *, stream: Hashable = None, mask: Nest = None) -> Decision:
        """Chooses an action for an observation, in this process and with no call to the trainer.

            decision = agent.act(features, stream="frontend-1", mask=healthy)

        Decisions with the same `stream` form an episode, in which later rewards count for earlier decisions. A decision
        with no stream is a one-step episode, as in a bandit. `mask` is true for each legal action.
        """
        self._start_if_forked()
        if self._record:
            self._record.make_way()
        frame = self._frame(observation, mask)
        self._exchange.waits = self.wait
        if self.wait:
            self._wait_for_trainer()
        clock = time.time()
        decisions = self._decisions
        _check_stream(stream)
        with self._lock:
            earlier = decisions.latest.get(stream)
            served, decider, streak = self._deciders.assign(earlier.streak if earlier else None, clock, stream)
        try:
            entry, action = self._decide(served, decider == LEARNER, frame, observation, mask)
        except BaseException:
            with self._lock:
                if streak:
                    streak.settle(None)
            raise
        offered = served.offered_in(frame) if served and streak and streak.is_on_trial else None
        entry.stream = stream
        entry.streak = streak
        entry.decider = decider
        entry.clock = clock
        if self._exact_features:
            entry.frame = with_exact_leaves(frame, observation, self._spaces.observation, self._exact_features)
        plain = self._spaces.action.nest([leaf if leaf.ndim else leaf.item() for leaf in action])
        if self._has_names:
            plain = with_names(self._spaces.action.space, plain)
        with self._lock:
            if self._closed:
                raise ConfigError("this Agent is closed")
            if streak and offered:
                streak.note_offer(offered)
            self._fallbacks += entry.version is None
            entry.time = time.monotonic()
            return Decision(decisions.open(entry), plain, entry.version, entry.probability)

    def _wait_for_trainer(self) -> None:
        """Waits until the trainer has sent its policy, and has room for more decisions. Raises if it never will."""
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while not (self._exchange.has_room() or self._closed):
            failure = self._exchange.refusal or (self._trainer and self._trainer.failure)
            if not failure and time.monotonic() > deadline:
                failure = f"the trainer at {self._address} has taken no decision for {_LONGEST_WAIT_SECONDS:g} s"
            if failure:
                raise ClusterError(f"{failure}. To decide without it, turn `wait` off.")
            time.sleep(0.001)

    def _decide(
        self, served: LoadedPolicy | None, is_learner: bool, frame: list[np.ndarray], observation: Nest, mask: Nest
    ) -> tuple[OpenDecision, list[np.ndarray]]:
        """Chooses an action by the `served` policy, or else the fallback. Returns the decision and its arrays."""
        explore = self.explore and is_learner
        if served and (covered := served.covered_part(frame)):
            # The policy is kept off untried choices, so those get the traffic that the user's own rule gives them.
            by_rule = self._decide_by_fallback(frame, observation, mask)
            allowed = covered[-1][0]
            picks_untried = self._rule and not self._spaces.allows(allowed, [leaf[0] for leaf in by_rule[0].action])
            if picks_untried or not self._spaces.allows_some_action(allowed):
                return by_rule
        if not (served and is_sound((made := served.decide(covered or frame, explore))[0])):
            return self._decide_by_fallback(frame, observation, mask)
        chosen, source = made
        entry = OpenDecision(frame, chosen.actions, float(chosen.log_probs[0]), source if explore else None, None, 0)
        entry.version = source[1]
        entry.explored = explore
        entry.greedy = is_learner and not explore
        entry.probability = math.exp(min(entry.log_prob, 700)) if explore else self._probability_of_the_best
        return entry, [leaf[0] for leaf in chosen.env_actions]

    def _decide_by_fallback(
        self, frame: list[np.ndarray], observation: Nest, mask: Nest
    ) -> tuple[OpenDecision, list[np.ndarray]]:
        action, sampled, probability = self._fallback.decide(observation, mask, frame)
        if self._exact_actions:
            layout = self._spaces.action
            sampled = with_exact_leaves(sampled, layout.nest(action), layout, self._exact_actions)
        entry = OpenDecision(frame, sampled, 0.0, None, None, 0)
        entry.probability = probability
        entry.explored = probability is not None
        return entry, action

    def _frame(self, observation: Nest, mask: Nest, final: bool = False) -> list[np.ndarray]:
        """Validates an observation and its action mask, and returns copies of their arrays as a batch of one."""
        if mask is None and type(observation) is np.ndarray and observation.shape == self._row_shape:  # noqa: SIM102
            if observation.dtype.kind == "f" and math.hypot(*observation.tolist()) < LARGEST_FLOAT32:
                return [observation.astype(np.float32)[None], *self._no_mask]
        if mask is not None and not self._spaces.masked:
            raise ConfigError("mask: only Discrete and MultiDiscrete actions can be masked")
        try:
            if self._table_row:
                observation = self._table_row.encode_one(observation)
            mask = find_mask(observation, None, None) if mask is None else mask
            return [array[None] for array in self._spaces.frame(observation, mask, final)]
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def reward(self, id: int, value: float, /) -> bool:
        """Reports the reward for a decision that any agent of the run has made. Only its first reward counts.

        Returns False if this agent knows that the decision has had a reward, or has timed out. A reward for another
        agent's decision is passed on in the background.
        """
        self._start_if_forked()
        value = read_reward("reward", value)
        decisions = self._decisions
        with self._lock:
            if isinstance(id, int | np.integer):
                id = int(id)
                if self._closed:
                    return False
                if decisions.knows(id):
                    return decisions.reward(id, value, time.monotonic())
                if id in POSSIBLE_IDS and not decisions.is_unissued(id):
                    return self._forwarder.pass_on_reward(id, value)
        raise ConfigError(f"{id!r:.100} is not the id of a decision; pass the whole number that `act` gave as `id`")

    def end_episode(
        self, stream: Hashable, observation: Nest = None, *, truncated: bool = False, mask: Nest = None
    ) -> None:
        """Ends the current episode of `stream`, the key that was passed to `act` for the episode's decisions.

        Set `truncated` if the episode could have gone on. Its value is then estimated from the final `observation` and
        `mask`.
        """
        self._start_if_forked()
        if truncated and observation is None:
            raise ConfigError("a truncated episode is valued from its final observation, so pass that too")
        frame = None if observation is None else self._frame(observation, mask, final=True)
        if frame and self._exact_features:
            frame = with_exact_leaves(frame, observation, self._spaces.observation, self._exact_features)
        _check_stream(stream)
        with self._lock:
            self._decisions.end_episode(stream, frame, not truncated)
            if stream is not None:
                self._forwarder.pass_on_end(stream, frame, not truncated)

    def stats(self) -> dict[str, Any]:
        """Returns the state of the connection and policy, and counts of decisions. See docs/live-agent.md."""
        self._start_if_forked()
        exchange = self._exchange
        deciders = self._deciders
        decisions = self._decisions
        now = time.monotonic()
        with self._lock:
            served = deciders.learner.current if deciders.router.plan.group_size else deciders.incumbent
            version = served.snapshot.version if served else None
            candidate = deciders.candidate
            reply = exchange.reply
            decisions.expire(now)
            return {
                "connected": exchange.connected,
                "error": self._problems.latest,
                "policy_version": version,
                "pinned": bool(reply and reply.pinned),
                "deployment": reply.deployment if reply else None,
                "promoted_version": deciders.promoted_version,
                "candidate_version": candidate.snapshot.version if candidate else None,
                "versions_behind": max(reply.newest_version - version, 0) if reply and version is not None else None,
                "policy_age_seconds": served and now - served.loaded_at,
                "fallback_decisions": self._fallbacks,
                "open": len(decisions.held) - len(decisions.ready),
                "backlog": exchange.backlog,
                **vars(decisions.counts),
                "dropped_by_trainer": reply.dropped if reply else 0,
                "unrecorded": self._record.unrecorded if self._record else 0,
                "unseen_categories": sum(list(self._table_row.unseen.values())) if self._table_row else 0,
            }

    def close(self) -> None:
        """Hands the trainer every decision, finished or not, and waits up to 10 s for it to save them.

        The last agent of a local trainer stops that too. Leaving a `with` block calls this method, and so does the
        program's exit.
        """
        if os.getpid() != self._pid:
            return
        with self._lock:
            was_closed = self._closed
            self._closed = True
        if not was_closed:
            atexit.unregister(self.close)
            self._disconnect()
            if self._trainer:
                self._trainer.close()

    def __enter__(self) -> Agent:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StandbyAgent(Agent):
    """An agent that checks its options and files, and keeps a local trainer running, but never joins the run.

    The parent of several server processes holds one. It can only be closed.
    """

    def _connect(self, state: SharedState, cache: PolicyCache) -> None:
        self._close_record()  # so that the decisions in it go to a process that serves

    def _disconnect(self) -> None:
        pass


OPTION_NAMES = [name for name in inspect.signature(Agent).parameters if name not in ("address", *Config.model_fields)]
"""The names of the `Agent`'s own options, which are not settings of a config."""


def open_for(config: Config, address: str, options: Mapping[str, Any], kind: type[Agent]) -> Agent:
    """Returns an agent with these `options`, for the trainer that runs `config` at `address`."""
    shared = ("observation_space", "action_space", "choose", "max_items", "security")
    return kind(address, **{name: getattr(config, name) for name in shared}, **options)


def open_with_trainer(
    source: Source, overrides: Sequence[str], keywords: Mapping[str, Any], options: Mapping[str, Any], kind: type[Agent]
) -> Agent:
    """Returns an agent with these `options`, and a share in the local trainer that the other arguments describe."""
    from tfdist.live.agent.keeper import MeetingPlace
    from tfdist.live.agent.local_trainer import LocalTrainer, identify_settings, local_config
    from tfdist.store.settings import load_run_config

    config = local_config(load_run_config(source, overrides, keywords), options.get("fallback") is not None)
    options = {"cache": MeetingPlace(Path(str(config.directory))).cache, **options}
    cache = read_path("cache", "file", options["cache"])
    if cache and config.deployment and config.deployment.mode != "direct":
        withdraw_unless_gated(cache, config.deployment.mode)
    with contextlib.ExitStack() as undoing:
        trainer = LocalTrainer(config, identify_settings(source, overrides, keywords))
        undoing.callback(trainer.close)
        agent = undoing.enter_context(open_for(config, trainer.address, options, kind))
        trainer.start(agent._problems.report)
        agent._trainer = trainer
        undoing.pop_all()
    return agent


def _giving_positions(fallback: Callable[..., Nest], space: Space) -> Callable[..., Nest]:
    """Wraps a user's fallback function that returns an action's name, so that it returns the action's index."""

    @functools.wraps(fallback)
    def decide(observation: Nest, **mask: Nest) -> Nest:
        name = fallback(observation, **mask)
        try:
            return with_positions(space, name)
        except ValueError as error:
            raise ConfigError(f"fallback: it returned an action that does not fit: {error}") from None

    return decide


def _check_stream(stream: object) -> None:
    try:
        hash(stream)
    except TypeError:
        raise ConfigError(f"stream: expected a name or a number, but got {stream!r:.100}") from None
