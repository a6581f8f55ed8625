"""The version of what tfdist stores and hands to agents. See docs/formats.md."""

from __future__ import annotations

from tfdist.errors import ConfigError

FORMAT = 1

NETWORK_REVISION = 2
"""How new runs build the default network and the normalisers. A run keeps the revision that it started with."""


def check_format(found: object, what: object) -> None:
    if not isinstance(found, int) or found > FORMAT:
        raise ConfigError(f"{what} has format {found}, but this tfdist reads up to {FORMAT}; upgrade tfdist")
