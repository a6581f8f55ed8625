"""The envs and samplers of one worker or evaluator, which collect the experience that the chief asks for."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from tfdist.cluster.processes.resources import allow_open_files, seconds_blocked
from tfdist.cluster.task_start import WorkerSetup
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.reports import read_episode_request
from tfdist.config import tagged
from tfdist.core.chunk import Allocate, Chunk
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import TfdistError, Warn
from tfdist.core.experience import flatten, take_columns, weighted_mean
from tfdist.core.snapshot import Snapshot
from tfdist.envs.factories import EnvFactory
from tfdist.envs.global_generators import GlobalGenerators
from tfdist.envs.lanes import EnvLanes
from tfdist.envs.pool import EnvState, Pool
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.policy.engines import TensorFlowEngine
from tfdist.policy.mapping import PolicyMapping
from tfdist.policy.program import Graph, Programs
from tfdist.sampling.evaluation import join_shares
from tfdist.sampling.factory import make_sampler
from tfdist.sampling.sampler import EpisodeRequest, OnStep, Sampler, SamplingOptions, Share, seed_globals

T = TypeVar("T")

_SECONDS_BETWEEN_IDLE_CHECKS = 5.0  # each of which reads a file twice


class Worker:
    """Makes and runs the envs of one worker or evaluator. They may be slow to start, so a rejoin keeps them."""

    def __init__(
        self,
        find_env: Callable[[WorkerSetup], EnvFactory],
        new_watchdog: Callable[[WorkerSetup], ProcessWatchdog],
        warn: Warn,
    ) -> None:
        self.pools: list[Pool] = []
        """The worker's envs, in groups that are each stepped together."""
        self._find_env = find_env
        self._new_watchdog = new_watchdog
        self._warn = warn
        self._envs: EnvLanes | None = None

    def open(self, setup: WorkerSetup) -> None:
        """Makes and seeds the envs that `setup` names. Existing envs that match it are reset and reused."""
        allow_open_files(1024 + 10 * len(setup.slots))
        seed_globals(np.random.default_rng(setup.global_seed))
        self._watched = GlobalGenerators() if setup.is_chosen_by_timing else None
        if self._envs is None or not self._can_keep(self._envs, setup):
            self.close()
            self._envs = self._make_envs(setup)
        self._setup = setup
        self._generators = [np.random.default_rng([*setup.run_seed, s.index, s.generation]) for s in setup.slots]
        seeds = [int(generator.integers(2**31)) for generator in self._generators]
        self.pools = self._envs.open(seeds, setup.env_state)

    def _can_keep(self, envs: EnvLanes, setup: WorkerSetup) -> bool:
        old, new = ((one.env, one.wrapper_rules, one.env_indices, one.env_threads) for one in (self._setup, setup))
        _, earlier_starts = setup.run_seed
        is_another_run = setup.session != self._setup.session and not earlier_starts
        return (
            old == new
            and not envs.has_attributes_beyond(setup.env_state)
            and not (is_another_run and envs.may_remember)
        )

    def _make_envs(self, setup: WorkerSetup) -> EnvLanes:
        watchdog = self._new_watchdog(setup)
        watchdog.arm()  # importing a simulator can hang too
        factory = dataclasses.replace(self._find_env(setup), rules=setup.wrapper_rules)
        offset = 0 if setup.trains else setup.env_indices[0] - setup.first_position
        return EnvLanes(factory, setup.env_indices, offset, setup.env_threads, watchdog, self._warn)

    @property
    def spaces(self) -> EnvSpaces:
        return self.pools[0].env_spaces

    def settable_attributes(self) -> set[str]:
        """Returns the attributes that `set_env` can set in all the envs, or an empty set if that is not known."""
        return set.intersection(*(pool.settable_names() for pool in self.pools))

    def start(self, programs: Programs, opponent_files: Mapping[str, bytes], on_steps: Sequence[OnStep]) -> list[Lane]:
        """Returns a `Lane`, which samples with `programs`, for each group of envs. `on_steps` count their steps."""
        assert self._envs
        setup = self._setup
        lanes = []
        for pool, part, on_step in zip(self.pools, self._envs.parts, on_steps, strict=True):
            sampler = make_sampler(
                pool,
                programs,
                on_step,
                generators=self._generators[part],
                ranks=[slot.rank for slot in setup.slots[part]] if setup.trains else (),
                fixed_rows=setup.fixed_rows,
                opponent_files=opponent_files,
            )
            lanes.append(Lane(pool, sampler, programs.mapping, setup.env_state))
        return lanes

    def warn_of_global_draws(self) -> None:
        """Warns once if an env draws from a global generator, after its timing had shown no such draw."""
        if self._watched and self._watched.have_changed():
            self._watched = None
            self._warn(
                "the env has drawn from a global random generator, which it did not while it was timed. So the weights "
                "depend on the number of workers. To repeat the run, set workers as its layout says."
            )

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Runs one call for each group of envs, in the thread that owns those envs, and returns the results."""
        assert self._envs
        return self._envs.run(calls)

    def evaluate(self, lanes: Sequence[Lane], assignment: pb.Assignment) -> Chunk:
        """Plays the evaluation episodes that the chief has asked for, divided among this evaluator's envs."""
        request = read_episode_request(assignment)
        count = len(lanes)
        first = request.first_env % count
        shares = self.run(
            [partial(lane.play, request, Share((i - first) % count, count)) for i, lane in enumerate(lanes)]
        )
        return join_shares(shares[first:] + shares[:first])

    def close(self) -> None:
        envs = self._envs
        self._envs = None
        self.pools = []
        if envs:
            envs.close()


