"""Scores a stored policy on logged decisions, with no env."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Discrete

from tfdist.config.data import DataSettings
from tfdist.core.encoding import without_encoding
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces
from tfdist.offline.datasets import read_rows, with_columns_of
from tfdist.offline.estimation import DoublyRobust, Estimate, Logged, OwnDecisions, RewardModel, cannot_answer
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.rows import Rows, Spool, env_actions, parts, row_type
from tfdist.policy.policy import Policy
from tfdist.reporting.log import RunLog
from tfdist.store.finding import Choice, find_policy

_MODEL_ROWS = 10_000
_MODEL_NUMBERS = 2**23
"""Limits the total size of the observations that the reward model is fitted on, to bound its memory."""
_MOST_CHANCES = 2**22
"""Limits the number of rows times the number of actions that are scored at a time, to bound the memory."""
_MOST_INDICATORS = 64
"""The largest one-hot width for a categorical input of the reward model. Further categories share columns."""

_LEARNED_FROM_IT = (
    "the policy has learned from decisions in it, so it would get credit for their luck. Use decisions that training "
    "has not seen, such as a later period's"
)


def estimate(run: str | os.PathLike[str], data: DataSettings, choice: Choice, deterministic: bool | None) -> Estimate:
    """Estimates the mean reward of a run's policy from logged decisions. Raises ConfigError if they are unsuitable."""
    with contextlib.closing(RunLog(verbose=True)) as log:
        found = find_policy(run, choice, log.warning)
        if found.programs.mapping.env.is_game or found.of_policy().program.state_size:
            raise ConfigError("data: a policy with memory, or for several agents, can be scored only in its env")
        checkpoint = found.of_policy()
        program = checkpoint.program
        if deterministic is None:
            deterministic = not program.samples
        if deterministic and program.spaces.action.has_box:
            raise cannot_answer(
                "the policy's best continuous action is never exactly a logged one. Score its sampled actions, with "
                "--stochastic"
            )
        learned_from = checkpoint.about.get("data_hashes", ())
        if stored := (checkpoint.about.get("settings") or {}).get("data"):
            earlier = DataSettings.model_validate(stored)
            data = with_columns_of(data, earlier)
            if not learned_from and _share_files(str(earlier.path), str(data.path)):  # release 0.2 stored only the path
                raise cannot_answer(_LEARNED_FROM_IT)
        spaces = program.spaces
        # The rows are encoded already, so the policy that scores them takes codes.
        coded = Spaces(without_encoding(spaces.observation.space), without_encoding(spaces.action.space), spaces.masked)
        policy = Policy(replace(program, spaces=coded), checkpoint.snapshot)
        with contextlib.closing(_ScoredLog(policy, coded, deterministic)) as scored:
            features = list(checkpoint.about.get("data_features", ()))
            chunks = read_rows(data, spaces, True, log.warning, is_scoring=True, features=features)
            scored.read(chunks, Fingerprint(learned_from))
            return scored.estimate(log.warning)


def _share_files(first: str, second: str) -> bool:
    paths = [os.path.realpath(os.path.expanduser(path)) for path in (first, second)]
    return os.path.commonpath(paths) in paths


