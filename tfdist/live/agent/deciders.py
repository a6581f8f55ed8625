"""Holds everything that can choose an agent's action: its loaded and cached policies, and its fallback."""

import contextlib
import functools
import inspect
import math
import random
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.experience import Nest
from tfdist.core.gate_state import FALLBACK, Coverage
from tfdist.core.key_order import Reordering, fits_in_any_order
from tfdist.core.quiet import silenced
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.core.threads import holding_exit
from tfdist.live.agent.problems import Problems
from tfdist.live.gate.coverage import ChoiceLimits, offered_in
from tfdist.live.gate.messages import LEARNER, TrafficPlan
from tfdist.live.gate.routing import Router, Streak
from tfdist.policy.engines import Decisions, Runner, litert_is_installed
from tfdist.policy.program import Program, Programs
from tfdist.store.checkpoints import Checkpoint, Damaged
from tfdist.store.files import explaining

_NOISE_ROWS = 256
_CACHE_SECONDS = 10.0


@functools.cache
def hide_literts_first_message() -> None:
    """Loads a tiny model in silence, so that no policy is the first, for which LiteRT prints a line on stderr.

    No setting turns that line off, and the background thread that loads the policies must not redirect stderr.
    """
    with contextlib.suppress(ImportError, OSError):  # without LiteRT, or without a temporary folder
        import flatbuffers
        from ai_edge_litert import schema_py_generated as schema
        from ai_edge_litert.interpreter import Interpreter

        code = schema.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.RELU
        tensor = schema.TensorT()
        tensor.shape = [1]
        operator = schema.OperatorT()
        graph = schema.SubGraphT()
        graph.inputs = operator.inputs = [0]
        graph.outputs = operator.outputs = [1]
        graph.tensors = [tensor, tensor]
        graph.operators = [operator]
        model = schema.ModelT()
        model.version = 3
        model.operatorCodes = [code]
        model.subgraphs = [graph]
        model.buffers = [schema.BufferT()]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        with silenced():
            Interpreter(model_content=bytes(builder.Output()), num_threads=1).allocate_tensors()


class LoadedPolicy:
    """An inference engine with one snapshot of the weights loaded. Thread-safe."""

    def __init__(self, program: Program, spaces: Spaces, generator: np.random.Generator) -> None:
        """Makes an inference engine whose observations and actions have the key order of the agent's `spaces`."""
        self._to_policy = Reordering.between(spaces, program.spaces)
        self._to_agent = Reordering.between(program.spaces, spaces)
        self.program = program
        self.limits = ChoiceLimits(program.spaces, Coverage())
        self._generator = generator
        self._runner = Runner(program, 1, [generator.random()])
        self._lock = threading.Lock()
        self._no_noise = self._runner.noise(None, 1)[0]
        self._noise: list[np.ndarray] = []
        # A frame of zeros, with every action legal.
        self._blank = [np.full((1, *spec.shape), spec.dtype == bool, spec.dtype) for spec in program.spaces.frame_specs]

    def load(self, snapshot: Snapshot, session: str) -> None:
        """Loads new weights. Raises TfdistError, and keeps the old weights, if any of the new ones is not finite."""
        if name := snapshot.non_finite():
            raise TfdistError(f"policy version {snapshot.version} is not served, because {name} is NaN or infinite")
        with self._lock:
            self._runner.load(snapshot)
            self._runner.act(self._blank, None, self._no_noise)  # the first call is slow, and should not be a caller's
            self.snapshot = snapshot
            self.session = session
            self._source = (session, snapshot.version)
            self.loaded_at = time.monotonic()

    def keep_to(self, coverage: Coverage) -> None:
        """Sets the choices that this policy's trial has covered, for `covered_part`."""
        if coverage != self.limits.coverage:
            self.limits = ChoiceLimits(self.program.spaces, coverage)

    def offered_in(self, frame: list[np.ndarray]) -> Coverage:
        """Returns the choices that one observation and its action mask offer, in the trainer's order of keys."""
        return offered_in(self.program.spaces, self._to_policy.frame(frame) if self._to_policy else frame)

    def covered_part(self, frame: list[np.ndarray]) -> list[np.ndarray] | None:
        """Returns an observation whose mask leaves out the untried choices, or None if no legal choice is untried."""
        frame = self._to_policy.frame(frame) if self._to_policy else frame
        if (mask := self.limits.narrowed_mask(frame)) is None:
            return None
        return self._to_agent.frame([*frame[:-1], mask]) if self._to_agent else [*frame[:-1], mask]

    def decide(self, frame: list[np.ndarray], explore: bool) -> tuple[Decisions, tuple[str, int]]:
        """Returns the action for one observation, with the trainer session and version of the weights used."""
        if self._to_policy:
            frame = self._to_policy.frame(frame)
        with self._lock:
            if explore and not self._noise:
                self._noise = list(self._runner.noise(self._generator, _NOISE_ROWS))
            chosen = self._runner.act(frame, None, self._noise.pop() if explore else self._no_noise)
            if self._to_agent:
                chosen.actions = self._to_agent.action(chosen.actions)
                chosen.env_actions = self._to_agent.action(chosen.env_actions)
            return chosen, self._source


