"""Finds the CPUs and memory that this process may use, which in a container are less than the machine has."""

import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def usable_cpus() -> int:
    """Returns the number of usable cores, given the CPU affinity and cgroup quota that `os.cpu_count` ignores."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and all(word.isdecimal() for word in quota):
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return cpus


def free_memory() -> int | None:
    """Returns the machine's available bytes of memory, or the cgroup's limit if that is less, or None if unknown."""
    words = _words(ROOT / "proc/meminfo")
    limits = [1024 * int(words[words.index("MemAvailable:") + 1])] if "MemAvailable:" in words else []
    for folder in _cgroups("memory"):
        found = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in found if word.isdecimal()]
    return min(limits, default=None)


def spare_memory() -> int | None:
    """Returns the bytes that can still be allocated: the least of free memory and each cgroup's unused allowance."""
    limits = [free_memory()]
    for folder in _cgroups("memory"):
        limit = _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes")
        used = sum(_field(folder / "memory.stat", name) for name in ("anon", "total_rss"))  # not the file cache
        limits.append(limit and max(limit - used, 0))
    return min((limit for limit in limits if limit is not None), default=None)


def spare_threads() -> int | None:
    """Returns how many more threads and processes this process's cgroups allow, or None if they set no limit."""
    counts = [(_number(folder / "pids.max"), _number(folder / "pids.current")) for folder in _cgroups("pids")]
    return min((limit - (used or 0) for limit, used in counts if limit), default=None)


def own_memory() -> int:
    """Returns the bytes of this process's resident anonymous memory (not mapped from files), or 0 if it is unknown."""
    return 1024 * _field(ROOT / "proc/self/status", "RssAnon:")


def memory_for_one_process() -> int | None:
    """Returns `free_memory()`, or the bytes left under this process's `ulimit -v` if that is less."""
    limits = [free_memory()]
    if sys.platform == "linux":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        used = sum(int(word) for word in _words(ROOT / "proc/self/statm")[:1]) * resource.getpagesize()
        limits.append(max(limit - used, 0) if limit >= 0 else None)
    return min((limit for limit in limits if limit is not None), default=None)


def seconds_blocked() -> float:
    """Reads a clock that advances only while this thread is blocked, as in a sleep or on I/O.

    On Linux, time spent waiting for a free core does not count.
    """
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(100).split()[1]) / 1e9
    except (OSError, IndexError):
        queued = 0.0
    return time.monotonic() - time.thread_time() - queued


def allow_open_files(count: int) -> None:
    """Raises the limit on open files to `count`, if allowed. The usual 1,024 are too few for a large cluster."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def tune_tensorflow() -> None:
    """Makes TensorFlow size its thread pools by the usable cores, unless its runtime has started."""
    if (cpus := usable_cpus()) < (os.cpu_count() or 1):
        for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, str(cpus))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup folder (version 1 or 2) and its parents, any of which may set a limit."""
    for line in _words(ROOT / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _number(path: Path) -> int | None:
    """Returns the number that a file holds, or None if the file is missing or says `max`."""
    return next((int(word) for word in _words(path) if word.isdecimal()), None)


def _field(path: Path, name: str) -> int:
    """Returns the number that follows `name` in a file of statistics, or 0 if there is none."""
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
