"""The envs of a worker's process, made and seeded as the chief's welcome says."""

from __future__ import annotations

import dataclasses
import json

import numpy as np

from tfdist.cluster.processes.child import Supervised, stop_on_sigterm
from tfdist.cluster.processes.resources import allow_open_files
from tfdist.cluster.task_start import PackedEnv
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.envs.factories import EnvFactory
from tfdist.envs.lanes import EnvLanes
from tfdist.envs.pool import Pool
from tfdist.envs.watchdog import ProcessWatchdog
from tfdist.envs.wrappers import WrapperRules
from tfdist.sampling.sampler import seed_globals


def env_generators(welcome: pb.Welcome) -> list[np.random.Generator]:
    """Each env's source of seeds and noise, which is the same whichever worker has that env."""
    slots = zip(welcome.env_indices, welcome.env_generations, strict=True)
    return [np.random.default_rng([*welcome.run_seed, index, generation]) for index, generation in slots]


class WorkerEnvs:
    """Envs may take minutes to start, so they are kept when the worker joins again, unless it is given others."""

    def __init__(self, process: Supervised, job: str, packed: PackedEnv | None) -> None:
        self._process, self._job, self._packed = process, job, packed
        self._lanes: EnvLanes | None = None
        self._made_for: tuple[str, str, list[int], bool] | None = None
        self._session = ""

    def open(self, welcome: pb.Welcome, generators: list[np.random.Generator]) -> tuple[EnvLanes, list[Pool]]:
        """Returns the lanes, and the pool of each."""
        indices = list(welcome.env_indices)
        allow_open_files(1024 + 4 * len(indices))
        seed_globals(np.random.default_rng(list(welcome.seed)))
        key, state = (welcome.env, welcome.wrapper_rules, indices, welcome.env_threads), dict(welcome.env_state)
        is_another_run, self._session = welcome.session != self._session and not welcome.run_seed[1], welcome.session
        if (
            self._lanes is None
            or key != self._made_for
            or self._lanes.has_attributes_beyond(state)
            or (is_another_run and self._lanes.may_remember)
        ):
            self.close()
            self._lanes, self._made_for = self._make_lanes(welcome, indices), key
        pools = self._lanes.open([int(generator.integers(2**31)) for generator in generators], state)
        stop_on_sigterm()
        return self._lanes, pools

    def _make_lanes(self, welcome: pb.Welcome, indices: list[int]) -> EnvLanes:
        watchdog = ProcessWatchdog(self._process, welcome.env_timeout_seconds, welcome.close_timeout_seconds)
        watchdog.arm()  # importing a simulator can hang too
        if self._packed and self._packed.text == welcome.env:  # a later run of the cluster may name another
            factory = EnvFactory.from_pickle(self._packed.pickled)
        else:
            factory = EnvFactory.from_text(welcome.env).resolved()
        factory = dataclasses.replace(factory, rules=WrapperRules(**json.loads(welcome.wrapper_rules)))
        offset = 0 if self._job == "worker" else indices[0]
        return EnvLanes(factory, indices, offset, welcome.env_threads, watchdog)

    def close(self) -> None:
        lanes, self._lanes = self._lanes, None
        if lanes:
            lanes.close()
