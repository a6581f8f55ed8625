"""Loads the checkpoint that a run resumes or warm-starts from, and compares its settings with the current ones."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdist.config import secrets
from tfdist.config.policies import stored_for_policy
from tfdist.config.resuming import Change, changes_of_meaning, find_changes, listed, used_by_own_loop
from tfdist.config.schema import Config
from tfdist.config.writing import plain
from tfdist.core.critic_only import frame_positions
from tfdist.core.errors import ConfigError, one_line
from tfdist.core.formats import ONLY_POLICY
from tfdist.core.snapshot import ADDED_VALUE, PRIVILEGED_CRITIC, has_normalizer
from tfdist.policy.comparing import act_alike
from tfdist.policy.program import Program, Programs
from tfdist.reporting.statistics import RunStatistics
from tfdist.store import tracked as tracking
from tfdist.store.checkpoints import Checkpoint, StoredPolicy, latest_about, read_latest
from tfdist.store.directory import OWN_LOOP, RunDirectory
from tfdist.store.files import Damaged, strict_json
from tfdist.store.finding import ServesFallback, find_policy
from tfdist.store.migrations import new_network_revision, with_settings_of_0_1
from tfdist.store.settings import StoredSettings, read_config_file
from tfdist.training.imitation import FAIR_AGREEMENT
from tfdist.training.learner import Learner
from tfdist.training.other_runs import naming_setting

if TYPE_CHECKING:
    from tfdist.policy.network import Network

_OF_EVALUATION = ("evaluation", "baseline")
_SCORED_WITH = (*_OF_EVALUATION, "env_kwargs", "env_wrappers")
"""The settings on which a policy's score depends, and that a resume may change."""
_REWARD_STATE = ("rewards/", "reward_sizes/", "return_scale/")
"""The beginnings of the names of a checkpoint's arrays that hold the scale of the rewards."""
_VALUE_SCOPES = ("policy/value_", f"{ADDED_VALUE}/", f"{PRIVILEGED_CRITIC}/")
"""The beginnings of the names of the variables that tfdist adds to a policy's network to estimate values."""


