"""A sweep that release 0.2 began goes on with that release's defaults and score, so that its trials stay comparable."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfdist.config.schema import Config
from tfdist.config.sections import USUAL_EPISODES, EvaluationSettings
from tfdist.config.values import Section
from tfdist.store.checkpoints import latest_about

REVISION = 2
"""Says which defaults and score a new sweep has. It is stored in sweep.json, where release 0.2 stored none."""


def has_first_revision(directory: Path) -> bool:
    """Says whether release 0.2 began the sweep. If sweep.json is lost, a trial that that release trained shows it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return bool(json.loads((directory / "sweep.json").read_bytes()).get("revision", 1) == 1)
    abouts = map(latest_about, directory.glob("*/checkpoints"))
    return any(about and "scorer" not in about for about in abouts)


def with_first_defaults(config: Config, is_trial: bool) -> Config:
    """Sets what `config` leaves unset as release 0.2 did. Only a trial has an `evaluation` that nobody has set."""
    algorithm = config.algorithm
    defaults = {
        "normalize_observations": algorithm.is_offline,
        "normalize_rewards": not hasattr(algorithm, "replay_steps"),
        "clip_rewards": True,
        "entropy_weight": getattr(algorithm, "entropy_weight", None),
    }
    evaluation = config.evaluation or (EvaluationSettings() if is_trial else None)
    return config.model_copy(
        update={
            "algorithm": _filled(algorithm, defaults),
            "evaluation": evaluation and _filled(evaluation, {"episodes": USUAL_EPISODES, "deterministic": True}),
        }
    )


def _filled(section: Section, defaults: Mapping[str, Any]) -> Section:
    unset = type(section).model_fields.keys() - section.model_fields_set
    return section.model_copy(update={key: value for key, value in defaults.items() if key in unset})


def first_score(evaluation: Mapping[str, Any]) -> float:
    """Returns the wins less the losses against opponents, and otherwise the mean return."""
    if evaluation.get("win_rate") is None or evaluation.get("loss_rate") is None:
        return evaluation["mean_return"]
    return evaluation["win_rate"] - evaluation["loss_rate"]