class SwappablePolicy:
    """A policy whose weights can be replaced without a pause: callers use `current` while a spare engine is loaded."""

    def __init__(self, spaces: Spaces, generator: np.random.Generator) -> None:
        self._spaces = spaces
        self._generator = generator
        self.current: LoadedPolicy | None = None
        self._spare: LoadedPolicy | None = None

    @holding_exit()
    def swap(self, program: Program, snapshot: Snapshot, session: str) -> None:
        fresh = self._spare
        if fresh is None or fresh.program is not program:
            fresh = LoadedPolicy(program, self._spaces, self._generator.spawn(1)[0])
        fresh.load(snapshot, session)
        self._spare = self.current
        self.current = fresh


def is_sound(decisions: Decisions) -> bool:
    """Checks that a policy's outputs are finite. A huge observation can overflow a network with finite weights."""
    return math.isfinite(decisions.log_probs[0]) and all(
        action.dtype.kind != "f" or math.isfinite(action.sum()) for action in decisions.actions
    )


class Fallback:
    """Chooses an action when no policy does, by calling the user's function or else at random."""

    def __init__(self, function: Callable[..., Nest] | None, spaces: Spaces, generator: np.random.Generator) -> None:
        if not (function is None or callable(function)):
            raise ConfigError(f"fallback: expected a function of the observation, but got {function!r:.100}")
        self.function = function
        self._spaces = spaces
        self._generator = generator
        self._lock = threading.Lock()
        self._takes_mask = _takes_mask(function)

    def decide(
        self, observation: Nest, mask: Nest, frame: list[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray], float | None]:
        """Chooses an action without a policy. Returns it in the env's and the policy's form, and its probability."""
        spaces = self._spaces
        probability = None
        if self.function:
            chosen = self.function(observation, mask=mask) if self._takes_mask else self.function(observation)
        else:
            legal = frame[-1][0] if spaces.masked else None
            with self._lock:
                drawn = spaces.random_action(legal, self._generator)
            chosen = spaces.action.nest([array[()] for array in drawn])
            probability = self._chance(legal)
        try:
            sampled = [array[None] for array in spaces.as_sampled(chosen)]
            if (items := spaces.observation.chosen_set) and not frame[items.mask_position][0, sampled[0][0]]:
                raise ValueError(f"{items.whole.name} has no item {sampled[0][0]}")
        except ValueError as error:
            raise ConfigError(f"fallback: it returned an action that does not fit: {error}") from None
        leaves = [np.array(leaf.pick(chosen), leaf.space.dtype).reshape(leaf.shape) for leaf in spaces.action.leaves]
        return leaves, sampled, probability

    def _chance(self, legal: np.ndarray | None) -> float | None:
        """Returns the probability, or density, of a uniformly random action, or None if it has none."""
        chance = 1.0
        start = 0
        for leaf in self._spaces.action.leaves:
            space = leaf.space
            if isinstance(space, Box):
                if not (space.is_bounded() and np.dtype(space.dtype).kind == "f" and (space.high > space.low).all()):
                    return None
                chance /= math.prod(np.subtract(space.high, space.low, dtype=np.float64).ravel().tolist())
            elif legal is not None and leaf.choices:
                for count in leaf.choices:
                    chance /= int(legal[start : (start := start + count)].sum())
            else:
                chance *= 0.5**leaf.size
        return chance


def _takes_mask(function: Callable[..., Nest] | None) -> bool:
    try:
        return function is not None and "mask" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


