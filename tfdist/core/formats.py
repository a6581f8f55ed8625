"""The version numbers of the file formats that tfdist stores and sends to live agents. See docs/formats.md."""

from __future__ import annotations

from tfdist.core.errors import ConfigError

FORMAT = 1
"""The format version of run directories, checkpoints, serialized policy graphs and snapshots of weights."""

ENCODED_PROGRAM_FORMAT = 2
"""The format version of a serialized policy with sets, raw table values or named actions. Others use `FORMAT`."""

PARTED_CHECKPOINT_FORMAT = 2
"""The format version of a checkpoint whose replay lies in files beside it. Others use `FORMAT`."""

GATE_FORMAT = 2
RECORD_FORMAT = 2

SWEEP_FORMAT = 2
"""The format version of a sweep with several seeds for each trial. Others use 1."""

NETWORK_REVISION = 5
"""The revision of the default network and the normalisers for new runs. A run keeps the one that it started with."""

LAST_PLAIN_Q_REVISION = 3
"""The last network revision whose default Q-network has two layers of 256 units, with no layer normalisation."""

LAST_PLAIN_CROSSQ_REVISION = 4
"""The last network revision under which CrossQ has its full discount from the start, and SAC's target entropy."""

LAST_RAW_CRITICS_REVISION = 4
"""The last network revision under which the critics of a user's model get raw observations whenever the model does."""

ONLY_POLICY = "policy"
"""The name of a run's policy, if the run has one policy and does not name it."""


class LaterFormat(ConfigError):
    """Raised for a file that a newer tfdist wrote. The file is not damaged, so it must not be replaced."""


def check_format(found: object, what: object, newest: int = FORMAT) -> None:
    if not isinstance(found, int) or found > newest:
        raise LaterFormat(f"{what} has format {found}, but this tfdist reads up to {newest}; upgrade tfdist")
