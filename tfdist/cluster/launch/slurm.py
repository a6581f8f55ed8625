"""The role and the cluster of a task that `srun` has started."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tfdist.config.addresses import join_address
from tfdist.core.errors import ConfigError

_FIRST_PORT, _PORTS = 20_000, 12_000  # below those that Linux hands out by itself


@dataclass(frozen=True)
class SlurmStep:
    """Task 0 is the chief, with its own ps and evaluator, and each of the others is a worker task."""

    job_id: int
    rank: int
    tasks: int
    cpus: int
    """For each task."""
    chief: str

    @classmethod
    def of(cls, variables: Mapping[str, str]) -> SlurmStep | None:
        nodes = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_JOB_NODELIST")
        if not (nodes and variables.get("SLURM_PROCID")):
            return None

        def number(name: str, default: int) -> int:
            if not (text := variables.get(name, "").strip() or str(default)).isdecimal():
                raise ConfigError(f"{name}: expected a whole number, as Slurm sets it, but got {text!r:.100}")
            return int(text)

        # A requeued job keeps its id. The port follows that, so jobs and steps that share a node seldom meet.
        job_id, host = number("SLURM_JOB_ID", 0), first_node(nodes)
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
        """As TF_CONFIG's `task`."""
        return {"type": "worker", "index": self.rank - 1} if self.rank else {"type": "chief", "index": 0}

    @property
    def jobs(self) -> dict[str, list[str]]:
        """As its `cluster`. Workers listen on no port, so only their number matters."""
        return {"chief": [self.chief], "worker": [self.chief] * (self.tasks - 1)} if self.tasks > 1 else {}


def first_node(nodes: str) -> str:
    """Of a list such as `rack[1-2]-gpu[07,09-12],login`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0].strip()
