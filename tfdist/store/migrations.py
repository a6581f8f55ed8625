"""Converts the data that releases 0.1 and 0.2 stored, as it is read, so that old runs and sweeps resume unchanged."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from tfdist.config import tagged
from tfdist.config.algorithms import BUILT_IN
from tfdist.config.policies import PolicySettings, with_whole_algorithms
from tfdist.config.schema import Config
from tfdist.config.sections import USUAL_EPISODES, EvaluationSettings, ModelSettings
from tfdist.config.values import Section
from tfdist.config.walking import given_in, leaves
from tfdist.config.writing import PythonValue, is_local_name, plain
from tfdist.core.formats import LAST_PLAIN_Q_REVISION, NETWORK_REVISION
from tfdist.sampling.evaluation import standard_error

_OLD_ALGORITHM_DEFAULTS: dict[str, dict[str, bool]] = {
    **{name: {"clip_rewards": True} for name in ("ppo", "impala")},
    **{name: {"clip_rewards": True, "normalize_rewards": False} for name in ("a2c", "a3c")},
    **{name: {"normalize_rewards": False} for name in ("dqn", "sac", "crossq")},
}
"""The values to assume, by algorithm, for settings that an old run did not store because they did not yet exist."""

_CHANGED_DEFAULTS = {"crossq": {"noise_correlation": 0.0}}
"""The defaults that release 0.2 had, by algorithm, for settings whose default is now another."""

_OBJECT_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_<][\w.<>]*")


# Runs


def migrate_about(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's plain data, with the entries that an earlier release did not write filled in."""
    about = {"network_revision": 1, **stored}
    if about.get("settings"):
        about["settings"] = migrate_settings(about["settings"])
    if "schedule" not in about or "scorer" in about:  # it holds only a policy, or is of this release
        return about
    schedule = about["schedule"]
    pending = [[*due, False][:5] for due in schedule["pending"]]  # the fifth item says whether it is the final one
    source = about.get("source", {})
    senders = {sender: [taken, 0] for sender, taken in source.get("sequences", {}).items()}
    return {
        "scorer": {},
        "longest_episode": 0,
        "info_keys": {},
        "normalize_observation": "keep",  # wrappers that normalise were left in the env
        **about,
        "schedule": {"final_version": None, **schedule, "pending": pending},
        "source": {"is_direct": True, **source},  # live agents were served directly by default
        "inbox": {"senders": senders, "pieces": [], "dropped": 0, "episodes": []} | about.get("inbox", {}),
    }


