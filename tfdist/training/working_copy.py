"""The network that the chief trains, and the last snapshot that was made of it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tfdist.core.errors import ConfigError, TfdistError
from tfdist.core.snapshot import Snapshot
from tfdist.policy.network_set import NetworkSet, learning_networks
from tfdist.store import tracked as tracking

if TYPE_CHECKING:
    from tfdist.policy.network import Network


class WorkingCopy:
    def __init__(self, network: Network | NetworkSet, session: str, version: int, log: logging.Logger) -> None:
        self.network, self._log = network, log
        self.snapshot = network.snapshot(session, version)
        if name := self.snapshot.non_finite():
            raise ConfigError(f"model: {name} holds NaN or infinity before any training; check its initializer")
        self.show_warnings()

    def show_warnings(self) -> None:
        networks = learning_networks(self.network)
        for name, network in networks.items():
            while network.warnings:
                self._log.warning(f"the policy {name}: " * (len(networks) > 1) + network.warnings.pop(0))

    def next_version(self, metrics: Mapping[str, float], steps: int) -> Snapshot:
        """Makes the variables' values the next version. If they are not finite, it undoes the update and raises."""
        self.show_warnings()
        snapshot = self.network.snapshot(self.snapshot.session, self.snapshot.version + 1)
        if name := snapshot.non_finite():
            self._undo()
            bad = [key for key, value in metrics.items() if not np.isfinite(value)]
            raise TfdistError(
                f"the update at step {steps:,} made {', '.join([*bad, name])} NaN or infinite, so it was undone and "
                "not saved. Lower the learning rate, or check the loss and the size of the observations and rewards."
            )
        self.snapshot = snapshot
        return snapshot

    def _undo(self) -> None:
        is_joined = isinstance(self.network, NetworkSet)
        for name, network in learning_networks(self.network).items():
            tracking.load_weights(network, self.snapshot.weights_of(name) if is_joined else self.snapshot.weights)

    def has_unpublished_changes(self) -> bool:
        return self.network.snapshot(self.snapshot.session, self.snapshot.version).sha256() != self.snapshot.sha256()
