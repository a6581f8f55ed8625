"""The three queues of work for envs: batches planned in advance, batches filled as steps arrive, and evaluations."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from tfdist.core.chunk import Chunk
from tfdist.core.snapshot import Snapshot
from tfdist.envs.pool import EnvState
from tfdist.sampling.batches import BatchRequest
from tfdist.sampling.evaluation import EvaluationProgress, Played
from tfdist.sampling.sampler import EpisodeRequest

MAX_QUEUED_BYTES = 2**30


class Work(NamedTuple):
    """The part of a batch that one group of a worker's envs is asked to sample."""

    envs: Sequence[int] = ()
    """The envs to step, as ascending positions in the group of envs that is given this work."""
    columns: Sequence[int] = ()
    """The position in the batch that each env's steps fill, if fixed in advance; or which episodes to evaluate."""


class Conditions(NamedTuple):
    """The inputs to sampling, besides the weights, that may change between batches, such as env attributes."""

    env_state: EnvState
    arguments: Sequence[float] = ()
    opponents: Sequence[Snapshot] = ()


class Delivery(NamedTuple):
    """The workers' sampling results (chunks) that together make one batch for the learner."""

    chunks: Sequence[Chunk]
    places: Sequence[int] = ()
    """For each column (unroll) that was delivered, its position in the batch. Empty if the order stays the same."""
    dropped: Sequence[Chunk] = ()


class ReadyEnv(NamedTuple):
    """An env of a ready worker, which can be asked to sample one column (unroll) of a batch."""

    env_index: int
    lane: Hashable
    position: int
    """The env's position in its lane, which is the group of a worker's envs that are given work together."""


class WorkQueue(Protocol):
    """The interface through which the scheduler returns a piece of work to the queue that gave it out."""

    @property
    def is_ready(self) -> bool:
        """True if a whole batch or evaluation has been collected."""

    def complete(self, work: Work, chunk: Chunk) -> None:
        """Adds the result of a piece of work to what has been collected."""

    def release(self, work: Work, has_crashed: bool) -> None:
        """Takes back the work of a process that was lost, so that another process does it."""


class Round:
    """Collects one batch whose columns (unrolls) are assigned to envs in advance, so workers' speed cannot alter it."""

    def __init__(self, request: BatchRequest, conditions: Conditions, version: int | None = None) -> None:
        """Starts collecting one batch, to be sampled by the policy `version`, or with None, by the newest version."""
        self.request = request
        self.conditions = conditions
        self.version = version
        self.unassigned = list(range(request.size))
        self._waiting: dict[Hashable, list[tuple[int, int]]] = {}  # each lane's (column, position), not yet started
        self._done: list[tuple[Work, Chunk]] = []
        self._missing = request.size

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def is_ready(self) -> bool:
        return self._missing <= 0

    @property
    def sampled_steps(self) -> int:
        return sum(chunk.steps for _, chunk in self._done)

    def assign(self, envs: Sequence[ReadyEnv], turn: int) -> int:
        """Assigns the batch's free columns (unrolls) to `envs` in turn, from `envs[turn]`. Returns where to go on.

        The columns go in order of env index, so the batch is the same however the envs are spread over workers.
        """
        columns = sorted(self.unassigned)
        self.unassigned = []
        chosen = []
        repeats = Counter[int]()
        for position in range(turn, turn + len(columns)):
            env = envs[position % len(envs)]
            chosen.append((repeats[env.env_index], env.env_index, env))
            repeats[env.env_index] += 1
        for column, (_, _, env) in zip(columns, sorted(chosen, key=lambda choice: choice[:2]), strict=True):
            self._waiting.setdefault(env.lane, []).append((column, env.position))
        return (turn + len(columns)) % len(envs)

    def has_work_for(self, lane: Hashable) -> bool:
        return lane in self._waiting

    def start(self, lane: Hashable) -> Work:
        """Returns the next work for a group of envs (`lane`): one waiting column of the batch for each env with any."""
        first: dict[int, int] = {}
        later = []
        for column, position in self._waiting.pop(lane):
            if first.setdefault(position, column) != column:
                later.append((column, position))
        if later:
            self._waiting[lane] = later
        return Work(sorted(first), [first[position] for position in sorted(first)])

    def complete(self, work: Work, chunk: Chunk) -> None:
        self._done.append((work, chunk))
        self._missing -= chunk.columns

    def release(self, work: Work, has_crashed: bool) -> None:
        self.unassigned += work.columns

    def release_waiting(self, lane: Hashable) -> None:
        """Frees the batch's columns that a lost group of envs (`lane`) had not started, so that others sample them."""
        self.unassigned += [column for column, _ in self._waiting.pop(lane, ())]

    def take(self) -> Delivery | None:
        if not self.is_ready:
            return None
        done = sorted(self._done, key=lambda pair: min(pair[0].columns))
        return Delivery([chunk for _, chunk in done], [column for work, _ in done for column in work.columns])