def with_settings_of_0_1(about: dict[str, Any], directory: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the `settings` of a run directory to a checkpoint of release 0.1, unless that belongs to another run."""
    more: dict[str, Any] = {"settings": migrate_settings(settings) or None}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        run = json.loads((directory / "run.json").read_bytes())
        if run["run_id"] != about.get("run_id"):
            return about
        more["identity"] = {"algorithm": run["algorithm"]}
    return about | more


def migrate_score(stored: Mapping[str, Any], deterministic: bool) -> dict[str, Any]:
    """Returns a stored evaluation with `standard_error` and `deterministic` added, which old releases lacked."""
    return {"standard_error": standard_error(stored["returns"]), "deterministic": deterministic, **stored}


def asked_to_normalize(about: Mapping[str, Any]) -> bool:
    """Returns whether a checkpoint's run had `normalize_observations` on. It is always False for a user's own loop."""
    algorithm = (about.get("settings") or {}).get("algorithm") or {}
    is_own_loop = about.get("identity", {}).get("algorithm") != algorithm.get("name")
    return bool(algorithm.get("normalize_observations")) and not is_own_loop


def migrate_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's stored settings, with the values that the run used for settings that did not yet exist."""
    settings = _migrate_algorithm(stored)
    if isinstance(policies := stored.get("policies"), Mapping):
        settings["policies"] = {  # a policy with the run's algorithm inherits what it lacks
            name: _migrate_algorithm(own) if own and _algorithm_name(own) != _algorithm_name(stored) else own
            for name, own in policies.items()
        }
    return settings


def _algorithm_name(settings: Mapping[str, Any]) -> object:
    algorithm = settings.get("algorithm")
    return algorithm.get("name") if isinstance(algorithm, Mapping) else algorithm


def _migrate_algorithm(settings: Mapping[str, Any]) -> dict[str, Any]:
    algorithm = settings.get("algorithm")
    if not isinstance(algorithm, Mapping):
        return dict(settings)
    return {**settings, "algorithm": {**_OLD_ALGORITHM_DEFAULTS.get(algorithm.get("name", ""), {}), **algorithm}}


def guess_python_values(settings: Mapping[str, Any], env_text: str | None) -> Iterator[PythonValue]:
    """Guesses which stored settings were Python objects, tuples or arrays, for a run that has no settings.json.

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


class _ModelOf02(ModelSettings):
    """Model settings under which a new run builds the default Q-network of release 0.2."""


def new_network_revision(config: Config) -> int:
    """Returns the revision of a new run's default network, which is older for a trial of a sweep that 0.2 began."""
    return LAST_PLAIN_Q_REVISION if isinstance(config.model, _ModelOf02) else NETWORK_REVISION


def migrate_sweep_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config in a sweep.json, with the settings that an earlier release did not have filled in."""
    return {**migrate_settings(stored), "sweep": {"seeds_per_trial": 1, **stored["sweep"]}}


def is_sweep_of_0_2(sweep_json: Mapping[str, Any] | None, checkpoints: Iterable[Mapping[str, Any]]) -> bool:
    """Returns whether release 0.2 began a sweep, judging by sweep.json or, if that is lost, by its checkpoints."""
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
        "learning_starts": getattr(algorithm, "learning_starts", None),
        **_CHANGED_DEFAULTS.get(algorithm.name, {}),
    }
    if is_trial:  # that release did not fit them to `envs`
        defaults |= {"batch_steps": algorithm.batch_steps, "unroll_steps": algorithm.unroll_steps}
    update: dict[str, Any] = {"algorithm": _with_defaults(algorithm, defaults)}
    if config.policies:
        policies = with_whole_algorithms(config).policies
        update["policies"] = {name: _policy_of_0_2(own) for name, own in policies.items()}
    if is_trial and isinstance(config.model, ModelSettings):
        update["model"] = _ModelOf02.model_validate(given_in(config.model))
    if config.evaluation or is_trial:
        evaluation = _EvaluationOf02.model_validate(given_in(config.evaluation or {}))
        update["evaluation"] = _with_defaults(evaluation, {"episodes": USUAL_EPISODES, "deterministic": True})
    if is_trial and config.source.has_envs and not (config.envs or config.envs_per_worker):
        update["envs_per_worker"] = _envs_per_worker_of_0_2(config)
    return config.model_copy(update=update)


def _policy_of_0_2(policy: PolicySettings) -> PolicySettings:
    """Returns a policy's settings with release 0.2's defaults, if it names an algorithm that is not the run's.

    Such an algorithm has all its settings filled in, so one that has today's default is taken to be unset.
    """
    own = policy.algorithm or {}
    if (name := own.get("name")) not in BUILT_IN:
        return policy
    fields = BUILT_IN[name][0].model_fields
    old = {"normalize_observations": False, **_OLD_ALGORITHM_DEFAULTS.get(name, {}), **_CHANGED_DEFAULTS.get(name, {})}
    unset = {key: value for key, value in old.items() if key in own and own[key] == fields[key].default}
    return policy.model_copy(update={"algorithm": own | unset})


def _envs_per_worker_of_0_2(config: Config) -> int:
    """Returns release 0.2's default for `envs_per_worker`. That release had no default for `envs`."""
    listed = config.cluster.worker
    workers = (
        (config.workers or 1) if listed is None else (len(listed) or config.workers or 1) * config.worker_processes
    )
    if isinstance(config.env, list):
        return math.ceil(len(config.env) / workers)
    return min(math.ceil(config.algorithm.unrolls / workers), 8)


def _with_defaults(section: Section, defaults: Mapping[str, Any]) -> Section:
    unset = type(section).model_fields.keys() - section.model_fields_set
    return section.model_copy(update={key: value for key, value in defaults.items() if key in unset})


def score_of_0_2(evaluation: Mapping[str, Any]) -> float:
    """Returns release 0.2's score for a trial: wins less losses against opponents, and otherwise the mean return."""
    if evaluation.get("win_rate") is None or evaluation.get("loss_rate") is None:
        return evaluation["mean_return"]
    return evaluation["win_rate"] - evaluation["loss_rate"]
