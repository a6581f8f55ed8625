"""Works out which tasks a run has, how many envs each has, and which tasks the chief starts itself."""

from __future__ import annotations

import ipaddress
import itertools
from dataclasses import dataclass, replace

from tfdist.cluster.processes.resources import usable_cpus
from tfdist.config.env_counts import envs_at_a_time, how_to_step, with_batches_for_envs
from tfdist.config.schema import Config
from tfdist.config.sections import USUAL_EPISODES
from tfdist.config.values import split_address

_MOST_DEFAULT_ENVS = 8  # in each worker, where the envs follow the workers
_MOST_LOCK_STEP_ENVS = 16  # in the whole run

FIXED_FOR_GRADIENTS = "It stays fixed, since each worker computes the gradient of its own envs."


@dataclass(frozen=True)
class Task:
    """One process of the cluster."""

    job: str
    index: int = 0
    process: int = 0
    """The index of this process within its worker task, since one worker task may run several processes."""
    address: str | None = None
    """The address at which this task listens if it is a parameter server. With None, it takes a free port."""
    label: str | None = None
    """The name of a task that the ClusterSpec does not list, used in place of its job and index."""

    @property
    def has_envs(self) -> bool:
        return self.job in ("worker", "evaluator")

    @property
    def name(self) -> str:
        stem = self.label or f"{self.job}-{self.index}"
        return f"{stem}.{self.process}" if self.process else stem


@dataclass(frozen=True)
class Slot:
    """The identity of one of a run's envs. It fixes the env's seeds and noise, whichever worker makes the env."""

    index: int
    generation: int = 0
    """The number of times that the env has been lost since the chief started. Each generation has other seeds."""
    rank: float = 0.0
    """The env's place among the run's envs, from 0 to 1, which sets how much it explores."""
    turn: int = 0
    """The env's place in the order in which envs take turns, when a batch does not need them all."""


