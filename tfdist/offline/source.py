"""The source of experience for a run that learns from stored decisions."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tfdist.cluster.control.coordinator import WhileWaiting
from tfdist.cluster.source import RunStart, Source
from tfdist.config.algorithms import ReplaySettings
from tfdist.config.schema import Config
from tfdist.config.sections import EvaluationSettings
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.chunk import Chunk
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.experience import Experience
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.offline.datasets import count_decisions, read_rows, spaces_of
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.rows import as_experience, parts
from tfdist.offline.spool import Spool
from tfdist.policy.mapping import PolicyMapping
from tfdist.sampling.batches import Batch, BatchRequest


class DataSource(Source):
    """Gives batches of stored decisions, and goes through them again and again. An `env` is only evaluated in."""

    _spool: Spool | None = None

    @staticmethod
    def with_defaults(config: Config) -> Config:
        evaluation = EvaluationSettings() if config.evaluation is None and config.env else config.evaluation
        steps = config.steps or max(DEFAULT_STEPS, _steps_to_use_all_data(config))
        return config.model_copy(update={"steps": steps, "evaluation": evaluation})

    def spaces(
        self, env_spaces: Callable[[], EnvSpaces], stored: EnvSpaces | None, while_waiting: WhileWaiting
    ) -> EnvSpaces:
        """Reads and checks every row, before anything is trained, and returns the spaces of the rows."""
        config = self._config
        assert config.data
        env: EnvSpaces | None
        if config.evaluation:
            env = env_spaces()
        else:  # the data of a resumed run may have grown, and would then suggest other spaces
            env = stored if config.observation_space is None and config.action_space is None else None
        self._spaces = spaces = _data_spaces(config, env)
        self._spool = Spool(spaces, config.directory)
        self._fingerprint = Fingerprint()
        forbids_actions = bool(config.evaluation and env and env.distinct[0].masked)
        for rows in read_rows(config.data, spaces, _needs_rewards(config), self._log.warning):
            self._spool.add(rows)
            self._fingerprint.add(rows)
            forbids_actions |= spaces.masked and not parts(rows, "frame")[-1].all()
            while_waiting()
        if not forbids_actions:  # a live agent's record has masks even if the agent was given none
            spaces = Spaces(spaces.observation.space, spaces.action.space, spaces.masked, optional_masks=True)
        self._log.info(f"Data: {self._spool.size:,} decisions, with {spaces}.")
        if config.steps and config.steps < self._spool.size:
            share = config.steps / self._spool.size
            self._log.warning(f"{config.steps:,} steps read only {share:.0%} of the data. Raise `steps` to use it all.")
        return EnvSpaces.of_one(spaces)

    def start(self, run: RunStart) -> None:
        self._coordinator = run.coordinator
        self._version = run.snapshot.version
        self._steps = run.steps
        if run.store:
            run.store.note_data(self._fingerprint.hashes)

    def publish(self, snapshot: Snapshot) -> None:
        self._version = snapshot.version

    def next_batch(self, request: BatchRequest, batches_left: int | None, while_waiting: WhileWaiting) -> Batch:
        assert self._spool
        assert request.unroll_steps
        self._coordinator.wait_for(lambda: True, while_waiting)  # raises if a task has failed
        first = self._steps // request.unroll_steps
        rows = self._spool.unrolls(range(first, first + request.size), request.unroll_steps)
        self._steps += rows.size
        chunk = Chunk(version=self._version, steps=rows.size, columns=request.size)
        return Batch(chunks=[chunk], experience={ONLY_POLICY: as_experience(rows, self._spaces)})

    def close(self) -> None:
        if self._spool:
            self._spool.close()


def _steps_to_use_all_data(config: Config) -> int:
    """Returns the steps that read every row, and then leave the last row in the replay as long as the first."""
    assert config.data
    decisions = count_decisions(config.data)
    return decisions + min(decisions, getattr(config.algorithm, "replay_steps", 0))


def with_room_for_data(config: Config) -> Config:
    """Enlarges a replay that starts with `data`, so that it holds all of that beside its usual new experience."""
    algorithm = config.algorithm
    if not config.data or algorithm.is_offline or "replay_steps" in algorithm.model_fields_set:
        return config
    assert isinstance(algorithm, ReplaySettings)
    observations = 2 * count_decisions(config.data)  # a decision that ends its episode also brings the next observation
    algorithm = algorithm.model_copy(update={"replay_steps": algorithm.replay_steps + observations})
    return config.model_copy(update={"algorithm": algorithm})


def _data_spaces(config: Config, env: EnvSpaces | None) -> Spaces:
    """Returns the spaces of a run that learns from data alone. If it has an env to evaluate in, they are that env's."""
    assert config.data
    if env is None:
        return spaces_of(config.data, config.observation_space, config.action_space)
    own = PolicyMapping.of(config, env).policies[ONLY_POLICY].spaces
    stored = spaces_of(config.data, own.observation.space, own.action.space)
    return own.with_masks(own.masked or stored.masked)


def stored_pieces(
    config: Config, spaces: Spaces, warn: Callable[[str], None], fingerprint: Fingerprint | None = None
) -> Iterator[Experience]:
    """Yields all of a config's data in order, as batches with one column each."""
    assert config.data
    for rows in read_rows(config.data, spaces, _needs_rewards(config), warn):
        if fingerprint:
            fingerprint.add(rows)
        yield as_experience(rows[:, None], spaces)


def _needs_rewards(config: Config) -> bool:
    return config.algorithm.name != "bc"