class Lane:
    """Samples experience, or plays evaluation episodes, in one group of a worker's envs that step together."""

    def __init__(self, pool: Pool, sampler: Sampler, mapping: PolicyMapping, env_state: EnvState) -> None:
        self._pool = pool
        self._sampler = sampler
        self._mapping = mapping
        self._env_state = env_state
        self._snapshot: Snapshot | None = None
        self._opponents: dict[int, Snapshot] = {}
        self._idle_meter = _IdleMeter()

    def sample(self, assignment: pb.Assignment, snapshot: Snapshot, allocate: Allocate = np.empty) -> Chunk:
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._sampler.load(snapshot)
        envs = list(assignment.envs)
        self._idle_meter.start()
        self._env_state = dict(assignment.env_state) or self._env_state
        if self._env_state:
            self._pool.set_state(envs, self._env_state)
        chunk = self._sampler.sample(envs, assignment.unroll_steps or None, self._options(assignment, allocate))
        chunk.sums.add("seconds/envs_waiting", self._idle_meter.share_of(chunk.sums.total("seconds/envs")))
        if assignment.HasField("function"):
            chunk.outputs = self._apply(assignment.function, chunk, snapshot)
            chunk.unrolls = []
        return chunk

    def _options(self, assignment: pb.Assignment, allocate: Allocate) -> SamplingOptions:
        past = assignment.past_opponents
        held = self._opponents | {version: Snapshot.unpack(data) for version, data in past.snapshots.items()}
        self._opponents = {version: held[version] for version in past.versions}
        return SamplingOptions(
            noise_correlation=assignment.noise_correlation,
            hindsight_steps=assignment.hindsight_steps,
            reset_options=[tagged.loads(text) for text in assignment.episodes.reset_options],
            opponents=list(self._opponents.values()),
            past_share=past.share,
            allocate=allocate,
        )

    def _apply(self, function: pb.Function, chunk: Chunk, snapshot: Snapshot) -> Sequence[np.ndarray]:
        """Runs a function, such as a gradient, on each sampled trajectory or episode, and averages the outputs."""
        if function.graph:
            self._function = TensorFlowEngine(Graph.from_files(function.graph))
        self._function.load(snapshot.weights)
        results = []
        for unrolls in chunk.unrolls:
            steps = unrolls.experience(self._mapping.recorded_spaces[unrolls.policy])
            steps = take_columns(steps, 0) if unrolls.kind == "episode" else steps
            results.append(self._function.run([*flatten(steps), np.array(function.arguments, np.float32)]))
        outputs = weighted_mean(results, [1] * len(results))
        if not all(np.isfinite(output).all() for output in outputs):
            raise TfdistError(
                f"the loss or its gradient is NaN or infinite at policy version {snapshot.version}, so it was not "
                "sent. Lower the learning rate, or check the loss and the size of the observations and rewards."
            )
        return outputs

    def play(self, request: EpisodeRequest, share: Share) -> list[Chunk]:
        return list(self._sampler.play(request, share))


class _IdleMeter:
    """Estimates the share of their time in which a group of envs waits, as for I/O, and does not compute.

    It measures one assignment now and then, and assumes that the assignments in between are like that one.
    """

    def __init__(self) -> None:
        self._share = 0.0
        self._due_at = 0.0
        self._before: tuple[float, float] | None = None

    def start(self) -> None:
        self._before = _idle_clocks() if time.monotonic() >= self._due_at else None

    def share_of(self, env_seconds: float) -> float:
        """Returns how many of the `env_seconds` that the envs have taken since `start` were spent waiting."""
        if self._before and env_seconds:
            idle = min(now - before for now, before in zip(_idle_clocks(), self._before, strict=True))
            self._share = min(max(idle / env_seconds, 0.0), 1.0)
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_IDLE_CHECKS
        return self._share * env_seconds


def _idle_clocks() -> tuple[float, float]:
    """Returns the idle time of this thread and of the process. Only the thread idles while it waits for the GIL."""
    return seconds_blocked(), time.monotonic() - time.process_time()
