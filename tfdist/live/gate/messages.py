"""The messages of the gate: a trainer's plan for the traffic, an agent's comparisons, and the reply to a pin."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.core.gate_state import FALLBACK

LEARNER = "learner"
"""The name in a plan that stands for the newest policy, whose weights keep changing."""
_UNPINNED = {"": "served each new version", "shadow": "left to their fallback", "gated": "following the gate"}


@dataclass(frozen=True, kw_only=True)
class TrafficPlan:
    """The trainer's instructions on how an agent divides its traffic between the policies.

    Traffic is cut into units: decisions, episodes of a stream, or blocks of time. Consecutive units make a group. In
    each group, one unit at random goes to the learner, one to a challenger, and the rest to the incumbent. So no
    stretch of traffic gets more than its share of trials, and a slow drift in the rewards cancels out.
    """

    incumbent: str
    challengers: tuple[str, ...] = ()
    """The policies that are compared with the incumbent. They take turns, one group each."""
    has_learner: bool = False
    group_size: int = 0
    """The number of units in a group, or 0 if there are no trials and the incumbent decides everything."""
    block_seconds: float = 0.0
    settling_seconds: float = 0.0
    """The time at the start of each block that is not counted, because the block before still affects its rewards."""
    keeps_episodes: bool = True
    """True if a whole episode stays with the policy that made its first decision, even after that block has ended."""
    seed: int = 0
    """The random seed that makes all agents give a block of time to the same policy."""

    @property
    def frozen_policies(self) -> list[str]:
        """The names of the snapshots that an agent needs for this plan, the incumbent's first."""
        return [name for name in (self.incumbent, *self.challengers) if name not in (FALLBACK, LEARNER)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """The rewards of one group of a trial. Each array holds the challenger's unit first, and then the incumbent's."""

    incumbent: str
    challenger: str
    totals: np.ndarray
    """The sum of the rewards that arrived, for each unit."""
    counts: np.ndarray
    """The number of episodes or single decisions in each unit. A unit is judged by its total divided by its count."""
    missing: np.ndarray
    """The number of rewards that never arrived, for each unit."""
    lowest: float
    highest: float
    """The highest single reward in the group. With no reward, `highest` is -inf and `lowest` is inf."""
    began: float
    """The time at which the group began, by the agent's clock."""
    ended: float
    """The time at which the group's last block ended. It equals `began` unless the units are blocks of time."""
    block_seconds: float


def encode_plan(plan: TrafficPlan) -> pb.Plan:
    return pb.Plan(**vars(plan))


def decode_plan(message: pb.Plan) -> TrafficPlan:
    return TrafficPlan(**_fields(message, challengers=tuple(message.challengers)))


def _fields(message: pb.Plan | pb.Comparison, **converted: Any) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name} | converted


def encode_comparison(comparison: Comparison) -> pb.Comparison:
    return pb.Comparison(
        **{key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in vars(comparison).items()}
    )


def decode_comparison(message: pb.Comparison) -> Comparison:
    totals, counts, missing = (np.array(x, np.float64) for x in (message.totals, message.counts, message.missing))
    numbers = [*totals, message.began, message.ended, message.block_seconds]
    if (message.lowest, message.highest) != (math.inf, -math.inf):  # the two are infinite if no reward came
        numbers += [message.lowest, message.highest]
    if not (1 < len(totals) == len(counts) == len(missing) and (np.abs(numbers) < 1e100).all()):
        raise BadReport("a comparison's units do not match each other, or hold a number that is not finite")
    return Comparison(**_fields(message, totals=totals, counts=counts, missing=missing))


def describe_pin(reply: pb.PinReply) -> str:
    """Returns a sentence that says what the agents serve after a `tfdist pin` command."""
    if reply.pinned:
        state = "pinned to their fallback" if reply.pins_fallback else f"pinned to version {reply.version}"
    else:
        state = _UNPINNED.get(reply.deployment, "released")
    return f"Agents are {state}. The newest is {reply.newest_version}."