class StartingPoint:
    """Reads the checkpoint that a run resumes or warm-starts from, and refuses settings that do not suit it."""

    def __init__(
        self,
        config: Config,
        derived: Sequence[str],
        directory: RunDirectory | None,
        log: logging.Logger,
        own_loop: bool,
    ) -> None:
        """Reads the checkpoint. `derived` names the settings of `config` that were worked out for this machine."""
        self._config = config
        self._derived = derived
        self._directory = directory
        self._log = log
        self._own_loop = own_loop
        self._key = "warm_start"  # the setting that names the checkpoint
        self._with_new_critics: set[str] = set()
        self._config_to_store = config
        self._stored_settings: Mapping[str, Any] | None = None
        self.checkpoint: Checkpoint | None = None
        self.steps: int | None = None
        """The step from which the run resumes, or None for a new run."""
        self.changes: list[Change] = []
        self.finished = False
        """True if the run was already complete before this launch, so that its directory is left as it is."""
        self.needs_new_score = False
        """True if a finished run must be evaluated again, because its env or its evaluation settings have changed."""
        self.reached_return: float | None = None
        """The `stop_at_return` at which the run stopped before this launch, unless the settings now ask for more."""
        if directory and (withheld := dict.fromkeys(secret.setting for secret in secrets.find_secrets(config))):
            log.info(
                f"{', '.join(withheld)}: a secret is not stored, so a resume will ask for it. A value of "
                "${env:NAME} is stored, and is read from that environment variable."
            )
        latest = read_latest(directory.checkpoints, log.warning) if directory else None
        if directory and latest:
            self.checkpoint = with_settings(latest, directory.path)
            self._key = "directory"
            self.steps = latest.about["counters"]["steps"]
            self._stored_settings = self.checkpoint.about.get("settings")
            self.changes = _changes_since(self._stored_settings, config, own_loop)
            self.reached_return = _goal_that_holds(latest.about.get("reached_return"), config, self.changes)
            self.finished = self.has_no_training_left and not own_loop and (directory.path / "summary.json").exists()
            self._keep_first_warm_start(self.checkpoint)
            if read_config_file(directory.path, latest_about(directory.checkpoints).get("settings")).is_damaged:
                log.warning(
                    f"{one_line(directory.shown / 'config.yaml')} is missing, cut short or damaged, so the latest "
                    "checkpoint gives the settings that it lacks."
                )
            if own_loop:  # whether it has steps left is known only when it ends
                self.needs_new_score = any(_section_of(change) in _SCORED_WITH for change in self.changes)
            elif self.has_no_training_left:
                self._take_changes_without_steps(directory)
        elif config.warm_start and not config.imitates_baseline:
            self.checkpoint = read_warm_start(config.warm_start, log.warning)
        elif config.imitates_baseline and Path("baseline/run.json").exists():
            raise ConfigError(
                "warm_start: `baseline` could be your rule, or the run in ./baseline. For the run, give its absolute "
                "path. For the rule, rename that folder."
            )
        algorithm = self.checkpoint.about.get("identity", {}).get("algorithm") if self.checkpoint else None
        self._imitates = algorithm in ("bc", "iql") and not self.resumed and not config.algorithm.is_offline
        if self.checkpoint and not self.finished and not self._imitates:
            refuse_another_meaning(self.checkpoint, config, own_loop, self._key)
        self.keeps_normalizers = bool(self.resumed and self.resumed.about["normalize_observation"] == "keep")
        """True if the env's own normalising wrappers must stay in place, as in the older release that began the run."""
        self.network_revision = (
            self.checkpoint.about["network_revision"] if self.checkpoint else new_network_revision(config)
        )

    def _take_changes_without_steps(self, directory: RunDirectory) -> None:
        """For a run with no steps left, refuses new learning settings, and schedules a score for a new evaluation."""
        of_evaluation = [change for change in self.changes if _section_of(change) in _OF_EVALUATION]
        if refused := _of_training(self.changes):
            raise ConfigError(
                f"directory: {one_line(directory.shown)} already has its {self.steps:,} steps, so nothing would be "
                f"trained after changing {listed(refused)}. Name another directory for a new run, or raise `steps` to "
                "train on."
            )
        if of_evaluation and self._config.evaluation:
            self.ask_for_new_score()
        else:
            self.changes = []

    def note_layout(self, counts: Mapping[str, int], stored: Mapping[str, Any] | None) -> None:
        """Takes the chosen `workers` and `envs_per_worker` into the settings that are stored and compared.

        `stored` are the settings that the directory holds now, or None if this start has written nothing yet.
        """
        self._config = self._config.model_copy(update=counts)
        self._config_to_store = self._config_to_store.model_copy(update=counts)
        if self.steps is not None and (self._own_loop or not self.has_no_training_left):
            self.changes = _changes_since(stored or self._stored_settings, self._config, self._own_loop)

    def settings_to_store(self) -> StoredSettings:
        return StoredSettings.of(self._config_to_store, self._derived)

    def ask_for_new_score(self) -> None:
        self.finished = False
        self.needs_new_score = True

    def _keep_first_warm_start(self, resumed: Checkpoint) -> None:
        first = (resumed.about.get("settings") or {}).get("warm_start")
        if self._config.warm_start and str(self._config.warm_start) != first:
            self._log.warning("warm_start is not used: the run resumes from a checkpoint of its own.")
        self._config_to_store = self._config.model_copy(update={"warm_start": first})

    @property
    def resumed(self) -> Checkpoint | None:
        return None if self.steps is None else self.checkpoint

    @property
    def has_no_training_left(self) -> bool:
        """True if the run that resumes has no training left, since it has reached `steps` or `stop_at_return`."""
        has_all_steps = self.steps is not None and self._config.steps is not None and self.steps >= self._config.steps
        return has_all_steps or self.reached_return is not None

    def env_state(self) -> dict[str, str]:
        """Returns the env attributes that `set_env` had set before the resume, except those that held a secret."""
        stored = self.resumed.about.get("env_state", {}) if self.resumed else {}
        if lost := [name for name, text in stored.items() if secrets.WITHHELD in text]:
            self._log.warning(
                f"set_env: a secret is not stored with a run, so the envs start without {', '.join(lost)}. Set it "
                "again, as ${env:NAME} if a resume should read it from an environment variable."
            )
        return {name: text for name, text in stored.items() if name not in lost}

    def statistics(self) -> RunStatistics:
        statistics = RunStatistics(total_steps=self._config.steps)
        if self.resumed:
            statistics.resume(self.resumed.about, self.resumed.snapshot.version)
        return statistics

    def restore(self, learner: Learner) -> None:
        """Loads the stored weights into the learner. A resume also restores the rest of its state."""
        if not self.checkpoint:
            return
        stored_env = self.checkpoint.programs.mapping.env
        if self.resumed and stored_env.is_game != learner.mapping.env.is_game:
            raise ConfigError(f"directory: its run has {stored_env}, but this env is of another kind. Name another.")
        for name, own in learner.networks.items():
            source = self._source_of(name)
            stored = source.program.spaces
            spaces = own.spaces
            if self._key == "warm_start":  # masks change no weight, and a simulator may have had none
                stored = stored.with_masks(spaces.masked)
                if own.is_default and not self._imitates:  # nor does the room for a set's items
                    stored = stored.with_room_of(spaces)
            if not stored.fits(spaces):
                raise ConfigError(
                    f"{self._key}: its run has {stored}, but this one has {spaces}. Name another directory."
                )
            if self._imitates:
                self._imitate(own, source)
            elif not self.resumed and not _critics_see_alike(source.program, own):
                self._load_without_critic(own, source)
                self._with_new_critics.add(name)
            else:
                tracking.load_weights(own, source.snapshot.weights, self._key)
            if not self.resumed:
                learner.warm_start(name, {} if self._imitates else self._usable_state(name, source))
        if self.resumed:
            learner.restore(self.resumed.state)
            self._announce_resume()

    def _usable_state(self, name: str, source: StoredPolicy) -> Mapping[str, np.ndarray]:
        """Returns what a warm start may take of a policy's state: all of it, unless its critics saw other inputs."""
        if name not in self._with_new_critics:
            return source.state
        return {key: source.state[key] for key in source.state if key.startswith(_REWARD_STATE)}

    def _load_without_critic(self, network: Network, source: StoredPolicy) -> None:
        """Loads only the weights that choose actions, from a run whose critics saw other parts of the observation."""
        pairs = zip(network.snapshot("", 0).names, network.variables, strict=True)
        variables = [variable for name, variable in pairs if not name.startswith(_VALUE_SCOPES)]
        stored = zip(source.snapshot.names, source.snapshot.weights, strict=True)
        tracking.assign("model", variables, [x for name, x in stored if not name.startswith(_VALUE_SCOPES)], self._key)
        tracking.refresh_layers(network)
        self._log.info("warm_start: `critic_only` differs from that run's, so the values are learned afresh.")

    def _imitate(self, network: Network, source: StoredPolicy) -> None:
        """Teaches a network to act as a `bc` or `iql` policy does, on the observations in that run's replay."""
        from tfdist.algorithms.distillation import distil

        if "replay/frame0" not in source.state:
            raise ConfigError("warm_start: this file holds only a policy of bc or iql; name its run's directory")
        positions = frame_positions(source.program.spaces, source.program.full_spaces or source.program.spaces)
        frames = [source.state[f"replay/frame{i}"] for i in positions]
        agreement = distil(network, source.program, source.snapshot, frames)
        said = f"warm_start: the network has learned to act as that run does in {agreement:.0%} of its observations."
        if agreement < FAIR_AGREEMENT:
            self._log.warning(f"{said} For more, use a larger model, with normalised observations.")
        else:
            self._log.info(said)

    def has_normalizer(self, policy: str, default: bool) -> bool:
        """Returns whether the weights that the policy starts from have learned on normalised observations."""
        return has_normalizer(self._source_of(policy).snapshot) if self.checkpoint and not self._imitates else default

    def _source_of(self, policy: str) -> StoredPolicy:
        assert self.checkpoint
        with naming_setting(self._key):
            return self.checkpoint.of_policy(policy) if self.resumed else self.checkpoint.best_match(policy)

    def refuse_another_model(self, programs: Programs) -> None:
        if not self.checkpoint or self._imitates:
            return
        for name in programs.mapping.learners:
            if name in self._with_new_critics:  # the two graphs number their weights differently
                continue
            source = self._source_of(name)
            own = programs.by_policy[name]
            has_other_room = bool(own.spaces.observation.sets) and not own.spaces.can_play(source.program.spaces)
            if not has_other_room and not act_alike(source.program, own, source.snapshot):
                raise ConfigError(
                    f"{self._key}: this model acts otherwise than the one that trained its weights. Give the same "
                    "model, with the same activations and scaling of its inputs, or start a new run without those "
                    "weights."
                )

    def _announce_resume(self) -> None:
        if not self._directory or not self.checkpoint or self.steps is None:
            return
        lost = max(self._directory.last_known_steps() - self.steps, 0)
        loss = f" {self._config.source.lost_steps.format(lost)}" if lost else ""
        version = self.checkpoint.snapshot.version
        self._log.info(
            f"Resuming from step {self.steps:,}, policy version {version:,}, with the stored learning settings where "
            f"none are given.{loss}"
        )
        for change in self.changes:
            if change.affects_learning:
                self._log.warning(f"at step {self.steps:,}, this start changes {change}.")
            elif not (self._own_loop and change.setting in self._derived):  # its first request may still change those
                self._log.info(f"At step {self.steps:,}, this start changes {change}.")

    def release(self) -> None:
        """Frees the checkpoint, and closes its file."""
        self.checkpoint = None


