"""Writes and reads checkpoints. Each is a zip file with no pickle, which needs no model code; see docs/formats.md."""

from __future__ import annotations

import contextlib
import copy
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tfdist.config.policies import stored_for_policy
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.formats import FORMAT, PARTED_CHECKPOINT_FORMAT, check_format
from tfdist.core.snapshot import Snapshot
from tfdist.policy.program import Program, Programs
from tfdist.store import replay_parts
from tfdist.store.files import Damaged, explaining, replacing, strict_json
from tfdist.store.migrations import migrate_about
from tfdist.store.replay_parts import Ring, RingSave, StoredRing

BEST = "best.zip"
PINNED = "pinned.zip"
PROMOTED = "promoted.zip"

_AMENDMENTS = "/amendments/"  # no tracked object's name holds a slash
_PIECE_BYTES = 2**20  # arrays are written and read in pieces, since a replay buffer may take gigabytes


@dataclass(frozen=True)
class StoredPolicy:
    """One policy taken from a checkpoint, with its own graph, weights, metadata and training state."""

    program: Program
    snapshot: Snapshot
    about: dict[str, Any]
    state: Mapping[str, np.ndarray]

    @property
    def network_revision(self) -> int:
        return int(self.about["network_revision"])


@dataclass(frozen=True)
class Checkpoint:
    """The contents of one checkpoint file: a run's policies at one version, and the state to train on from there."""

    programs: Programs
    snapshot: Snapshot
    about: dict[str, Any]
    """The checkpoint's metadata: the run's counters, its settings, and everything else that is not an array."""
    state: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The arrays of the optimizers, the normalisers, the replay and the user's tracked objects."""
    unevaluated: Sequence[Snapshot] = ()
    """The weights of the policy versions that were still waiting for their evaluation when the checkpoint was saved."""
    replays: Mapping[str, StoredRing] = field(default_factory=dict)
    """The replay buffers, by name, that are large enough to be stored in separate files beside the checkpoint.

    In a checkpoint that was read from disk, their arrays are also available through `state`.
    """

    def of_policy(self, wanted: str | None = None, how: str = "policy={!r}") -> StoredPolicy:
        """Returns the checkpoint's policy named `wanted`, or with None, the only policy that was trained."""
        mapping = self.programs.mapping
        name = mapping.select(wanted, how)
        about = self.about
        if prefix := mapping.prefix(name, "."):
            about = {**about, "policy": name, "settings": stored_for_policy(about.get("settings") or {}, name)}
        return StoredPolicy(*self.programs.one(name, self.snapshot), about, under(self.state, prefix))

    def best_match(self, name: str) -> StoredPolicy:
        """Returns the policy for a warm start: the one called `name`, or else the checkpoint's only trained policy."""
        names = list(self.programs.by_policy)
        if name not in names and len(self.programs.mapping.learners) > 1:
            raise ConfigError(f"its run has the policies {', '.join(names)}, and no {name}; use one of those names")
        return self.of_policy(name if name in names else None)

    def write(self, path: Path) -> None:
        state = dict(self.state)
        about = {"format": FORMAT, **self.about}
        if self.replays:
            about["format"] = PARTED_CHECKPOINT_FORMAT
            about["replays"] = {name: replay.to_json() for name, replay in self.replays.items()}
        for name, replay in self.replays.items():
            state |= {f"{_AMENDMENTS}{name}/{key}": array for key, array in replay.amendments.items()}
        about |= {"state": list(state), "unevaluated": len(self.unevaluated)}
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("checkpoint.json", strict_json(about, indent=2))
            archive.writestr("snapshot.bin", self.snapshot.data)
            for name, data in self.programs.to_files(Program.to_checkpoint_files).items():
                archive.writestr(f"program/{name}", data)
            for position, snapshot in enumerate(self.unevaluated):
                archive.writestr(f"unevaluated/{position}.bin", snapshot.data)
            for position, array in enumerate(state.values()):
                with archive.open(f"state/{position}.npy", "w", force_zip64=True) as entry:
                    _write_array(entry, array)

    @classmethod
    def read(cls, path: Path, policy_only: bool = False) -> Checkpoint:
        """Reads a checkpoint file, and raises `Damaged` if any part that is read has changed since it was written."""
        try:
            with contextlib.ExitStack() as stack:
                checkpoint = cls._from_archive(stack.enter_context(zipfile.ZipFile(path)), path, policy_only)
                if checkpoint.state:
                    stack.pop_all()  # the state reads from the archive, which closes once the state is freed
                return checkpoint
        except ConfigError:
            raise
        except PermissionError as error:
            raise ConfigError(f"cannot read {one_line(path)}: {error.strerror}") from None
        except Exception as error:  # `zipfile` has many ways to fail on a changed header
            raise Damaged(f"{one_line(path)} is not a whole tfdist checkpoint ({error})") from None

    @classmethod
    def _from_archive(cls, archive: zipfile.ZipFile, path: Path, policy_only: bool) -> Checkpoint:
        stored = json.loads(archive.read("checkpoint.json"))
        check_format(stored["format"], path, PARTED_CHECKPOINT_FORMAT)
        about = migrate_about(stored)
        for entry in archive.infolist():
            archive.open(entry).close()  # compares the two copies of its name, which no checksum covers
        names = [name for name in archive.namelist() if name.startswith("program/")]
        programs = Programs.from_files({name.partition("/")[2]: archive.read(name) for name in names})
        snapshot = Snapshot.unpack(archive.read("snapshot.bin"))
        if policy_only:
            return cls(programs, snapshot, about)
        entries = {key: archive.getinfo(f"state/{position}.npy") for position, key in enumerate(about["state"])}
        for entry in entries.values():
            with archive.open(entry) as file:
                while file.read(_PIECE_BYTES):  # `zipfile` verifies the checksum once an entry is read to its end
                    pass
        waiting = [Snapshot.unpack(archive.read(f"unevaluated/{i}.bin")) for i in range(about["unevaluated"])]
        own = StoredArrays(archive, entries)
        replays = {
            name: StoredRing.from_json(data, path.parent / replay_parts.FOLDER, own.under(f"{_AMENDMENTS}{name}/"))
            for name, data in about.get("replays", {}).items()
        }
        columns = {f"{name}/{key}": _Column(replay, key) for name, replay in replays.items() for key in replay.shapes}
        return cls(programs, snapshot, about, StoredArrays(archive, {**entries, **columns}), waiting, replays)

    def damaged_files(self) -> set[str]:
        """Returns the names of the checkpoint's damaged replay files. Raises `Damaged` if one has no intact copy."""
        return {name for replay in self.replays.values() for name in replay.damaged_files()}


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


