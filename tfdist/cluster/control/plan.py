"""What the control plane is told about a run."""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass, field

from tfdist.cluster.control.members import Member
from tfdist.cluster.control.slots import EnvSlots, SharedSlots, SlotsPerTask
from tfdist.cluster.spec import Placement, evaluation_envs
from tfdist.cluster.wire import chief_pb2 as pb
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvState
from tfdist.envs.wrappers import WrapperRules

_USUAL_ENVS = 16  # to rank the envs of workers that join as they come


@dataclass(frozen=True)
class RunPlan:
    config: Config
    placement: Placement
    starts: int
    """How often the run has been started before."""
    session: str
    """An id that is new for each start."""
    source_job: str
    """The job of the members that bring the experience: worker or agent. With none, it is data."""
    env_state: EnvState = field(default_factory=dict)
    """What `set_env` had set before this start."""
    own_loop: bool = False
    keeps_normalizers: bool = False
    """Whether the run began in a release that left the wrappers that normalise as they were."""

    def wrapper_rules(self, job: str) -> WrapperRules:
        return WrapperRules.of(self.config, job, own_loop=self.own_loop, keeps_normalizers=self.keeps_normalizers)


def slots_by_job(plan: RunPlan) -> dict[str, EnvSlots]:
    """No two envs of a run have the same index, evaluation's included."""
    config, placement = plan.config, plan.placement
    workers, evaluators = (
        {task.name: placement.envs[task] for task in placement.tasks(job)} for job in ("worker", "evaluator")
    )
    indices = itertools.count(config.envs or 0)
    training: EnvSlots
    if config.envs:
        training = SharedSlots(config.envs, workers, placement.planned_workers)
    else:
        training = SlotsPerTask(workers, placement.envs_per_worker, indices, sum(workers.values()) or _USUAL_ENVS)
    size = evaluation_envs(config, placement.envs_per_worker) if config.evaluation else 0
    return {"worker": training, "evaluator": SlotsPerTask(evaluators, size, indices)}


class Welcomes:
    """Writes what each member is told when it joins."""

    def __init__(self, plan: RunPlan, cluster_id: str) -> None:
        self._plan, self._cluster_id = plan, cluster_id
        self._env_texts = {job: factory.to_text() for job, factory in EnvFactory.by_job(plan.config).items()}

    def can_name_env(self, job: str) -> bool:
        """Whether another host could make the env of that job."""
        return self._env_texts.get(job, "") is not None

    def for_member(self, member: Member, env_state: EnvState) -> pb.Welcome:
        config, task = self._plan.config, member.task
        return pb.Welcome(
            member=member.id,
            run_id=self._cluster_id,
            session=self._plan.session,
            env=self._env_texts.get(task.job),
            env_indices=[slot.index for slot in member.slots],
            env_generations=[slot.generation for slot in member.slots],
            env_ranks=[slot.rank for slot in member.slots],
            run_seed=[config.seed, self._plan.starts],
            seed=[config.seed, task.number, self._plan.starts, task.joins],
            env_timeout_seconds=config.timeouts.env,
            close_timeout_seconds=config.timeouts.close,
            wrapper_rules=json.dumps(vars(self._plan.wrapper_rules(task.job))),
            lease_seconds=config.timeouts.lease,
            env_threads=config.env_threads,
            env_state=env_state if task.job == "worker" else {},
            fixed_rows=task.job == "worker" and bool(config.envs) and not config.vector_env,
        )
