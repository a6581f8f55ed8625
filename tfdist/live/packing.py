"""Transitions from any streams as one column of an unroll, which every algorithm can learn from."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from tfdist.envs.unrolls import Unrolls
from tfdist.experience import NOT_SAMPLED
from tfdist.live.open_decisions import OpenDecision


def pack(entries: Sequence[OpenDecision], session: str) -> Unrolls:
    """Where a row's successor is not the next row, it is marked as truncated, and so bootstraps from its own.

    Versions count only within one `session` of the chief, so those of an earlier one are not passed on.
    """
    streams: dict[Hashable, list[OpenDecision]] = {}
    for entry in sorted(entries, key=lambda entry: entry.id):
        streams.setdefault(entry.stream, []).append(entry)
    rows = [entry for stream in streams.values() for entry in stream]
    ends = [entry.successor != later.id for entry, later in itertools.pairwise(rows)] + [True]
    frames = [entry.frame for entry in rows] + [rows[-1].following]
    finals = [entry.following for entry, ended in zip(rows, ends, strict=True) if ended]
    versions = [entry.source[1] if entry.source and entry.source[0] == session else NOT_SAMPLED for entry in rows]
    terminated = np.array([entry.terminated for entry in rows])[:, None]
    return Unrolls(
        frames=[np.array(leaf) for leaf in zip(*frames, strict=True)],
        finals=[np.array(leaf)[:, 0] for leaf in zip(*finals, strict=True)],
        actions=[np.array(leaf) for leaf in zip(*(entry.action for entry in rows), strict=True)],
        rewards=np.array([entry.reward for entry in rows], np.float32)[:, None],
        terminated=terminated,
        truncated=np.array(ends)[:, None] & ~terminated,
        log_probs=np.array([entry.log_prob for entry in rows], np.float32)[:, None],
        policy_versions=np.array(versions, np.int64)[:, None],
        initial_state=None,
        env_indices=np.zeros(1, np.int64),
    )