class CheckpointWriter:
    """Saves a run's checkpoints. For a large replay buffer, it writes only the rows that no earlier checkpoint has."""

    def __init__(self, keep: int, resumed: Checkpoint | None) -> None:
        self._keep = keep
        # The kept checkpoints share their parts. With two copies of each, one damaged file costs none of them.
        self._copies = min(keep, 2)
        self._replays = resumed.replays if resumed else {}
        self._damaged = resumed.damaged_files() if resumed else set()
        self._stamps: dict[str, tuple[int, int]] = {}
        for replay in self._replays.values():
            self._note_changed_files(replay.folder)

    def _note_changed_files(self, parts_folder: Path) -> None:
        """Counts as damaged each file of a replay that has changed since this writer first saw it."""
        stamps = replay_parts.file_stamps(parts_folder)
        self._stamps = {name: self._stamps.get(name, stamp) for name, stamp in stamps.items()}
        self._damaged |= {name for name, stamp in stamps.items() if stamp != self._stamps[name]}

    def prepare(self, checkpoint: Checkpoint, rings: Mapping[str, Ring], folder: Path) -> Callable[[], Path]:
        """Returns a function that writes `checkpoint` into `folder` and returns the file's path. Call it exactly once.

        `rings` are the large replay buffers to save with it, in their current state. If there are any, another thread
        may call the function while training continues.
        """
        if rings:
            state = {name: np.array(array) for name, array in checkpoint.state.items()}
            checkpoint = replace(checkpoint, about=copy.deepcopy(checkpoint.about), state=state)
        parts_folder = folder / replay_parts.FOLDER
        with explaining(parts_folder):
            self._note_changed_files(parts_folder)
            saves = {
                name: RingSave(ring, self._replays.get(name), parts_folder, self._copies, self._damaged)
                for name, ring in rings.items()
            }
        return lambda: self._write(checkpoint, saves, folder)

    def _write(self, checkpoint: Checkpoint, saves: Mapping[str, RingSave], folder: Path) -> Path:
        try:
            kept = [name for one in saves.values() for part in one.kept_parts for name in part.files]
            _remove_unused_parts(folder, kept)  # such as those of a save that failed, whose room this one may need
            replays = {name: one.write() for name, one in saves.items()}
        finally:
            for one in saves.values():
                one.release()
        path = save(replace(checkpoint, replays=replays), folder, self._keep)
        self._replays = replays
        _remove_unused_parts(folder)
        self._note_changed_files(folder / replay_parts.FOLDER)
        return path