@dataclass(eq=False)
class Stream:
    """Fills batches with workers' steps in order of arrival. Workers sample ahead as far as the policy lag allows."""

    request: BatchRequest
    read_conditions: Callable[[], Conditions]
    lag: int
    column_bytes: int = 1
    learner_is_waiting = True
    version = None  # the newest version always samples

    def __post_init__(self) -> None:
        self._batch_size = 1 if self.request.each_report else self.request.size
        self._queue: deque[Chunk] = deque()
        self._dropped: list[Chunk] = []
        self._queued_columns = 0
        self._started_columns = 0

    @property
    def conditions(self) -> Conditions:
        return self.read_conditions()

    @property
    def has_work(self) -> bool:
        size = self.request.size
        promised = self._queued_columns + self._started_columns
        would_go_stale = self.request.each_report and self._queued_columns
        has_room = promised < size * self.lag and not would_go_stale
        # While the learner waits, work that a slow worker has in hand must not keep a quick one idle.
        is_wanted = has_room or (self.learner_is_waiting and not self.is_ready)
        return is_wanted and (promised - size) * self.column_bytes < MAX_QUEUED_BYTES

    def has_work_ahead(self, envs: int) -> bool:
        """Returns True if a busy group of `envs` envs may get its next work early, without those steps going stale."""
        size = self.request.size
        promised = self._queued_columns + self._started_columns + min(envs, size)
        batches = self.lag + (self.learner_is_waiting and not self.is_ready)
        # Where each report is an update, work that is given ahead would make every gradient older.
        return promised <= size * batches and not self.request.each_report and self.has_work

    @property
    def is_ready(self) -> bool:
        return self._queued_columns >= self._batch_size

    @property
    def sampled_steps(self) -> int:
        return self._queued_columns * (self.request.unroll_steps or 0)

    def start(self, envs: int, first: int) -> Work:
        """Chooses which of a group of `envs` envs sample next, from position `first` on, and counts them as busy."""
        count = min(envs, self.request.size)
        self._started_columns += count
        return Work(sorted((first + env) % envs for env in range(count)))

    def complete(self, work: Work, chunk: Chunk) -> None:
        self._started_columns -= len(work.envs)
        self._queue.append(chunk)
        self._queued_columns += chunk.columns

    def release(self, work: Work, has_crashed: bool) -> None:
        self._started_columns -= len(work.envs)

    def take(self, version: int) -> Delivery | None:
        """Removes the next batch for a learner that is at `version`, if a whole batch is there."""
        if self.request.drops_stale:
            self._drop_older_than(version - self.lag)
        self.learner_is_waiting = not self.is_ready
        if self.learner_is_waiting:
            return None
        chunks = []
        missing = self._batch_size
        while missing > 0:
            chunk = self._queue.popleft()
            if chunk.columns > missing and not self.request.function:  # a gradient cannot be split
                chunk, rest = chunk.split(missing)
                self._queue.appendleft(rest)
            chunks.append(chunk)
            self._queued_columns -= chunk.columns
            missing -= chunk.columns
        dropped = self._dropped
        self._dropped = []
        return Delivery(chunks, dropped=dropped)

    def _drop_older_than(self, version: int) -> None:
        stale = [chunk for chunk in self._queue if chunk.version < version]
        if stale:
            self._queue = deque(chunk for chunk in self._queue if chunk.version >= version)
        for chunk in stale:
            self._queued_columns -= chunk.columns
            self._dropped.append(replace(chunk, unrolls=[], outputs=()))


class EvaluationQueue:
    """Holds the evaluation episodes that wait to be played, for one request at a time, and collects their results.

    A lone evaluator gets the request as one part. If each env has an evaluator of its own, each episode is a part, and
    goes to the env that would have played it in a lone evaluator.
    """

    def __init__(self) -> None:
        self._evaluators = 1
        self._request: EpisodeRequest | None = None
        self._parts: list[EvaluationProgress] = []
        self._waiting: dict[int, deque[int]] = {}  # for each evaluator, the parts that it has not started
        self._missing = 0

    def spread_over(self, evaluators: int) -> None:
        """Sets the number of evaluators that share each evaluation. Call it before any has been given work."""
        self._evaluators = evaluators
        if self._request:
            self.add(self._request)

    def add(self, request: EpisodeRequest) -> None:
        self._request = request
        self._parts = [EvaluationProgress(part) for part in (request.singly() if self._evaluators > 1 else [request])]
        self._missing = len(self._parts)
        self._waiting = {}
        for part in reversed(range(self._missing)):
            self._put_first(part)

    def _put_first(self, part: int) -> None:
        assert self._request
        self._waiting.setdefault((self._request.first_env + part) % self._evaluators, deque()).appendleft(part)

    @property
    def is_empty(self) -> bool:
        return not self._missing

    @property
    def has_work(self) -> bool:
        return any(self._waiting.values())

    @property
    def is_ready(self) -> bool:
        return self._request is not None and not self._missing

    def start(self, evaluator: int | None) -> tuple[EpisodeRequest, Work] | None:
        """Returns the next episodes for the evaluator of this index, if there are any. None takes any evaluator's."""
        for index, parts in self._waiting.items():
            if parts and evaluator in (None, index):
                part = parts.popleft()
                return self._parts[part].next_request(), Work(columns=[part])
        return None

    def complete(self, work: Work, chunk: Chunk) -> None:
        (part,) = work.columns
        self._parts[part].add(Played.of(chunk))
        if self._parts[part].is_done:
            self._missing -= 1
        else:
            self._put_first(part)

    def release(self, work: Work, has_crashed: bool) -> None:
        """Takes back the work of a lost evaluator. `has_crashed` is false if only the evaluator's host has gone."""
        (part,) = work.columns
        self._put_first(part)
        if has_crashed:
            self._parts[part].note_crash()

    def take(self) -> Played | None:
        if not self.is_ready:
            return None
        self._request = None
        return sum((part.played for part in self._parts), Played(()))
