"""The messages of live A/B tests: a trainer's traffic plan, an agent's results, and the reply to `tfdist pin`."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.cluster.wire.calls import BadReport
from tfdist.core.gate_state import FALLBACK, Coverage

LEARNER = "learner"
"""The name that stands for the newest policy, whose weights keep changing, in a plan for dividing traffic."""
SILENT_SECONDS = 10.0
"""The time without a call after which the trainer stops waiting for an agent's decisions, rewards and comparisons."""
_UNPINNED = {"": "served each new version", "shadow": "left to their fallback", "gated": "following the gate"}


@dataclass(frozen=True, kw_only=True)
class TrafficPlan:
    """The trainer's instructions on how an agent divides its traffic between the policies.

    Traffic is cut into units: decisions, episodes, or blocks of time. Consecutive units make a group. In each group,
    one unit at random goes to the policy that is still learning, one to a policy under test (a challenger), and the
    rest to the serving policy (the incumbent). So no stretch of traffic gets more than its share of trials, and a slow
    drift in the rewards cancels out.
    """

    incumbent: str
    coverage: Coverage = field(default_factory=Coverage)
    """The choices that the serving policy's trial covered. It is kept off any others."""
    challengers: tuple[str, ...] = ()
    """The names of the policies that are tested, in turn, against the policy that serves most traffic."""
    has_learner: bool = False
    group_size: int = 0
    """The number of decisions, episodes or time blocks in one A/B comparison, or 0 if no policy is being tested."""
    block_seconds: float = 0.0
    settling_seconds: float = 0.0
    """The seconds after each switch of policy in which rewards are ignored, as the previous policy affects them."""
    keeps_episodes: bool = True
    """True if a whole episode stays with the policy that made its first decision, even after that policy's turn."""
    shares_streams: bool = False
    """True if streams pass between agents, which must agree on each stream's policy without asking each other.

    For each block of time, a hash of the stream's name then picks its unit, and two blocks make a group.
    """
    seed: int = 0
    """The random seed that makes all agents give a block of time to the same policy."""

    def without_trials(self) -> "TrafficPlan":
        """Returns the plan in which the serving policy gets all the traffic."""
        return TrafficPlan(incumbent=self.incumbent, coverage=self.coverage)

    @property
    def divides_by_stream(self) -> bool:
        """True if each stream's name picks its policy. That is not so in long runs, which all traffic takes part in."""
        return self.shares_streams and not self.settling_seconds

    @property
    def blocks_per_group(self) -> int:
        return 2 if self.divides_by_stream else self.group_size

    @property
    def frozen_policies(self) -> list[str]:
        """The names of the fixed-weight policies that an agent needs for this plan, with the serving one first."""
        return [name for name in (self.incumbent, *self.challengers) if name not in (FALLBACK, LEARNER)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Comparison:
    """The rewards of one A/B comparison between a policy under test and the serving policy.

    Each array has an entry for each turn (a decision, episode or time block). The first turn is the tested policy's,
    and the others are the serving policy's.
    """

    incumbent: str
    challenger: str
    totals: np.ndarray
    """The sum of the rewards that arrived, for each turn (decision, episode or time block) of this A/B comparison."""
    counts: np.ndarray
    """For each policy's turn in this A/B comparison, the number of episodes, or of decisions outside any episode."""
    missing: np.ndarray
    """The number of rewards that never arrived, for each turn (decision, episode or time block) of the comparison."""
    lowest: float
    highest: float
    """The highest single reward in this A/B comparison. With no reward, `highest` is -inf and `lowest` is inf."""
    began: float
    """The time at which this A/B comparison began, by the agent's clock."""
    ended: float
    """The time at which this A/B comparison ended. It equals `began` unless traffic is divided by time."""
    block_seconds: float
    coverage: Coverage = field(default_factory=Coverage)
    """The choices that the tested policy was offered."""


def encode_plan(plan: TrafficPlan) -> pb.Plan:
    return pb.Plan(**_as_plain(plan))


def _as_plain(value: TrafficPlan | Comparison) -> dict[str, Any]:
    fields = {key: item.tolist() if isinstance(item, np.ndarray) else item for key, item in vars(value).items()}
    return {**fields, "coverage": vars(value.coverage)}


def decode_plan(message: pb.Plan) -> TrafficPlan:
    return TrafficPlan(**_fields(message, challengers=tuple(message.challengers)))


def _fields(message: pb.Plan | pb.Comparison, **converted: Any) -> dict[str, Any]:
    fields = {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}
    coverage = message.coverage
    fields["coverage"] = Coverage(tuple(coverage.offers), tuple(coverage.lowest), tuple(coverage.highest))
    return fields | converted


def encode_comparison(comparison: Comparison) -> pb.Comparison:
    return pb.Comparison(**_as_plain(comparison))


def decode_comparison(message: pb.Comparison) -> Comparison:
    totals, counts, missing = (np.array(x, np.float64) for x in (message.totals, message.counts, message.missing))
    numbers = [*totals, message.began, message.ended, message.block_seconds]
    numbers += [*message.coverage.lowest, *message.coverage.highest]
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