def is_loopback(address: str) -> bool:
    """Returns True if an address is on loopback. No name is looked up, since DNS may not know the other hosts yet."""
    host = split_address(address)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Placement:
    """The tasks that a run expects, with the envs of each, and where they run."""

    chief: str | None
    """The chief's address. With None, the chief takes a free loopback port."""
    envs: dict[Task, int]
    """The number of envs of each task that the run expects, in the tasks' order."""
    local: tuple[Task, ...]
    """The tasks that the chief starts itself."""
    envs_per_worker: int
    """The largest number of envs that one worker has."""
    planned_workers: int
    """The number of worker processes that are listed, or that are meant to join without being listed."""
    is_in_process: bool = False
    """True if the worker and the evaluator run inside the learner's process, with no parameter server."""
    is_usual: bool = False
    """True if no setting says how the envs are spread, so that there is a worker for each core."""
    is_provisional: bool = False
    """True if the workers and evaluators are still to be chosen, by timing an env."""

    @property
    def training_envs(self) -> int:
        return sum(self.envs[task] for task in self.tasks("worker"))

    @property
    def first_tasks(self) -> list[Task]:
        """The tasks that the chief starts at once. While the placement is provisional, none of them has envs."""
        return [task for task in self.local if not (task.has_envs and self.is_provisional)]

    @property
    def private(self) -> bool:
        """True if the chief can be reached only from its own host."""
        return self.chief is None or is_loopback(self.chief)

    def tasks(self, job: str) -> list[Task]:
        return [task for task in self.envs if task.job == job]

    def env_ranges(self) -> dict[Task, range]:
        """Returns the env indices of each task."""
        ends = itertools.accumulate(self.envs.values())
        return {task: range(end - count, end) for (task, count), end in zip(self.envs.items(), ends, strict=True)}

    def is_local(self, job: str) -> bool:
        return any(task.job == job for task in self.local)

    def spread(self, workers: int, spreads_evaluation: bool) -> Placement:
        """Returns a placement of the same envs on `workers` workers, with an evaluator for each env if asked."""
        total = self.training_envs
        envs = {Task("worker", index): even_share(total, workers, index) for index in range(workers)}
        for task in self.tasks("evaluator"):
            if spreads_evaluation and self.envs[task] > 1:
                envs |= {Task("evaluator", index): 1 for index in range(self.envs[task])}
            else:
                envs[task] = self.envs[task]
        envs |= {task: 0 for task in self.envs if not task.has_envs}
        return replace(
            self,
            envs=envs,
            local=tuple(task for task in envs if task in self.local or (task.has_envs and self.is_local(task.job))),
            envs_per_worker=-(-total // workers),
            planned_workers=workers,
        )


def place(config: Config, *, start_loopback_tasks: bool = False) -> Placement:
    """Returns a run's tasks and their envs. The chief starts unlisted jobs itself and, if asked, tasks on loopback."""
    cluster = config.cluster
    local = []

    def listed(job: str, processes: int = 1) -> list[Task]:
        tasks = []
        for index, address in enumerate(getattr(cluster, job)):
            tasks += [Task(job, index, process, address if job == "ps" else None) for process in range(processes)]
            if start_loopback_tasks and is_loopback(address):
                local.extend(tasks[-processes:])
        return tasks

    def started(tasks: list[Task]) -> list[Task]:
        local.extend(tasks)
        return tasks

    total = len(config.env) if isinstance(config.env, list) else config.envs
    if not config.source.has_envs:
        workers = []
    elif cluster.worker is None:
        workers = started([Task("worker", index) for index in range(_local_workers(config, total))])
    else:
        workers = listed("worker", config.worker_processes)
    count = len(workers) or (config.workers or 1) * config.worker_processes
    default = -(-total // count) if total else min(-(-config.algorithm.unrolls // count), _MOST_DEFAULT_ENVS)
    each = config.envs_per_worker or default
    if config.envs:
        envs = {task: even_share(config.envs, count, position) for position, task in enumerate(workers)}
    elif total:
        envs = {task: max(even_share(total, count, position), 1) for position, task in enumerate(workers)}
    else:
        envs = dict.fromkeys(workers, each)

    if config.evaluation:
        evaluators = listed("evaluator") if cluster.evaluator else started([Task("evaluator", label="evaluator")])
        envs |= dict.fromkeys(evaluators, evaluation_envs(config, each))
    is_in_process = config.workers == 0
    if not is_in_process:
        envs |= dict.fromkeys(listed("ps") if cluster.ps else started([Task("ps")]), 0)
    if cluster.learner:
        envs |= dict.fromkeys(listed("learner"), 0)
    is_usual = bool(workers) and cluster.worker is None and config.workers is None and not config.envs_per_worker
    is_provisional = is_usual and not why_layout_is_fixed(config)
    chief = cluster.chief[0] if cluster.chief else None
    return Placement(chief, envs, tuple(local), each, count, is_in_process, is_usual, is_provisional)


def why_layout_is_fixed(config: Config) -> str:
    """Returns a sentence on the setting that keeps a run at one worker for each core, or else an empty string."""
    if config.vector_env:
        return "It stays fixed, since the envs of a native vector env share one seed."
    if config.algorithm.needs_workers:
        return FIXED_FOR_GRADIENTS
    if config.env_threads:
        return "It stays fixed, since env_threads lets the envs of a worker wait together."
    if config.is_repeatable and not config.envs:
        return "It stays fixed, since without `envs`, other workers would give other weights."
    return ""


def with_default_envs(config: Config) -> Config:
    """Fits the batches to `envs` if that is set. Otherwise, with no policy lag, fills it in.

    The number of workers then cannot change the results.
    """
    if config.envs or config.envs_per_worker or config.policy_lag or not config.source.has_envs:
        return with_batches_for_envs(config)
    envs = len(config.env) if isinstance(config.env, list) else min(config.algorithm.unrolls, _MOST_LOCK_STEP_ENVS)
    return config.model_copy(update={"envs": envs})


def even_share(total: int, count: int, position: int) -> int:
    return total // count + (position < total % count)


def _local_workers(config: Config, total_envs: int | None) -> int:
    if config.workers == 0:
        return 1
    if total_envs and config.envs_per_worker:
        return -(-total_envs // config.envs_per_worker)
    return config.workers or min(usable_cpus(), total_envs or config.algorithm.unrolls)


def spare_workers(config: Config, processes: int) -> str:
    """Returns a warning if there are too few envs, or too few unrolls in a batch, to keep every worker busy."""
    envs = config.envs or processes
    busy = envs_at_a_time(config, envs)
    if processes <= busy:
        return ""
    limit = f"the run has {envs} envs" if busy == envs else f"a batch is {busy} unrolls"
    return (
        f"{limit}, so {processes - busy} of its {processes} workers stand idle at any time. To use them, "
        f"{how_to_step(config, processes)}."
    )


def evaluation_envs(config: Config, envs_per_worker: int) -> int:
    """Returns how many envs an evaluator has: one of each listed env, or else at most as many as a worker."""
    source = config.evaluation.env or config.env
    if isinstance(source, list):
        return len(source)
    episodes = config.evaluation.episodes or USUAL_EPISODES
    if config.envs:  # then no result may depend on the number of workers
        return min(episodes, config.envs, _MOST_DEFAULT_ENVS)
    return min(episodes, envs_per_worker)
