"""What the control plane is told about a run, and what it tells each member that joins."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

from tfdist.cluster.control.members import Member
from tfdist.cluster.control.slots import EnvSlots, SharedSlots, SlotsPerTask
from tfdist.cluster.spec import Placement, evaluation_envs
from tfdist.cluster.task_start import WorkerSetup
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvState
from tfdist.envs.wrappers import WrapperRules

_USUAL_ENVS = 16  # to rank the envs of workers that join as they come


@dataclass(frozen=True)
class RunPlan:
    """The settings and the tasks of one start of a run."""

    config: Config
    placement: Placement
    starts: int
    """The number of times that the run has been started before."""
    session: str
    """An id that is new for each start."""
    env_state: EnvState = field(default_factory=dict)
    """The attributes that `set_env` had set before this start."""
    own_loop: bool = False
    keeps_normalizers: bool = False
    """True if the run began in a release that did not replace the wrappers that normalise."""

    def wrapper_rules(self, job: str) -> WrapperRules:
        return WrapperRules.of(self.config, job, own_loop=self.own_loop, keeps_normalizers=self.keeps_normalizers)

    @cached_property
    def env_texts(self) -> dict[str, str | None]:
        """The env of each job as names and plain data, or None for an env that another host could not make."""
        return {job: factory.to_text() for job, factory in EnvFactory.by_job(self.config).items()}

    def slots_by_job(self) -> dict[str, EnvSlots]:
        """Returns new slots for the workers and the evaluator. No two envs of a run have the same index."""
        config = self.config
        placement = self.placement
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

    def setup_for(self, member: Member, env_state: EnvState) -> WorkerSetup:
        config = self.config
        task = member.task
        trains = task.job == "worker"
        return WorkerSetup(
            trains=trains,
            session=self.session,
            env=self.env_texts.get(task.job) or "",
            slots=list(member.slots),
            run_seed=(config.seed, self.starts),
            global_seed=(config.seed, task.number, self.starts, task.joins),
            wrapper_rules=self.wrapper_rules(task.job),
            env_threads=config.env_threads,
            fixed_rows=trains and bool(config.envs) and not config.vector_env,
            env_state=dict(env_state) if trains else {},
            env_timeout_seconds=config.timeouts.env,
            close_timeout_seconds=config.timeouts.close,
        )
