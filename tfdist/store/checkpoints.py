"""Checkpoints: one zip file each, which holds no pickle and needs no model code. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from tfdist.config.policies import stored_for_policy
from tfdist.core.errors import ConfigError
from tfdist.core.formats import FORMAT, check_format
from tfdist.core.snapshot import Snapshot
from tfdist.policy.policy_set import AnyProgram, PolicySet, policy_name, read_program, split
from tfdist.policy.program import Program
from tfdist.store import arrays
from tfdist.store.files import explaining, replacing, strict_json

BEST, PINNED, PROMOTED = "best.zip", "pinned.zip", "promoted.zip"

P = TypeVar("P", bound=AnyProgram, covariant=True)


class Damaged(ConfigError):
    """A checkpoint's bytes have changed since it was written."""


@dataclass(frozen=True)
class Checkpoint(Generic[P]):
    program: P
    snapshot: Snapshot
    about: dict[str, Any]
    """Counters, and whatever else is plain data."""
    state: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Optimizers, normalisers, replay and tracked objects."""
    unevaluated: Sequence[Snapshot] = ()
    """Snapshots that still wait for an evaluation."""

    @property
    def network_revision(self) -> int:
        return int(self.about.get("network_revision", 1))

    def of_policy(self, wanted: str | None, how: str = "policy={!r}") -> Checkpoint[Program]:
        """As if the run had had no other. See `policy_name`."""
        name, about, state = policy_name(self.program, wanted, how), self.about, self.state
        if isinstance(self.program, PolicySet):
            about = {**about, "policy": name, "settings": stored_for_policy(about.get("settings") or {}, name)}
            state = arrays.under(state, f"{name}.")
        return Checkpoint(*split(self.program, self.snapshot)[name], about, state)

    def serving(self, name: str) -> Checkpoint[Program]:
        """What another run's policy takes from this one: the policy of that name, or else the only one that learned."""
        if not isinstance(self.program, PolicySet):
            return self.of_policy(None)
        names = list(self.program.programs)
        if name not in names and len(self.program.cast.learners) > 1:
            raise ConfigError(f"its run has the policies {', '.join(names)}, and no {name}; use one of those names")
        return self.of_policy(name if name in names else None)

    def write(self, path: Path) -> None:
        about = {"format": FORMAT, **self.about, "state": list(self.state), "unevaluated": len(self.unevaluated)}
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("checkpoint.json", strict_json(about, indent=2))
            archive.writestr("snapshot.bin", self.snapshot.data)
            for name, data in self.program.to_checkpoint_files().items():
                archive.writestr(f"program/{name}", data)
            for position, snapshot in enumerate(self.unevaluated):
                archive.writestr(f"unevaluated/{position}.bin", snapshot.data)
            for position, array in enumerate(self.state.values()):
                with archive.open(f"state/{position}.npy", "w", force_zip64=True) as entry:
                    arrays.write_array(entry, array)

    @classmethod
    def read(cls, path: Path, policy_only: bool = False) -> Checkpoint:
        """Raises `Damaged` unless all that it returns is as it was written."""
        try:
            with contextlib.ExitStack() as stack:
                checkpoint = cls._from_archive(stack.enter_context(zipfile.ZipFile(path)), path, policy_only)
                if checkpoint.state:
                    stack.pop_all()  # the state reads from the archive, which closes once the state is freed
                return checkpoint
        except ConfigError:
            raise
        except PermissionError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from None
        except Exception as error:  # `zipfile` has many ways to fail on a changed header
            raise Damaged(f"{path} is not a whole tfdist checkpoint ({error})") from None

    @classmethod
    def _from_archive(cls, archive: zipfile.ZipFile, path: Path, policy_only: bool) -> Checkpoint:
        about = json.loads(archive.read("checkpoint.json"))
        check_format(about["format"], path)
        for entry in archive.infolist():
            archive.open(entry).close()  # compares the two copies of its name, which no checksum covers
        names = [name for name in archive.namelist() if name.startswith("program/")]
        program: Any = read_program({name.partition("/")[2]: archive.read(name) for name in names})
        snapshot = Snapshot.unpack(archive.read("snapshot.bin"))
        if policy_only:
            return cls(program, snapshot, about)
        entries = {key: archive.getinfo(f"state/{position}.npy") for position, key in enumerate(about["state"])}
        for entry in entries.values():
            arrays.verify(archive, entry)
        waiting = [Snapshot.unpack(archive.read(f"unevaluated/{i}.bin")) for i in range(about["unevaluated"])]
        return cls(program, snapshot, about, arrays.StoredArrays(archive, entries), waiting)


def newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.zip"), reverse=True)


def save(checkpoint: Checkpoint, folder: Path, keep: int) -> Path:
    path = folder / f"step-{checkpoint.about['counters']['steps']:012d}.zip"
    checkpoint.write(path)
    with explaining(folder):
        for later in (other for other in newest_first(folder) if other > path):
            later.rename(later.with_suffix(".damaged"))  # the resume passed it over
        for old in newest_first(folder)[keep:]:
            old.unlink()
    return path


def read_latest(folder: Path, warn: Callable[[str], None], policy_only: bool = False) -> Checkpoint | None:
    """The newest checkpoint that is whole. Raises if there are some and none is."""
    paths = newest_first(folder)
    for path in paths:
        try:
            return Checkpoint.read(path, policy_only)
        except Damaged as error:
            if path == paths[-1]:
                raise Damaged(f"{error}, and none is older. Restore it, or name another directory.") from None
            warn(f"{error}; using the one before it.")
    return None


def latest_about(folder: Path) -> dict[str, Any]:
    """The plain data of the newest checkpoint in which that can be read, or nothing."""
    for path in newest_first(folder):
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
            return dict(json.loads(archive.read("checkpoint.json")))
    return {}
