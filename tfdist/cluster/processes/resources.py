"""What this process may really use, which in a container is less than the machine has."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def usable_cpus() -> int:
    """Cores by affinity, or by the cgroup quota if that is less. `os.cpu_count` ignores both."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and all(word.isdecimal() for word in quota):
            cpus = min(cpus, math.ceil(int(quota[0]) / int(quota[1])))
    return cpus


def free_memory() -> int | None:
    """Bytes that the machine has available, or the cgroup's limit if that is less. None if neither is known."""
    words = _words(ROOT / "proc/meminfo")
    limits = [1024 * int(words[words.index("MemAvailable:") + 1])] if "MemAvailable:" in words else []
    for folder in _cgroups("memory"):
        found = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in found if word.isdecimal()]
    return min(limits, default=None)


def memory_for_one_process() -> int | None:
    """`free_memory`, or what is left under this process's own limit (`ulimit -v`) if that is less."""
    limits = [free_memory()]
    if sys.platform == "linux":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        used = sum(int(word) for word in _words(ROOT / "proc/self/statm")[:1]) * resource.getpagesize()
        limits.append(max(limit - used, 0) if limit >= 0 else None)
    return min((limit for limit in limits if limit is not None), default=None)


def seconds_blocked() -> float:
    """A clock that runs while this thread waits for anything but a core. Only Linux can leave that wait out."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(100).split()[1]) / 1e9
    except (OSError, IndexError):
        queued = 0.0
    return time.monotonic() - time.thread_time() - queued


def allow_open_files(count: int) -> None:
    """The usual soft limit, 1,024, is too few for a large cluster's connections."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def tune_tensorflow() -> None:
    """Sets defaults that TensorFlow reads when its runtime starts. A running one is left as it is."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if (cpus := usable_cpus()) < (os.cpu_count() or 1):
        for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, str(cpus))


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup folder and its parents, any of which may set a limit, in version 2 and 1."""
    for line in _words(ROOT / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount = ROOT / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
