"""The source of experience for a run that learns from stored decisions."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfdist.cluster.control.coordinator import WhileWaiting
from tfdist.cluster.source import RunStart, Source
from tfdist.config.algorithms import ReplaySettings
from tfdist.config.data import READER_VERSION, DataSettings
from tfdist.config.schema import Config
from tfdist.config.sections import EvaluationSettings
from tfdist.config.values import DEFAULT_STEPS
from tfdist.core.chunk import Chunk
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import ConfigError
from tfdist.core.experience import Experience
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.sets import SetRules
from tfdist.core.snapshot import Snapshot
from tfdist.core.spaces import Spaces
from tfdist.offline.datasets import count_decisions, lacks_usual_columns, read_rows, spaces_of, with_columns_of
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.rows import Rows, Spool, as_experience, parts, row_type
from tfdist.policy.mapping import PolicyMapping
from tfdist.sampling.batches import Batch, BatchRequest
from tfdist.store.checkpoints import latest_about
from tfdist.store.finding import encoded_spaces, find_policy


class DataSource(Source):
    """Supplies training batches by cycling through stored decisions. A configured env is used only for evaluation."""

    _spool: Spool | None = None
    _reader_version = READER_VERSION

    @staticmethod
    def with_defaults(config: Config) -> Config:
        config = _with_columns_of_warm_start(config)
        evaluation = EvaluationSettings() if config.evaluation is None and config.env else config.evaluation
        steps = config.steps or max(DEFAULT_STEPS, _steps_to_use_all_data(config))
        return config.model_copy(update={"steps": steps, "evaluation": evaluation})

    def spaces(
        self, env_spaces: Callable[[], EnvSpaces], stored: EnvSpaces | None, while_waiting: WhileWaiting
    ) -> EnvSpaces:
        """Reads and checks every row, before anything is trained, and returns the spaces of the rows."""
        config = self._config
        assert config.data
        earlier: Mapping[str, Any]
        if stored and config.directory:
            earlier = latest_about(config.directory / "checkpoints")
            self._reader_version = earlier.get("source", {}).get("reader", 1)
        else:
            earlier = _about_warm_start(config)
        self._features = list(earlier.get("data_features", ()))
        config = config.model_copy(update={"data": config.data.with_reader_version(self._reader_version)})
        env = env_spaces() if config.evaluation else None
        self._spaces = spaces = _data_spaces(config, env, stored)
        self._spool = Spool(row_type(spaces), config.directory)
        self._fingerprint = Fingerprint()
        forbids_actions = bool(env and env.distinct[0].has_own_masks)
        for rows in _read(config, spaces, self._log, self._features):
            self._spool.add(rows)
            self._fingerprint.add(rows)
            forbids_actions |= spaces.forbids_actions(*spaces.split(parts(rows, "frame")))
            while_waiting()
        if not forbids_actions:  # a live agent's record has masks even if the agent was given none
            spaces = Spaces(spaces.observation.space, spaces.action.space, spaces.has_own_masks, optional_masks=True)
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
            run.store.about["data_features"] = self._features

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

    def pieces(self) -> Iterator[Experience]:
        """Yields every stored decision once, in order, as `Experience` batches of shape `[T, 1]`."""
        assert self._spool
        return (as_experience(rows[:, None], self._spaces) for rows in self._spool.chunks())

    def state(self) -> dict[str, Any]:
        return {"reader": self._reader_version}

    def close(self) -> None:
        if self._spool:
            self._spool.close()


def _steps_to_use_all_data(config: Config) -> int:
    """Returns how many training steps it takes to read all the data, and then to replay the last rows like the rest."""
    assert config.data
    decisions = count_decisions(config.data)
    return decisions + min(decisions, getattr(config.algorithm, "replay_steps", 0))


def with_room_for_data(config: Config) -> Config:
    """Returns the config with its default replay buffer enlarged to hold all of `data` as well as new experience."""
    algorithm = config.algorithm
    if not config.data or algorithm.is_offline or "replay_steps" in algorithm.model_fields_set:
        return config
    assert isinstance(algorithm, ReplaySettings)
    observations = 2 * count_decisions(config.data)  # a decision that ends its episode also brings the next observation
    algorithm = algorithm.model_copy(update={"replay_steps": algorithm.replay_steps + observations})
    return config.model_copy(update={"algorithm": algorithm})


def _data_spaces(config: Config, env: EnvSpaces | None, stored: EnvSpaces | None) -> Spaces:
    """Returns the spaces of a run that learns from data alone. If it has an env to evaluate in, they are that env's."""
    assert config.data
    if env:
        own = PolicyMapping.of(config, env).policies[ONLY_POLICY].spaces
        found = spaces_of(config.data, own.observation.space, own.action.space)
        return own.with_masks(own.has_own_masks or found.has_own_masks)
    # Data that has grown would suggest other spaces, and other codes, than those that the weights have learned.
    earlier = stored.distinct[0] if stored else encoded_spaces(config.warm_start)
    observation_space = config.observation_space or (earlier.observation.space if earlier else None)
    action_space = config.action_space or (earlier.action.space if earlier else None)
    found = spaces_of(config.data, observation_space, action_space, SetRules.of(config))
    return found.with_masks(found.has_own_masks or bool(stored and stored.distinct[0].has_own_masks))


def stored_pieces(
    config: Config, spaces: Spaces, log: logging.Logger, fingerprint: Fingerprint | None = None
) -> Iterator[Experience]:
    """Yields all of a config's data in order, as `Experience` batches of shape `[T, 1]`, and logs a summary."""
    config = _with_columns_of_warm_start(config)
    for rows in _read(config, spaces, log, list(_about_warm_start(config).get("data_features", ()))):
        if fingerprint:
            fingerprint.add(rows)
        yield as_experience(rows[:, None], spaces)


def _with_columns_of_warm_start(config: Config) -> Config:
    """Returns the config with the `data.columns` of its warm start's run, if it names none and its table needs them."""
    data = config.data
    assert data
    stored = (_about_warm_start(config).get("settings") or {}).get("data")
    if data.columns or not stored or not lacks_usual_columns(data, needs_rewards=config.algorithm.name != "bc"):
        return config
    return config.model_copy(update={"data": with_columns_of(data, DataSettings.model_validate(stored))})


def _about_warm_start(config: Config) -> Mapping[str, Any]:
    """Returns the facts that are stored with the policy from which a run starts, or {} if there is none."""
    if config.warm_start and not config.imitates_baseline:
        with contextlib.suppress(ConfigError):  # the code that loads the weights reports it
            return find_policy(config.warm_start, "latest", lambda _: None).about
    return {}


def _read(config: Config, spaces: Spaces, log: logging.Logger, features: list[str]) -> Iterator[Rows]:
    assert config.data
    needs_rewards = config.algorithm.name != "bc"
    elapsed = config.elapsed if needs_rewards else None
    return read_rows(config.data, spaces, needs_rewards, log.warning, say=log.info, elapsed=elapsed, features=features)
