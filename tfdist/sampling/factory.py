"""Makes the right sampler for a group of envs, so that callers need not know if they have one agent or several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tfdist.core.critic_only import frame_positions
from tfdist.core.formats import ONLY_POLICY
from tfdist.envs.multiagent.pool import GamePool
from tfdist.envs.pool import EnvPool, Pool
from tfdist.policy.engines import Runner
from tfdist.policy.mapping import PolicyMapping
from tfdist.policy.program import Programs
from tfdist.sampling.agent_sampler import AgentSampler
from tfdist.sampling.array_sampler import ArraySampler, BatchPolicy
from tfdist.sampling.baseline import BatchBaseline
from tfdist.sampling.players import PartialView, PolicyTeam, RandomTeam
from tfdist.sampling.sampler import OnStep, Sampler


def make_sampler(
    pool: Pool,
    programs: Programs,
    on_step: OnStep,
    *,
    generators: Sequence[np.random.Generator] = (),
    ranks: Sequence[float] = (),
    fixed_rows: bool = False,
    opponent_files: Mapping[str, bytes] | None = None,
) -> Sampler:
    """Returns a sampler that runs a run's policies in the envs of `pool`.

    `programs` holds the graph with which each policy chooses actions. `generators` give each env's random numbers for
    sampling actions, and only training needs them. `ranks` gives each env a number from 0 to 1 that sets how much it
    explores. With `fixed_rows`, each env keeps a fixed row of the policy's input batch, so that float rounding does not
    depend on which other envs are in the pool.
    """
    ranks = ranks or [0.0] * pool.size
    if isinstance(pool, GamePool):
        new_team = partial(PolicyTeam, programs)
        return AgentSampler(
            pool, programs.mapping, new_team, opponent_files or {}, generators, ranks, fixed_rows, on_step
        )
    assert isinstance(pool, EnvPool)
    program = programs.by_policy[ONLY_POLICY]
    runner: BatchPolicy = Runner(program, pool.size, ranks, pool.env_indices if fixed_rows else ())
    if program.critic_only:
        runner = PartialView(runner, frame_positions(program.spaces, pool.spaces))
    return ArraySampler(pool, runner, generators[:1] if pool.steps_together else generators, on_step)


def make_random_sampler(pool: Pool, generator: np.random.Generator) -> Sampler:
    """Returns a sampler that takes random legal actions in `pool`. It needs no TensorFlow."""
    if isinstance(pool, GamePool):
        mapping = PolicyMapping.default(pool.spaces)
        generators = generator.spawn(pool.size)
        return AgentSampler(pool, mapping, lambda _: RandomTeam(), {}, generators, [0.0] * pool.size, False, _ignore)
    assert isinstance(pool, EnvPool)
    return ArraySampler(pool, BatchBaseline(None, pool.spaces, pool.size), [generator], _ignore)


def _ignore(steps: int) -> None: ...