def _critics_see_alike(stored: Program, network: Network) -> bool:
    """Checks whether a stored policy's critics saw the same `critic_only` parts as those of `network`, or none."""
    if not (stored.full_spaces and network.critic_only):
        return not (stored.full_spaces or network.critic_only)
    return stored.full_spaces.with_masks(False).fits(network.env_spaces.with_masks(False))


def read_warm_start(location: Path, warn: Callable[[str], None]) -> Checkpoint:
    """Returns the checkpoint that `warm_start` names. If it holds only a policy, the run's latest state is added."""
    path = location.expanduser()
    if path == Path("baseline") and not path.exists():
        raise ConfigError("warm_start: `baseline` imitates a rule of yours, so give one as baseline=module:function")
    try:
        checkpoint = find_policy(path, "served", warn, policy_only=False)
    except ServesFallback:  # to learn on from, its newest network is better than none
        checkpoint = find_policy(path, "latest", warn, policy_only=False)
    checkpoint = with_settings(checkpoint, path if path.is_dir() else path.absolute().parent.parent)
    if "counters" in checkpoint.about:
        return checkpoint
    with contextlib.suppress(Damaged):
        latest = read_latest(path / "checkpoints" if path.is_dir() else path.parent, warn, needs_replay=False)
        if latest and latest.about.get("run_id") == checkpoint.about.get("run_id"):
            return dataclasses.replace(checkpoint, state=latest.state)
    return checkpoint