class Deciders:
    """The policies that an agent holds, and the router that assigns each decision to one of them.

    The agent's lock guards `router`. Only the agent's background thread loads policies and calls `follow`.
    """

    def __init__(
        self, spaces: Spaces, generator: np.random.Generator, lock: threading.Lock, may_use_tensorflow: bool
    ) -> None:
        self.spaces = spaces
        self.learner = SwappablePolicy(spaces, generator.spawn(1)[0])
        self.router = Router(TrafficPlan(incumbent=LEARNER), random.Random())
        self.frozen: dict[str, LoadedPolicy] = {}
        self.promoted_version: int | None = None
        self._generator = generator
        self._lock = lock
        self._may_use_tensorflow = may_use_tensorflow

    def load_learner(self, program: Program, snapshot: Snapshot, session: str) -> None:
        """Replaces the newest policy. Raises TfdistError if the new one cannot be served."""
        self._require_an_engine(program)
        self.learner.swap(program, snapshot, session)

    def _require_an_engine(self, program: Program) -> None:
        if not (self._may_use_tensorflow or (program.engine == "litert" and litert_is_installed())):
            raise ConfigError(
                "the policy is not served in this process, because it runs on TensorFlow, which does not survive a "
                "fork. Make the Agent after the fork, as gunicorn does without --preload, or set inference=litert."
            )

    @holding_exit()
    def add_frozen(self, program: Program, snapshot: Snapshot) -> None:
        """Loads a policy whose weights never change. Raises TfdistError if it cannot be served."""
        self._require_an_engine(program)
        policy = LoadedPolicy(program, self.spaces, self._generator.spawn(1)[0])
        policy.load(snapshot, snapshot.session)
        self.frozen = {**self.frozen, snapshot.name: policy}

    def follow(self, plan: TrafficPlan, promoted_version: int | None) -> None:
        """Adopts the trainer's plan for dividing traffic. No policy is tested until all in the plan are loaded."""
        frozen = {name: self.frozen[name] for name in plan.frozen_policies if name in self.frozen}
        if lacking := [name for name in plan.frozen_policies if name not in frozen]:
            plan = TrafficPlan(incumbent=FALLBACK) if plan.incumbent in lacking else plan.without_trials()
        for name, policy in frozen.items():
            policy.keep_to(plan.coverage if name == plan.incumbent else Coverage())
        with self._lock:
            self.frozen = frozen
            self.promoted_version = promoted_version
            self.router.follow(plan)

    def serve_as(self, other: "Deciders") -> None:
        """Gives all traffic to the policy that `other` serves, as a forked process does with its parent's."""
        if not (served := other.incumbent):
            return
        if other.is_direct:
            self.load_learner(served.program, served.snapshot, served.session)
        else:
            self.add_frozen(served.program, served.snapshot)
            self.follow(other.router.plan.without_trials(), other.promoted_version)

    def assign(
        self, earlier: Streak | None, now: float, stream: Hashable
    ) -> tuple[LoadedPolicy | None, str, Streak | None]:
        """Picks the next decision's policy (None for the fallback). Returns it, its name, and its reward counter."""
        name, streak = self.router.assign(earlier, now, stream)
        return self._policy(name), name, streak

    def _policy(self, name: str) -> LoadedPolicy | None:
        return self.learner.current if name == LEARNER else self.frozen.get(name)

    @property
    def incumbent(self) -> LoadedPolicy | None:
        return self._policy(self.router.plan.incumbent)

    @property
    def is_direct(self) -> bool:
        return self.router.plan.incumbent == LEARNER

    @property
    def candidate(self) -> LoadedPolicy | None:
        return next(filter(None, map(self.frozen.get, self.router.plan.challengers)), None)


class PolicyCache:
    """A file that keeps the policy that an agent currently serves, for the next start of the service."""

    def __init__(self, path: Path | None, deciders: Deciders, problems: Problems) -> None:
        self._path = path
        self._deciders = deciders
        self._problems = problems
        self._held: tuple[str, bool] | None = None  # the policy's name, and whether it was deployed directly
        self._written_at = -_CACHE_SECONDS

    def serve(self, has_fallback: bool) -> None:
        """Loads the cached policy, if there is one, so that the agent decides with it before reaching the trainer."""
        if not (self._path and self._path.exists()):
            return
        try:
            checkpoint = Checkpoint.read(self._path, policy_only=True).of_policy(None)
        except Damaged as error:
            self._problems.report(f"cache: {error}, so it is neither served nor overwritten; delete it")
            self._path = None
            return
        program = checkpoint.program
        snapshot = checkpoint.snapshot
        about = checkpoint.about
        spaces = self._deciders.spaces
        if not fits_in_any_order(program.spaces, spaces):
            raise ConfigError(
                f"cache: {self._path} holds a policy for {program.spaces}, not for {spaces}; "
                "name another file, or for Agent.local another directory"
            )
        with self._problems.reporting():
            if about.get("gated"):
                self._deciders.add_frozen(program, snapshot)
                plan = TrafficPlan(incumbent=snapshot.name, coverage=Coverage.from_json(about.get("coverage", {})))
                self._deciders.follow(plan, about["promoted_version"])
            elif about.get("replaces_fallback", True) or not has_fallback:
                self._deciders.load_learner(program, snapshot, session="")
            self._held = (snapshot.name, not about.get("gated"))

    def update(self, trainer: pb.Trainer, at_once: bool) -> None:
        """Saves the served policy to the cache file if it has changed, or renames the file if the fallback serves."""
        deciders = self._deciders
        now = time.monotonic()
        served = deciders.incumbent
        is_direct = deciders.is_direct
        wanted = (served.snapshot.name, is_direct) if served else None
        if not self._path or wanted == self._held or (is_direct and not served):
            return
        if is_direct and not at_once and now - self._written_at < _CACHE_SECONDS:
            return
        self._held = wanted
        self._written_at = now
        about = {
            "network_revision": trainer.network_revision,
            "gated": not is_direct,
            "replaces_fallback": trainer.is_direct or not is_direct,
            "promoted_version": deciders.promoted_version,
            "coverage": vars(deciders.router.plan.coverage),
        }
        with self._problems.reporting(), explaining(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if served:
                Checkpoint(Programs.of_one(served.program), served.snapshot, about).write(self._path)
            else:
                _withdraw(self._path)


def withdraw_unless_gated(path: Path, mode: str) -> None:
    """Renames a cached policy's file so that it is not served, if it never won a live test or `mode` is shadow."""
    with contextlib.suppress(ConfigError, OSError):
        if not Checkpoint.read(path, policy_only=True).about.get("gated") or mode == "shadow":
            _withdraw(path)


def _withdraw(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.replace(path.with_name(f"{path.name}.withdrawn"))
