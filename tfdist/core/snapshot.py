"""One version of the global policy's variables, as a single run of bytes.

The layout is an 8-byte little-endian length, a JSON header of that length, and the arrays' raw data.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tfdist.core.formats import FORMAT, check_format
from tfdist.core.spaces import all_finite, dtype_name

_ALIGNMENT = 16
PRIVILEGED_CRITIC = "privileged_critic"
"""The scope in which the variables of a critic that sees more than its policy are named."""
ADDED_VALUE = "value"
"""The scope in which the variables of the value network that is added to a user's model are named."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The values of all of a policy's variables at one version."""

    session: str
    """The id of the chief's launch that published this snapshot. Versions from different launches are unrelated."""
    version: int
    names: tuple[str, ...]
    weights: tuple[np.ndarray, ...]
    data: bytes
    """The whole snapshot as bytes. The arrays in `weights` are read-only views of these bytes."""

    @classmethod
    def pack(cls, session: str, version: int, names: Sequence[str], weights: Sequence[np.ndarray]) -> Snapshot:
        entries = []
        chunks = []
        offset = 0
        for name, array in zip(names, weights, strict=True):
            entries.append({"name": name, "dtype": dtype_name(array.dtype), "shape": array.shape, "offset": offset})
            padding = -array.nbytes % _ALIGNMENT
            chunks += [array.tobytes(), bytes(padding)]
            offset += array.nbytes + padding
        header = json.dumps({"format": FORMAT, "session": session, "version": version, "weights": entries}).encode()
        header += b" " * (-(8 + len(header)) % _ALIGNMENT)
        return cls.unpack(b"".join([len(header).to_bytes(8, "little"), header, *chunks]))

    @classmethod
    def unpack(cls, data: bytes) -> Snapshot:
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        check_format(header["format"], "the snapshot")
        weights: tuple[np.ndarray, ...] = tuple(
            np.ndarray(entry["shape"], entry["dtype"], data, start + entry["offset"]) for entry in header["weights"]
        )
        names = tuple(entry["name"] for entry in header["weights"])
        return cls(header["session"], header["version"], names, weights, data)

    @classmethod
    def join(cls, session: str, version: int, parts: Mapping[str, Snapshot]) -> Snapshot:
        """Packs several snapshots as one. `parts` maps a prefix for the variables' names to each snapshot."""
        if list(parts) == [""]:
            return parts[""]
        names = [prefix + name for prefix, part in parts.items() for name in part.names]
        return cls.pack(session, version, names, [array for part in parts.values() for array in part.weights])

    def part(self, prefix: str) -> Snapshot:
        """Returns a snapshot of only the variables whose names start with `prefix`, without that prefix."""
        if not prefix:
            return self
        names = [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)]
        return self.pack(self.session, self.version, names, self.weights_under(prefix))

    def weights_under(self, prefix: str) -> list[np.ndarray]:
        return [array for name, array in zip(self.names, self.weights, strict=True) if name.startswith(prefix)]

    @property
    def name(self) -> str:
        """The snapshot's unique name. A version's number alone is not unique, since a resume may use it again."""
        return f"{self.session}:{self.version}"

    def sha256(self) -> str:
        """Returns the SHA-256 digest of the weights, without their names or version."""
        digest = hashlib.sha256()
        for array in self.weights:
            digest.update(array.tobytes())
        return digest.hexdigest()

    def non_finite(self) -> str | None:
        """Returns the name of the first variable that holds NaN or infinity, or None."""
        pairs = zip(self.names, self.weights, strict=True)
        return next((name for name, array in pairs if array.dtype.kind not in "biu" and not all_finite(array)), None)


def has_normalizer(snapshot: Snapshot) -> bool:
    """Checks whether the policy normalises its observations. A critic's own normaliser does not count."""
    of_critics = f"{PRIVILEGED_CRITIC}/", f"{ADDED_VALUE}/"
    return any("normalizer_" in name and not name.startswith(of_critics) for name in snapshot.names)


def is_of_privileged_critic(name: str) -> bool:
    """Checks by its name whether a variable belongs to a critic that sees more of the observation than the policy."""
    return name.startswith(f"{PRIVILEGED_CRITIC}/")
