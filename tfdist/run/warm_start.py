"""Finds what another run has learned, for a new run to start from."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from tfdist.run.checkpoints import Checkpoint, Damaged, find_checkpoint, read_latest


def read_warm_start(location: Path, warn: Callable[[str], None]) -> Checkpoint:
    """A file that holds only a policy, such as best.zip, gets the state of its run's latest checkpoint beside it."""
    checkpoint = find_checkpoint(location, False, warn, policy_only=False)
    if "counters" in checkpoint.about:
        return checkpoint
    with contextlib.suppress(Damaged):
        latest = read_latest(location.expanduser().parent, warn)
        if latest and latest.about.get("run_id") == checkpoint.about.get("run_id"):
            return dataclasses.replace(checkpoint, state=latest.state)
    return checkpoint
