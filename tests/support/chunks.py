"""Chunks for tests that need no network: played by a fixed policy, made up, or passed through a report."""

import numpy as np
from in_process import sampler_of

from tfdist.cluster.wire.framing import Attachment, frame_report, split_reports
from tfdist.cluster.wire.reports import read_report, write_report
from tfdist.core.chunk import Unrolls
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.snapshot import Snapshot
from tfdist.policy.mapping import PolicyMapping
from tfdist.policy.program import Graph, Program, Programs
from tfdist.sampling.evaluation import join_shares
from tfdist.sampling.sampler import EpisodeRequest, SamplingOptions, Share

PLAIN = SamplingOptions()


def episode_request(episodes, seed=0, **fields):
    snapshot = Snapshot.pack("", 0, [], [])
    return EpisodeRequest(snapshot=snapshot, episodes=episodes, seed=(seed,), **{"deterministic": True, **fields})


def play(pool, episodes, seed=0, policy=None, **fields):
    """Plays episodes in the pool as an evaluation does, and returns them as one chunk."""
    return join_shares([list(sampler_of(pool, policy).play(episode_request(episodes, seed, **fields), Share()))])


def whole_episodes(sampler, envs):
    return sampler.sample(envs, None, SamplingOptions(reset_options=[None] * len(envs))).unrolls


def mapping_of(spaces):
    return PolicyMapping.default(EnvSpaces.of_one(spaces))


def blank_programs(mapping, state_size=0):
    """Returns programs with no graphs, which are enough to read a report."""
    graph = Graph(b"", 0, 0, ())
    return Programs(
        mapping, {name: Program(own.spaces, (), state_size, graph) for name, own in mapping.policies.items()}
    )


def framed(chunk, **fields):
    """Returns the bytes in which a chunk travels to the chief. `fields` are set on its report."""
    attachment = Attachment()
    report = write_report(chunk, attachment)
    for name, value in fields.items():
        setattr(report, name, value)
    return b"".join(frame_report(report, attachment))


def through_report(chunk, assignment, programs, lane_envs):
    """Returns the chunk as the chief reads it."""
    ((report, attached),) = split_reports(framed(chunk))
    return read_report(
        report, assignment, programs, lane_envs=lane_envs, newest_version=chunk.version, attached=attached
    )


def made_up_unrolls(spaces, steps, envs, seed=0, state_size=0):
    """Returns random unrolls of version 4 for the env indices `envs`."""
    generator = np.random.default_rng(seed)
    shape = (steps, len(envs))
    terminated, truncated = generator.random((2, *shape)) < 0.3
    spaces.observation.space.seed(seed)

    def frames(*leading):
        drawn = [spaces.frame(spaces.observation.space.sample(), None) for _ in range(np.prod(leading))]
        specs = enumerate(spaces.frame_specs)
        return [np.array([frame[i] for frame in drawn], s.dtype).reshape(*leading, *s.shape) for i, s in specs]

    return Unrolls(
        frames=frames(steps + 1, len(envs)),
        finals=frames(int((terminated | truncated).sum())),
        actions=[spec.zeros(*shape) for spec in spaces.action_specs],
        rewards=generator.normal(size=shape).astype(np.float32),
        terminated=terminated,
        truncated=truncated,
        log_probs=-generator.random(shape, np.float32),
        policy_versions=np.full(shape, 4),
        discounts=generator.random(shape, np.float32) if seed % 2 else np.ones(shape, np.float32),
        elapsed=9 * generator.random(shape, np.float32) if seed % 3 else np.ones(shape, np.float32),
        initial_state=generator.random((len(envs), state_size), np.float32) if state_size else None,
        env_indices=np.array(envs),
    )