def _remove_unused_parts(folder: Path, also_needed: Sequence[str] = ()) -> None:
    if not (folder / replay_parts.FOLDER).is_dir():
        return
    needed = set(also_needed)
    for path in newest_first(folder):
        try:
            replays = _stored_about(path).get("replays", {})
        except Exception:  # it may be whole, and only out of reach for now; a damaged one is soon too old to keep
            return
        needed.update(name for replay in replays.values() for *_, files in replay["parts"] for name in files)
    with explaining(folder):
        replay_parts.remove_other_files(folder / replay_parts.FOLDER, needed)


def read_latest(
    folder: Path, warn: Callable[[str], None], policy_only: bool = False, needs_replay: bool = True
) -> Checkpoint | None:
    """Returns the newest undamaged checkpoint in a folder, or None if it has no checkpoint.

    Raises if all are damaged. Unless it `needs_replay`, the files of a large replay are not looked at.
    """
    paths = newest_first(folder)
    for path in paths:
        try:
            checkpoint = Checkpoint.read(path, policy_only)
            return _with_whole_replays(checkpoint, path, warn) if needs_replay else checkpoint
        except Damaged as error:
            if path == paths[-1]:
                raise Damaged(f"{error}, and none is older. Restore it, or name another directory.") from None
            warn(f"{error}; using the one before it.")
    return None


def _with_whole_replays(checkpoint: Checkpoint, path: Path, warn: Callable[[str], None]) -> Checkpoint:
    try:
        damaged = checkpoint.damaged_files()
    except Damaged as error:
        raise Damaged(f"{one_line(path)} is not whole: {error}") from None
    if damaged:
        first = one_line(path.parent / replay_parts.FOLDER / min(damaged))
        more = f", and so are {len(damaged) - 1} more" if len(damaged) > 1 else ""
        warn(f"{first} is missing or damaged{more}. Another file holds the same steps, so nothing is lost.")
    return checkpoint


def latest_about(folder: Path) -> dict[str, Any]:
    """Returns the metadata (checkpoint.json) of a folder's newest readable checkpoint as stored, or an empty dict."""
    for path in newest_first(folder):
        with contextlib.suppress(Exception):
            return _stored_about(path)
    return {}


def _stored_about(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        return dict(json.loads(archive.read("checkpoint.json")))


def _write_array(entry: IO[bytes], array: np.ndarray) -> None:
    """Writes an array in the .npy format, without copying it if it is contiguous."""
    array = np.asarray(array, order="C")
    if array.dtype.kind not in "biuf":
        np.lib.format.write_array(entry, array, allow_pickle=False)
        return
    np.lib.format.write_array_header_1_0(entry, np.lib.format.header_data_from_array_1_0(array))
    for piece in _pieces(array):
        entry.write(piece)


def _pieces(array: np.ndarray) -> Iterator[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]


class _Column(NamedTuple):
    """Refers to one array of a large replay buffer that is stored in separate files."""

    replay: StoredRing
    name: str


class StoredArrays(Mapping[str, np.ndarray]):
    """A checkpoint's arrays by name, each read on demand. The file stays open, so the run may delete it meanwhile."""

    def __init__(self, archive: zipfile.ZipFile, entries: Mapping[str, zipfile.ZipInfo | _Column]) -> None:
        self._archive = archive
        self._entries = entries

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        if isinstance(entry, _Column):
            return entry.replay.read(entry.name)
        with self._archive.open(entry) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def under(self, prefix: str) -> StoredArrays:
        """Returns the arrays whose names start with `prefix`, with that prefix removed from their names."""
        entries = {name.removeprefix(prefix): entry for name, entry in self._entries.items() if name.startswith(prefix)}
        return StoredArrays(self._archive, entries)

    def read_into(self, name: str, target: np.ndarray) -> None:
        """Reads a stored array into `target`, with no second copy in memory if their layouts agree."""
        entry = self._entries[name]
        if isinstance(entry, _Column):
            entry.replay.read(entry.name, target)
            return
        with self._archive.open(entry) as file:
            if np.lib.format.read_magic(file) == (1, 0) and target.flags.c_contiguous:
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
                if (shape, fortran_order, dtype) == (target.shape, False, target.dtype):
                    for piece in _pieces(target):
                        piece[:] = file.read(len(piece))
                    return
        target[...] = self[name]


def under(state: Mapping[str, np.ndarray], prefix: str) -> Mapping[str, np.ndarray]:
    """Returns the arrays whose names start with `prefix`, with that prefix removed from their names."""
    if isinstance(state, StoredArrays):
        return state.under(prefix)
    return {key.removeprefix(prefix): array for key, array in state.items() if key.startswith(prefix)}
