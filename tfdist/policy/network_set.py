"""The chief's working copies of the policies for an env with several agents."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfdist.config.policies import ONLY_POLICY
from tfdist.core.snapshot import Snapshot
from tfdist.envs.multiagent.cast import Cast
from tfdist.policy.policy_set import AnyProgram, PolicySet
from tfdist.policy.program import Program

if TYPE_CHECKING:
    from tfdist.policy.network import Network


@dataclass(frozen=True)
class NetworkSet:
    cast: Cast
    networks: Mapping[str, Network]
    frozen: Mapping[str, tuple[Program, Snapshot]]

    def snapshot(self, session: str, version: int) -> Snapshot:
        parts = {name: network.snapshot(session, version) for name, network in self.networks.items()}
        return Snapshot.join(session, version, parts | {name: own for name, (_, own) in self.frozen.items()})


def learning_networks(network: Network | NetworkSet) -> Mapping[str, Network]:
    return network.networks if isinstance(network, NetworkSet) else {ONLY_POLICY: network}


def trace(network: Network | NetworkSet, snapshot: Snapshot, inference: str, note: Callable[[str], None]) -> AnyProgram:
    from tfdist.policy.tracing import trace_policy

    if not isinstance(network, NetworkSet):
        return trace_policy(network, snapshot.weights, inference, note)
    programs = {name: program for name, (program, _) in network.frozen.items()}
    for name, own in network.networks.items():
        programs[name] = trace_policy(own, snapshot.weights_of(name), inference, note)
    return PolicySet(network.cast, {name: programs[name] for name in network.cast.roles})
