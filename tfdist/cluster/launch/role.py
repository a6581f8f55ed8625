"""Finds a task's role and its cluster, from the command line, TF_CONFIG, the config and Slurm's variables."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from tfdist.cluster.spec import Task
from tfdist.config.sections import ClusterSettings
from tfdist.config.values import join_address, suggestion
from tfdist.core.errors import ConfigError

JOBS = ("chief", "ps", "worker", "evaluator", "learner")

_EXAMPLE = '{"cluster": {"chief": ["a:2222"], "worker": ["b:2222"]}, "task": {"type": "chief", "index": 0}}'

_FIRST_PORT = 20_000
_PORTS = 12_000  # so the range ends below the ports that Linux assigns by itself


def find_role(
    tf_config: str | None,
    listed: ClusterSettings,
    job: str | None = None,
    index: int | None = None,
    slurm: SlurmStep | None = None,
) -> tuple[Task, ClusterSettings]:
    """Returns this process's task, and the cluster that it belongs to.

    The task comes from `job` and `index`, or else from `tf_config` (the text of TF_CONFIG), or else from `slurm`. The
    cluster comes from TF_CONFIG. `listed`, the config's `cluster` setting, fills in what TF_CONFIG leaves out. Slurm
    fills in what `listed` leaves out, but only if TF_CONFIG gives no cluster.
    """
    jobs, task = _parse(tf_config)
    if slurm and not (job or task):
        task = slurm.role
    if slurm and not jobs:
        listed = listed.model_copy(update={name: t for name, t in slurm.jobs.items() if getattr(listed, name) is None})
    if not (job or task.get("type")):
        raise ConfigError(
            "this task has no role; use srun, set TF_CONFIG, or pass --job chief, ps, worker, evaluator or learner"
        )
    job = _job(job or task["type"])
    index = _index(task.get("index", 0) if index is None else index)
    sparse = {name for name, tasks in jobs.items() if isinstance(tasks, dict)}

    merged: dict[str, Any] = dict(listed)
    for name, tasks in jobs.items():
        # With dynamic workers, Kubeflow shows a task only itself, so a fuller list in the config wins.
        addresses = [] if name in sparse and name == "worker" else _addresses(tasks)
        if merged[name] is None or len(addresses) >= len(merged[name]):
            merged[name] = addresses
    if not merged["chief"] and merged["worker"] and "worker" in jobs and "worker" not in sparse:
        # As in TensorFlow, worker 0 is the chief of a cluster that lists none.
        merged["chief"] = merged["worker"][:1]
        merged["worker"] = merged["worker"][1:] or None
        if job == "worker":
            job, index = ("worker", index - 1) if index else ("chief", 0)
    try:
        cluster = ClusterSettings.model_validate(merged)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise ConfigError(f"TF_CONFIG: cluster.{where}: {problem['msg'].removeprefix('Value error, ')}") from None
    if not cluster.chief and (job != "chief" or cluster.worker is not None or cluster.evaluator or cluster.learner):
        raise ConfigError("the tasks cannot find the chief; list it in TF_CONFIG, or set cluster.chief=HOST:PORT")
    return Task(job, index, address=_ps_address(cluster, index) if job == "ps" else None), cluster


def about_unused_tf_config(tf_config: str | None, cluster: ClusterSettings) -> str | None:
    """Returns a warning if TF_CONFIG describes another cluster than the run's own `cluster`, and otherwise None."""
    try:
        jobs, task = _parse(tf_config)
        described = {str(address) for tasks in jobs.values() for address in _addresses(tasks)}
    except ConfigError as error:
        return f"TF_CONFIG is set, but not used: {error}"
    if not described or described.intersection(address for job in JOBS for address in getattr(cluster, job) or ()):
        return None
    role = f", in which this process is {task['type']!s:.40} {task.get('index', 0)!s:.20}" if task.get("type") else ""
    return (
        f"TF_CONFIG describes a cluster{role}, but this run does not use it, and is the chief of its own. To train on "
        "that cluster, pass cluster=tf.distribute.cluster_resolver.TFConfigClusterResolver() in its chief, and run "
        "`tfdist task` in each other task."
    )


def _parse(text: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        data = json.loads(text) if text and text.strip() else {}
        jobs = dict(data.get("cluster") or {})
        task = dict(data.get("task") or {})
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ConfigError(f"TF_CONFIG cannot be read ({error}); it should look like {_EXAMPLE}") from None
    return {_job(name): tasks for name, tasks in jobs.items() if tasks is not None}, task


def _job(name: Any) -> str:
    job = str(name).strip().lower()
    if job not in (*JOBS, "master"):
        raise ConfigError(f"unknown job {name!r}; {suggestion(job, JOBS)}")
    return "chief" if job == "master" else job


def _index(value: Any) -> int:
    if not str(value).isdecimal() or int(value) >= 2**31:
        raise ConfigError(f"a task's index is a whole number from 0, but got {value!r}")
    return int(value)


def _addresses(tasks: Any) -> list[Any]:
    if isinstance(tasks, dict):
        return [tasks[key] for key in sorted(tasks, key=_index)]
    return tasks if isinstance(tasks, list) else [tasks]


def _ps_address(cluster: ClusterSettings, index: int) -> str:
    if index >= len(cluster.ps or ()):
        raise ConfigError(f"ps-{index} is not in the cluster, so the chief cannot know of it; list it in cluster.ps")
    return (cluster.ps or ())[index]


@dataclass(frozen=True)
class SlurmStep:
    """The job step in which `srun` has started this task. Task 0 is the chief, and each of the others is a worker."""

    job_id: int
    rank: int
    tasks: int
    cpus: int
    """The number of CPUs that each task has."""
    chief: str

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> SlurmStep | None:
        """Reads the step from Slurm's environment variables. Returns None outside Slurm."""
        nodes = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST")
        if not (nodes and variables.get("SLURM_PROCID")):
            return None

        def number(name: str, default: int) -> int:
            if not (text := variables.get(name, "").strip() or str(default)).isdecimal():
                raise ConfigError(f"{name}: expected a whole number, as Slurm sets it, but got {text!r:.100}")
            return int(text)

        # A requeued job keeps its id. The port follows that, so jobs and steps that share a node seldom meet.
        job_id = number("SLURM_JOB_ID", 0)
        host = first_node(nodes)
        port = _FIRST_PORT + (7 * job_id + number("SLURM_STEP_ID", 0)) % _PORTS
        return cls(
            job_id=job_id,
            rank=number("SLURM_PROCID", 0),
            tasks=number("SLURM_STEP_NUM_TASKS", number("SLURM_NTASKS", 1)),
            cpus=max(number("SLURM_CPUS_PER_TASK", 1), 1),
            chief=join_address("localhost" if host == nodes.strip() else host, port),
        )

    @property
    def role(self) -> dict[str, str | int]:
        """This task's job and index, in the form of TF_CONFIG's `task`."""
        return {"type": "worker", "index": self.rank - 1} if self.rank else {"type": "chief", "index": 0}

    @property
    def jobs(self) -> dict[str, list[str]]:
        """This Slurm job step's tasks as a TF_CONFIG `cluster`. The workers' addresses are only placeholders."""
        return {"chief": [self.chief], "worker": [self.chief] * (self.tasks - 1)} if self.tasks > 1 else {}


def first_node(nodes: str) -> str:
    """Returns the first host name in a Slurm node list, such as `rack[1-2]-gpu[07,09-12],login`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0].strip()
