"""The gate's plans and comparisons as messages."""

from __future__ import annotations

import math

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.live.gate.plan import Comparison, Plan


def encode_plan(plan: Plan) -> pb.Plan:
    return pb.Plan(**vars(plan))


def decode_plan(message: pb.Plan) -> Plan:
    return Plan(
        incumbent=message.incumbent,
        challengers=tuple(message.challengers),
        has_learner=message.has_learner,
        group_size=message.group_size,
        block_seconds=message.block_seconds,
        settling_seconds=message.settling_seconds,
        keeps_episodes=message.keeps_episodes,
        seed=message.seed,
    )


def encode_comparison(comparison: Comparison) -> pb.Comparison:
    return pb.Comparison(
        **{key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in vars(comparison).items()}
    )


def decode_comparison(message: pb.Comparison) -> Comparison:
    totals, counts, missing = (np.array(x, np.float64) for x in (message.totals, message.counts, message.missing))
    numbers = [*totals, message.began, message.ended, message.block_seconds]
    if (message.lowest, message.highest) != (math.inf, -math.inf):  # which they are if no reward came
        numbers += [message.lowest, message.highest]
    if not (1 < len(totals) == len(counts) == len(missing) and (np.abs(numbers) < 1e100).all()):
        raise BadReport("a comparison's units do not match each other, or hold a number that is not finite")
    return Comparison(
        incumbent=message.incumbent,
        challenger=message.challenger,
        totals=totals,
        counts=counts,
        missing=missing,
        lowest=message.lowest,
        highest=message.highest,
        began=message.began,
        ended=message.ended,
        block_seconds=message.block_seconds,
    )