def with_settings(checkpoint: Checkpoint, directory: Path) -> Checkpoint:
    """Returns a checkpoint with its run's settings, read from `directory` if release 0.1 wrote it without them."""
    if "settings" in checkpoint.about:
        return checkpoint
    about = with_settings_of_0_1(checkpoint.about, directory, read_config_file(directory, None).values)
    return dataclasses.replace(checkpoint, about=about)


def _section_of(change: Change) -> str:
    return change.setting.partition(".")[0]


def _of_training(changes: Sequence[Change]) -> list[Change]:
    """Returns the changes that would make a run learn something else, and not only be scored otherwise."""
    return [change for change in changes if change.affects_learning and _section_of(change) not in _OF_EVALUATION]


def _goal_that_holds(reached: float | None, config: Config, changes: Sequence[Change]) -> float | None:
    """Returns the goal that a run has `reached`, or None if its goal is now higher or gone, or its task is another."""
    goal = config.stop_at_return
    return None if reached is None or goal is None or goal > reached or _of_training(changes) else reached


def _changes_since(stored: Mapping[str, Any] | None, config: Config, own_loop: bool) -> list[Change]:
    if not stored:
        return []
    old = _comparable(stored, own_loop)
    new = _comparable(plain(config), own_loop)
    return list(find_changes(old, new, plain(config, given_only=True)))


def refuse_another_meaning(checkpoint: Checkpoint, config: Config, own_loop: bool, key: str) -> None:
    """Raises ConfigError if a changed setting gives the stored weights another meaning. The message names `key`."""
    if not checkpoint.about.get("settings"):
        return
    was_own_loop = checkpoint.about.get("identity", {}).get("algorithm") == OWN_LOOP
    stored = checkpoint.about["settings"]
    given = plain(config)
    learned = checkpoint.programs.mapping.learners
    for name in [name for name, policy in config.policies.items() if not policy.frozen] or [ONLY_POLICY]:
        if name not in learned and len(learned) > 1 and config.policies:  # it was frozen, or is refused later
            continue
        old = _as_built(stored_for_policy(stored, name if name in learned else learned[0]), was_own_loop)
        new = _as_built(stored_for_policy(given, name), own_loop)
        if changes := changes_of_meaning(old, new, value_scale=key == "directory"):
            other = "name another directory" if key == "directory" else "unset warm_start"
            whose = f"the weights of {name}" if config.policies else "its weights"
            raise ConfigError(
                f"{key}: {whose} would mean something else after changing {listed(changes)}. "
                f"Set the earlier value, or {other} to train new weights."
            )


def _comparable(settings: Mapping[str, Any], own_loop: bool) -> dict[str, Any]:
    """Returns settings as a checkpoint holds them, which is after a round trip through JSON."""
    return json.loads(strict_json(used_by_own_loop(settings) if own_loop else settings))


def _as_built(settings: Mapping[str, Any], own_loop: bool) -> Mapping[str, Any]:
    """Returns the settings that shaped the network. A `Chief` builds ppo's network, whatever its `algorithm` is."""
    return {**settings, "algorithm": {"name": "ppo"}} if own_loop else settings
