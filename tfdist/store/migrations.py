"""Adapts what releases 0.1 and 0.2 stored, as it is read, so that old runs and sweeps go on as they were."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from tfdist.config import tagged
from tfdist.config.python_values import PythonValue, is_local_name
from tfdist.config.schema import Config
from tfdist.config.sections import USUAL_EPISODES, EvaluationSettings
from tfdist.config.values import Section
from tfdist.config.walking import given_in, leaves
from tfdist.config.writing import plain

_OLD_ALGORITHM_DEFAULTS: dict[str, dict[str, bool]] = {
    **{name: {"clip_rewards": True} for name in ("ppo", "impala")},
    **{name: {"clip_rewards": True, "normalize_rewards": False} for name in ("a2c", "a3c")},
    **{name: {"normalize_rewards": False} for name in ("dqn", "sac", "crossq")},
}
"""Says what each algorithm did before these settings existed, wherever that differs from the default."""

_OBJECT_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_<][\w.<>]*")


# Runs


def migrate_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's stored settings, with the values that the run used for settings that did not yet exist."""
    settings = _migrate_algorithm(stored)
    if isinstance(policies := stored.get("policies"), Mapping):
        settings["policies"] = {name: own and _migrate_algorithm(own) for name, own in policies.items()}
    return settings


def _migrate_algorithm(settings: Mapping[str, Any]) -> dict[str, Any]:
    algorithm = settings.get("algorithm")
    if not isinstance(algorithm, Mapping):
        return dict(settings)
    return {**settings, "algorithm": {**_OLD_ALGORITHM_DEFAULTS.get(algorithm.get("name", ""), {}), **algorithm}}


def guess_python_values(settings: Mapping[str, Any], env_text: str | None) -> Iterator[PythonValue]:
    """Yields the settings that stand for Python values, for a run with no settings.json, such as one of release 0.1.

    `env_text` is the `env` in the run's checkpoint. It is None unless names and plain data could make the env.
    """
    exact_kwargs = tagged.loads(env_text)["kwargs"] if env_text else {}
    for key, written in settings.get("env_kwargs", {}).items():
        if key in exact_kwargs and plain(exact_kwargs[key]) == written:
            yield PythonValue(("env_kwargs", key), json.dumps(written), tagged.dumps(exact_kwargs[key]))
    for path, name in leaves(settings):
        if not (isinstance(name, str) and _OBJECT_NAME.fullmatch(name)):
            continue
        if path[0] in ("env", "env_kwargs", "env_wrappers", "evaluation"):
            is_object = env_text is None or is_local_name(name)
        else:
            may_be_object = path in (("model",), ("algorithm", "optimizer"), ("algorithm", "extra_loss"))
            is_object = may_be_object and (is_local_name(name) or name.startswith(("keras.", "tf_keras.")))
        if is_object:
            yield PythonValue(path, json.dumps(name), None)


# Sweeps. One that release 0.2 began keeps that release's defaults and score, so that its trials stay comparable.


class _EvaluationOf02(EvaluationSettings):
    """Evaluation settings under which envs keep every wrapper, as in release 0.2, so that scores may be clipped."""

    keeps_all_wrappers: ClassVar[bool] = True


def is_sweep_of_0_2(sweep_json: Mapping[str, Any] | None, checkpoints: Iterable[Mapping[str, Any]]) -> bool:
    """Returns whether release 0.2 began a sweep. If sweep.json is lost, the `about` of its checkpoints decides."""
    if sweep_json is not None:
        return bool(sweep_json.get("revision", 1) == 1)
    return any(about and "scorer" not in about for about in checkpoints)


def with_defaults_of_0_2(config: Config, is_trial: bool) -> Config:
    """Returns the config of a sweep, or of one trial, with release 0.2's defaults for the settings that are unset."""
    algorithm = config.algorithm
    defaults = {
        "normalize_observations": algorithm.is_offline,
        "normalize_rewards": not hasattr(algorithm, "replay_steps"),
        "clip_rewards": True,
        "entropy_weight": getattr(algorithm, "entropy_weight", None),
    }
    update: dict[str, Section] = {"algorithm": _with_defaults(algorithm, defaults)}
    if config.evaluation or is_trial:
        evaluation = _EvaluationOf02.model_validate(given_in(config.evaluation or {}))
        update["evaluation"] = _with_defaults(evaluation, {"episodes": USUAL_EPISODES, "deterministic": True})
    return config.model_copy(update=update)


def _with_defaults(section: Section, defaults: Mapping[str, Any]) -> Section:
    unset = type(section).model_fields.keys() - section.model_fields_set
    return section.model_copy(update={key: value for key, value in defaults.items() if key in unset})


def score_of_0_2(evaluation: Mapping[str, Any]) -> float:
    """Returns release 0.2's score for a trial: wins less losses against opponents, and otherwise the mean return."""
    if evaluation.get("win_rate") is None or evaluation.get("loss_rate") is None:
        return evaluation["mean_return"]
    return evaluation["win_rate"] - evaluation["loss_rate"]
