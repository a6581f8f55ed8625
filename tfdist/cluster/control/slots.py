"""A run's envs as numbered slots, and which worker has each. Plain state machines.

A slot's seeds and noise follow from its index and generation, whichever worker makes its env.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from tfdist.cluster.spec import Slot, even_share


class EnvSlots(Protocol):
    """Tasks are known by their names, which stay the same when a process is replaced."""

    def claim(self, name: str) -> list[Slot]:
        """The slots of a task that has just joined, in ascending order. No other task has any of them."""

    def note_ready(self, name: str) -> None:
        """It has made the envs that it claimed, and closed any others."""

    def note_lost(self, name: str) -> None:
        """Its episodes have been cut off, so its envs must start again from new seeds."""

    def leave(self, name: str) -> None:
        """It is not expected back soon."""

    def outdated(self) -> list[str]:
        """The tasks that should join again, because their slots have changed."""

    def missing_workers(self) -> int:
        """How many that have no name yet are still meant to join."""

    def stop_waiting(self) -> None:
        """Those are not coming."""

    def is_settled(self) -> bool:
        """Whether every env that the run should have has been claimed."""


class SlotsPerTask:
    """Each task has a block of slots of its own, so one that joins later adds envs to the run."""

    def __init__(self, expected: Mapping[str, int], size: int, indices: Iterator[int], ranked: int = 1) -> None:
        """Tasks that are not `expected` get `size` slots. Ranks go from 0 to 1 over each `ranked` indices."""
        self._size, self._indices, self._ranked = size, indices, ranked
        self._blocks = {name: list(itertools.islice(indices, count)) for name, count in expected.items()}
        self._generations = Counter[str]()

    def claim(self, name: str) -> list[Slot]:
        if name not in self._blocks:
            self._blocks[name] = list(itertools.islice(self._indices, self._size))
        return [
            Slot(index, self._generations[name], _rank(index % self._ranked, self._ranked), turn=position)
            for position, index in enumerate(self._blocks[name])
        ]

    def note_ready(self, name: str) -> None: ...

    def note_lost(self, name: str) -> None:
        self._generations[name] += 1

    def leave(self, name: str) -> None: ...

    def outdated(self) -> list[str]:
        return []

    def missing_workers(self) -> int:
        return 0

    def stop_waiting(self) -> None: ...

    def is_settled(self) -> bool:
        return True


class SharedSlots:
    """A fixed number of slots, spread evenly over whatever workers there are, with as few moves as possible.

    A slot goes to its new worker only once the old one has closed its env, which may hold a port or a licence.
    """

    def __init__(self, total: int, expected: Iterable[str], planned_workers: int) -> None:
        self._total, self._planned_workers = total, planned_workers
        self._generations = [0] * total
        self._assigned: dict[str, list[int]] = {name: [] for name in expected}
        self._claimed: dict[str, list[int]] = {}
        self._open: dict[str, set[int]] = {}  # the slots whose envs each worker may have open
        self._rebalance()

    def claim(self, name: str) -> list[Slot]:
        if name not in self._assigned:
            self._assigned[name] = []
            self._rebalance()
        self._claimed[name] = indices = sorted(self._assigned[name])
        self._open.setdefault(name, set()).update(indices)
        return [Slot(index, self._generations[index], _rank(index, self._total), _spread(index)) for index in indices]

    def note_ready(self, name: str) -> None:
        if self._open[name] != set(self._claimed[name]):
            self._open[name] = set(self._claimed[name])
            self._rebalance()

    def note_lost(self, name: str) -> None:
        for index in self._claimed.pop(name, ()):
            self._generations[index] += 1

    def leave(self, name: str) -> None:
        if name in self._assigned:
            self.note_lost(name)
            self._planned_workers = max(self._planned_workers - 1, 0)
            del self._assigned[name]
            self._open.pop(name, None)
            self._rebalance()

    def outdated(self) -> list[str]:
        """Those that gain slots wait until none is still closing, so that they make their envs only once more."""
        changed = [name for name, claimed in self._claimed.items() if claimed != sorted(self._assigned[name])]
        if any(self._open[name].difference(self._assigned[name]) for name in self._open):
            return [name for name in changed if set(self._claimed[name]).difference(self._assigned[name])]
        return changed

    def missing_workers(self) -> int:
        return max(self._planned_workers - len(self._assigned), 0)

    def stop_waiting(self) -> None:
        self._planned_workers = 0
        self._rebalance()

    def is_settled(self) -> bool:
        return sum(map(len, self._claimed.values())) == self._total and not self.outdated()

    def _rebalance(self) -> None:
        count = max(len(self._assigned), self._planned_workers)
        fullest_first = sorted(self._assigned, key=lambda name: -len(self._assigned[name]))
        shares = {name: even_share(self._total, count, position) for position, name in enumerate(fullest_first)}
        for name, share in shares.items():
            del self._assigned[name][share:]
        taken = set().union(*self._assigned.values())
        for name, share in shares.items():  # first, it takes back those that it has not closed yet
            own = sorted(self._open.get(name, set()) - taken)
            self._assigned[name] += own[: share - len(self._assigned[name])]
        taken = taken.union(*self._open.values())
        free = (index for index in range(self._total) if index not in taken)
        for name, share in shares.items():
            self._assigned[name] += itertools.islice(free, share - len(self._assigned[name]))


def _rank(index: int, count: int) -> float:
    return index / max(count - 1, 1)


def _spread(index: int) -> int:
    """The index with its bits reversed. In that order, any few envs in a row are spread over all the workers."""
    return int(f"{index:032b}"[::-1], 2)
