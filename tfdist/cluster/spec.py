"""The tasks of a run: which there are, and which of them the chief starts itself."""

from __future__ import annotations

import ipaddress
import itertools
from dataclasses import dataclass

from tfdist.cluster.resources import usable_cpus
from tfdist.config.addresses import split_address
from tfdist.config.schema import Config

_MOST_DEFAULT_ENVS = 8


@dataclass(frozen=True)
class Task:
    """One process of the cluster."""

    job: str
    index: int = 0
    process: int = 0
    """A worker task may run several processes."""
    address: str | None = None
    """Where a ps listens. With none, it takes a free port."""
    label: str | None = None
    """Stands for the job and index in the name of a task that the ClusterSpec does not list."""

    @property
    def name(self) -> str:
        stem = self.label or f"{self.job}-{self.index}"
        return f"{stem}.{self.process}" if self.process else stem


def is_loopback(address: str) -> bool:
    """By name alone, because DNS may not know the other hosts yet."""
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Placement:
    chief: str | None
    """The chief's address. With none, it takes a free loopback port."""
    envs: dict[Task, int]
    """Every task that is expected, in order, with its number of envs."""
    local: tuple[Task, ...]
    """Those that the chief starts."""
    envs_per_worker: int

    @property
    def private(self) -> bool:
        """Whether nothing may be reached from another host."""
        return self.chief is None or is_loopback(self.chief)

    def tasks(self, job: str) -> list[Task]:
        return [task for task in self.envs if task.job == job]

    def env_ranges(self) -> dict[Task, range]:
        """The env indices of each task."""
        ends = itertools.accumulate(self.envs.values())
        return {task: range(end - count, end) for (task, count), end in zip(self.envs.items(), ends, strict=True)}

    def is_local(self, job: str) -> bool:
        return any(task.job == job for task in self.local)


def place(config: Config, *, start_loopback_tasks: bool = False) -> Placement:
    """The chief starts each job that `config.cluster` leaves out and, if asked, the tasks listed on loopback."""
    cluster, listed = config.cluster, len(config.env) if isinstance(config.env, list) else None
    found: list[tuple[Task, bool]] = []

    def add_listed(job: str, processes: int = 1) -> None:
        for index, address in enumerate(getattr(cluster, job)):
            for process in range(processes):
                task = Task(job, index, process, address if job == "ps" else None)
                found.append((task, start_loopback_tasks and is_loopback(address)))

    if config.env is None:
        pass  # live agents bring the experience
    elif cluster.worker is None:
        wanted = listed or config.algorithm.unrolls
        workers = config.workers or min(usable_cpus(), wanted)
        if listed and config.envs_per_worker:
            workers = -(-listed // config.envs_per_worker)
        found += [(Task("worker", index), True) for index in range(workers)]
    else:
        add_listed("worker", config.worker_processes)
    workers = len(found) or (config.workers or 1) * config.worker_processes
    each = -(-listed // workers) if listed else min(-(-config.algorithm.unrolls // workers), _MOST_DEFAULT_ENVS)
    each = config.envs_per_worker or each
    envs = {task: max(len(range(i, listed, workers)), 1) if listed else each for i, (task, _) in enumerate(found)}

    if config.evaluation and cluster.evaluator:
        add_listed("evaluator")
    elif config.evaluation:
        found.append((Task("evaluator", label="evaluator"), True))
    if cluster.ps:
        add_listed("ps")
    else:
        found.append((Task("ps"), True))
    for task, _ in found:
        envs.setdefault(task, evaluation_envs(config, each) if task.job == "evaluator" else 0)
    chief = cluster.chief[0] if cluster.chief else None
    return Placement(chief, envs, tuple(task for task, local in found if local), each)


def spare_workers(config: Config, processes: int) -> str:
    """A warning, if a batch of the algorithm's has too few unrolls to go round."""
    unrolls = config.algorithm.unrolls
    if config.policy_lag or processes <= unrolls:
        return ""
    return (
        f"a batch is {unrolls} unrolls, so in lock-step only {unrolls} of the {processes} worker processes work at a "
        "time. Lower algorithm.unroll_steps, raise algorithm.batch_steps, or set max_policy_lag above 0."
    )


def evaluation_envs(config: Config, envs_per_worker: int) -> int:
    """As many as a worker has, so that evaluation is no heavier; or one of each, if they are listed."""
    source = config.evaluation.env or config.env
    return len(source) if isinstance(source, list) else min(config.evaluation.episodes, envs_per_worker)
