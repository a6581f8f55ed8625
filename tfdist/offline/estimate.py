"""Scores a stored policy on logged decisions, with no env."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box, Discrete

from tfdist.config.data import DataSettings
from tfdist.core.errors import ConfigError
from tfdist.core.spaces import Spaces
from tfdist.offline.datasets import read_rows, with_columns_of
from tfdist.offline.estimation import DoublyRobust, Estimate, Logged, RewardModel, cannot_answer
from tfdist.offline.fingerprint import Fingerprint
from tfdist.offline.rows import Rows, env_actions, parts
from tfdist.offline.spool import Spool
from tfdist.policy.policy import Policy
from tfdist.reporting.log import RunLog
from tfdist.store.finding import Choice, find_policy

_MODEL_ROWS, _MODEL_NUMBERS = 10_000, 2**23
"""The most that the model of the rewards is fitted on."""

_LEARNED_FROM_IT = (
    "the policy has learned from decisions in it, so it would get credit for their luck. Use decisions that training "
    "has not seen, such as a later period's"
)


def estimate(run: str | os.PathLike[str], data: DataSettings, choice: Choice, deterministic: bool | None) -> Estimate:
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
            if not learned_from and _share_files(earlier.path, data.path):  # release 0.2 stored only the path
                raise cannot_answer(_LEARNED_FROM_IT)
        with contextlib.closing(Spool(program.spaces, None)) as spool:
            _fill(spool, data, program.spaces, Fingerprint(learned_from), log.warning)
            return _estimate(spool, Policy(program, checkpoint.snapshot), program.spaces, deterministic)


def _share_files(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    paths = [os.path.realpath(os.path.expanduser(path)) for path in (first, second)]
    return os.path.commonpath(paths) in paths


def _fill(
    spool: Spool, data: DataSettings, spaces: Spaces, fingerprint: Fingerprint, warn: Callable[[str], None]
) -> None:
    """With the decisions that have a probability."""
    others = on_a_bound = 0
    for rows in read_rows(data, spaces, True, warn):
        if not (rows["terminated"] | rows["truncated"]).all():
            raise cannot_answer(
                "its decisions do not stand alone: those of a stream or an episode affect each other's rewards. Score "
                "the policy in an env, or on live traffic with deployment=gated"
            )
        fingerprint.add(rows)
        usable = rows[~np.isnan(rows["probability"])]
        spool.add(usable)
        others += len(rows) - len(usable)
        for leaf, actions in zip(spaces.action.leaves, parts(usable, "action"), strict=True):
            if isinstance(leaf.space, Box):
                on_a_bound += int(((actions <= leaf.space.low) | (actions >= leaf.space.high)).sum())
    if fingerprint.overlaps_known:
        raise cannot_answer(_LEARNED_FROM_IT)
    if not spool.size:
        raise cannot_answer(
            "it has no probabilities. It needs decisions that were made at random, each with the chance of the action "
            "that was taken in a column `probability`; a live agent's record has those for the actions it sampled"
        )
    if on_a_bound > 0.01 * spool.size:
        raise cannot_answer(f"{on_a_bound:,} of its actions were clipped to a bound, where they have no density")
    if others:
        warn(f"{others:,} decisions were not sampled, or have no probability; it uses the other {spool.size:,}.")


def _estimate(spool: Spool, policy: Policy, spaces: Spaces, deterministic: bool) -> Estimate:
    def logged(rows: Rows, numbers: np.ndarray) -> Logged:
        frames, count = parts(rows, "frame"), len(rows)
        (observations, masks), actions = spaces.split(frames), env_actions(rows, spaces)
        if deterministic:
            best = spaces.action.flatten(policy.act_batch(observations, masks=masks))
            pairs = zip(best, actions, strict=True)
            chances = np.all([(ours == theirs).reshape(count, -1).all(1) for ours, theirs in pairs], 0)
        else:
            chances = np.exp(policy.log_prob(observations, spaces.action.nest(actions), masks=masks))
        indices, scores = np.zeros(count, int), np.ones((count, 1))
        shares = scores
        if isinstance(space := spaces.action.space, Discrete):
            indices, scores = rows["action0"], policy.probabilities(observations, masks=masks)
            shares = (best[0][:, None] - space.start == np.arange(space.n)) * 1.0 if deterministic else scores
        flat = np.concatenate([frame.reshape(count, -1) for frame in frames], 1, dtype=np.float64)
        weights = chances / rows["probability"]
        return Logged(numbers, flat, indices, rows["reward"], weights, shares, scores, rows["is_guessed"])

    size = min(spool.size, _MODEL_ROWS, max(_MODEL_NUMBERS // spaces.frame_bytes, 100))
    picked = np.sort(np.random.default_rng(0).choice(spool.size, size, replace=False))
    model = RewardModel(logged(np.concatenate([spool.read(number, 1) for number in picked]), picked))
    estimator, first = DoublyRobust(), 0
    for rows in spool.chunks():
        chunk = logged(rows, np.arange(first, first := first + len(rows)))
        likeliest = (chunk.weights * rows["probability"]).max()
        estimator.add(chunk, model.predict(chunk), float(likeliest / rows["probability"].min()))
    return estimator.result()
