"""Decides which of a run's numbered envs ("slots") each task runs, and what a task is told when it joins."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tfdist.cluster.control.members import LOCAL, Member
from tfdist.cluster.spec import Placement, Slot, evaluation_envs, even_share
from tfdist.cluster.task_start import WorkerSetup
from tfdist.config.schema import Config
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import EnvState
from tfdist.envs.wrappers import WrapperRules

_USUAL_ENVS = 16  # to rank the envs of workers that join as they come


class EnvSlots:
    """The base class for assigning a run's numbered envs (slots) to tasks. If none ever moves, `claim` is enough."""

    def claim(self, name: str) -> list[Slot]:
        """Returns the numbered envs that a task which has just joined must run, in order. No other task has them."""
        raise NotImplementedError

    def note_ready(self, name: str) -> None:
        """Records that the task has made the envs that it claimed, and has closed any others."""

    def note_lost(self, name: str) -> None:
        """Records that the task's episodes were cut off, so that its envs start again from new seeds."""

    def leave(self, name: str) -> None:
        """Frees the envs that are assigned to a task which is not expected back soon, so that others can run them."""

    def outdated(self) -> list[str]:
        """Returns the tasks that should join again, because the envs that are assigned to them have changed."""
        return []

    def missing_workers(self) -> int:
        """Returns the number of workers that are still meant to join, and whose names are not known."""
        return 0

    def stop_waiting(self) -> None:
        """Stops reserving envs for workers that have not joined."""

    def is_settled(self) -> bool:
        """Returns True if every env that the run should have has been taken by the task that should run it."""
        return True


class SlotsPerTask(EnvSlots):
    """Gives each task its own block of env indices, so that a task that joins later adds envs to the run."""

    def __init__(self, expected: Mapping[str, int], size: int, indices: Iterator[int], ranked: int = 1) -> None:
        """Reserves env indices for each task in `expected`. Any other task gets `size` envs when it joins.

        An env's rank, which sets how much it explores, rises from 0 to 1 over every `ranked` indices.
        """
        self._size = size
        self._indices = indices
        self._ranked = ranked
        self._blocks = {name: list(itertools.islice(indices, count)) for name, count in expected.items()}
        self._generations = Counter[str]()

    def claim(self, name: str) -> list[Slot]:
        if name not in self._blocks:
            self._blocks[name] = list(itertools.islice(self._indices, self._size))
        return [
            Slot(index, self._generations[name], _rank(index % self._ranked, self._ranked), turn=position)
            for position, index in enumerate(self._blocks[name])
        ]

    def note_lost(self, name: str) -> None:
        self._generations[name] += 1


class SharedSlots(EnvSlots):
    """Spreads a fixed number of envs evenly over the current workers, and moves as few envs as possible.

    An env goes to its new worker only once the old worker has closed it, since it may hold a port or a licence.
    """

    def __init__(self, total: int, expected: Iterable[str], planned_workers: int) -> None:
        self._total = total
        self._planned_workers = planned_workers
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
        """Returns the workers that must rejoin with other envs. Those that must close envs are returned first."""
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
        for name, share in shares.items():  # a worker first takes back the envs that it has not closed yet
            own = sorted(self._open.get(name, set()) - taken)
            self._assigned[name] += own[: share - len(self._assigned[name])]
        taken = taken.union(*self._open.values())
        free = (index for index in range(self._total) if index not in taken)
        for name, share in shares.items():
            self._assigned[name] += itertools.islice(free, share - len(self._assigned[name]))


def _rank(index: int, count: int) -> float:
    return index / max(count - 1, 1)


def _spread(index: int) -> int:
    """Returns an env's index with its bits reversed, as a sort key that spreads neighbours over all the workers."""
    return int(f"{index:032b}"[::-1], 2)


@dataclass(frozen=True)
class RunPlan:
    """The settings and the expected tasks of a run, which hold from one start or resume until the run stops."""

    config: Config
    placement: Placement
    starts: int
    """The number of times that the run has been started before."""
    session: str
    """A unique id that is made anew each time that the run is started or resumed."""
    env_state: EnvState = field(default_factory=dict)
    """The env attributes that the user had changed with `set_env` before the run was resumed."""
    own_loop: bool = False
    keeps_normalizers: bool = False
    """True to leave the env's normalising wrappers on, because the run began in an older release that kept them."""
    is_chosen_by_timing: bool = False
    """True if timing an env has led to another number of workers than one for each core."""

    def wrapper_rules(self, job: str) -> WrapperRules:
        return WrapperRules.of(self.config, job, own_loop=self.own_loop, keeps_normalizers=self.keeps_normalizers)

    @cached_property
    def env_texts(self) -> dict[str, str | None]:
        """Each job's env factory as text for other hosts, or None if another host could not make the env."""
        return {job: factory.to_text() for job, factory in EnvFactory.by_job(self.config).items()}

    def slots_by_job(self) -> dict[str, EnvSlots]:
        """Returns one object that assigns env indices to workers, and one for evaluators. No index is used twice."""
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
        task = member.task
        setup = self._setup(task.job, member.slots, (task.number, self.starts, task.joins), env_state)
        is_own_evaluator = task.job == "evaluator" and member.host == LOCAL
        return setup.model_copy(update={"first_position": member.index}) if is_own_evaluator else setup

    def setups_for_timing(self) -> list[WorkerSetup]:
        """Returns the settings for making one env to be timed, or one of each kind if several envs are listed."""
        factory = EnvFactory.for_training(self.config)
        positions = {factory.name_at(position): position for position in reversed(range(factory.count or 1))}
        return [self._setup("worker", [Slot(index)], (), self.env_state) for index in sorted(positions.values())]

    def _setup(self, job: str, slots: Sequence[Slot], process_seed: Sequence[int], env_state: EnvState) -> WorkerSetup:
        config = self.config
        trains = job == "worker"
        return WorkerSetup(
            trains=trains,
            session=self.session,
            env=self.env_texts.get(job) or "",
            slots=list(slots),
            run_seed=(config.seed, self.starts),
            global_seed=(config.seed, *process_seed),
            wrapper_rules=self.wrapper_rules(job),
            env_threads=config.env_threads,
            fixed_rows=trains and bool(config.envs) and not config.vector_env,
            is_chosen_by_timing=trains and self.is_chosen_by_timing and config.is_repeatable,
            env_state=dict(env_state) if trains else {},
            env_timeout_seconds=config.timeouts.env,
            close_timeout_seconds=config.timeouts.close,
        )