class _ScoredLog:
    """Collects the logged decisions that can be used to evaluate one policy, and estimates its mean reward."""

    def __init__(self, policy: Policy, spaces: Spaces, deterministic: bool) -> None:
        self._policy = policy
        self._spaces = spaces
        self._deterministic = deterministic
        self._sampled = Spool(row_type(spaces))
        self._unsampled = 0
        self._on_a_bound = 0
        self._own = OwnDecisions()
        self._has_served = deterministic
        """True while the decisions logged under the evaluated policy's version number match its greedy actions."""

    def read(self, chunks: Iterable[Rows], fingerprint: Fingerprint) -> None:
        for rows in chunks:
            if not (rows["terminated"] | rows["truncated"]).all():
                raise cannot_answer(
                    "its decisions do not stand alone: those of a stream or an episode affect each other's rewards. "
                    "Score the policy in an env, or on live traffic with deployment=gated"
                )
            fingerprint.add(rows)
            is_own = rows["version"] == self._policy.version
            if self._has_served and is_own.any():
                # Not 1, because LiteRT and TensorFlow may break a tie between actions differently.
                self._has_served = self._takes_logged_action(rows[is_own]).mean() >= 0.99
            self._own.add(rows["reward"], is_own, rows["is_guessed"])
            sampled = rows[~np.isnan(rows["probability"])]
            self._sampled.add(sampled)
            self._unsampled += len(rows) - len(sampled)
            for leaf, actions in zip(self._spaces.action.leaves, parts(sampled, "action"), strict=True):
                if isinstance(leaf.space, Box):
                    self._on_a_bound += int(((actions <= leaf.space.low) | (actions >= leaf.space.high)).sum())
        if fingerprint.overlaps_known:
            raise cannot_answer(_LEARNED_FROM_IT)

    def estimate(self, warn: Callable[[str], None]) -> Estimate:
        # The sampled decisions of a service's own record are few, and are those that the policy has learned from.
        if self._has_served and self._own.is_enough:
            return self._own.result()
        if not self._sampled.size:
            raise cannot_answer(
                "it has no probabilities. It needs decisions that were made at random, each with the chance of the "
                "action that was taken in a column `probability`; a live agent's record has those for the actions it "
                "sampled"
            )
        if self._on_a_bound > 0.01 * self._sampled.size:
            raise cannot_answer(
                f"{self._on_a_bound:,} of its actions were clipped to a bound, where they have no density"
            )
        if self._unsampled:
            warn(
                f"{self._unsampled:,} decisions were not sampled, or have no probability; it uses the other "
                f"{self._sampled.size:,}."
            )
        return self._doubly_robust()

    def _doubly_robust(self) -> Estimate:
        spool = self._sampled
        space = self._spaces.action.space
        most_rows = max(_MOST_CHANCES // int(space.n), 1) if isinstance(space, Discrete) else _MODEL_ROWS
        size = min(spool.size, most_rows, _MODEL_ROWS, max(_MODEL_NUMBERS // self._spaces.frame_bytes, 100))
        picked = np.sort(np.random.default_rng(0).choice(spool.size, size, replace=False))
        sample = np.concatenate([spool.read(number, 1) for number in picked])
        if (is_known := ~sample["is_foreign"]).any():
            sample, picked = sample[is_known], picked[is_known]
        model = RewardModel(self._logged(sample, picked))
        estimator = DoublyRobust()
        first = 0
        for rows in spool.chunks(most_rows):
            logged = self._logged(rows, np.arange(first, first + len(rows)))
            likeliest = (logged.weights * rows["probability"]).max()
            estimator.add(logged, model.predict(logged), float(likeliest / rows["probability"].min()))
            first += len(rows)
        return estimator.result()

    def _best_actions(self, rows: Rows) -> list[np.ndarray]:
        observations, masks = self._spaces.split(parts(rows, "frame"))
        return self._spaces.action.flatten(self._policy.act_batch(observations, masks=masks, deterministic=True))

    def _takes_logged_action(self, rows: Rows) -> np.ndarray:
        pairs = zip(self._best_actions(rows), env_actions(rows, self._spaces), strict=True)
        return np.all([(ours == theirs).reshape(len(rows), -1).all(1) for ours, theirs in pairs], 0)

    def _logged(self, rows: Rows, numbers: np.ndarray) -> Logged:
        policy = self._policy
        spaces = self._spaces
        observations, masks = spaces.split(parts(rows, "frame"))
        if self._deterministic:
            chances = self._takes_logged_action(rows)
        else:
            chances = np.exp(policy.log_prob(observations, spaces.action.nest(env_actions(rows, spaces)), masks=masks))
        indices = np.zeros(len(rows), int)
        shares = scores = np.ones((len(rows), 1))
        if isinstance(space := spaces.action.space, Discrete):
            indices = rows["action0"]
            shares = scores = policy.probabilities(observations, masks=masks)
            if self._deterministic:
                shares = (self._best_actions(rows)[0][:, None] - space.start == np.arange(space.n)) * 1.0
        weights = chances * ~rows["is_foreign"] / rows["probability"]
        return Logged(numbers, self._flat(rows), indices, rows["reward"], weights, shares, scores, rows["is_guessed"])

    def _flat(self, rows: Rows) -> np.ndarray:
        """Returns each observation and its mask as one vector for the reward model, with categories as one-hot."""
        arrays = [array.reshape(len(rows), -1) for array in parts(rows, "frame")]
        for position, leaf in enumerate(self._spaces.observation.leaves):
            if 0 < len(leaf.choices) <= _MOST_INDICATORS:
                widths = np.minimum(leaf.choices, _MOST_INDICATORS)
                columns = arrays[position] % widths + np.cumsum(widths) - widths
                arrays[position] = np.zeros((len(rows), widths.sum()))
                np.put_along_axis(arrays[position], columns, 1, 1)
        return np.concatenate(arrays, 1, dtype=np.float64)

    def close(self) -> None:
        self._sampled.close()
