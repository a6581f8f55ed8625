"""What to change when the envs are slow, and fewer steps would help more than faster ones."""

from __future__ import annotations

from gymnasium.spaces import Box, Discrete

from tfdist.config.schema import Config
from tfdist.config.sections import ModelSettings
from tfdist.envs.multiagent.roster import AnySpaces, Roster
from tfdist.reporting.progress import clock_time
from tfdist.sampling.hindsight import has_goals

SLOW_STEP_SECONDS = 0.01
"""For all workers together. From about here on, a gradient step for each env step costs less than the step itself."""

_LONG_WAIT_SECONDS = 120


def fewer_steps(config: Config, spaces: AnySpaces) -> str:
    """Settings that learn from fewer steps, for a run whose learner has time to spare. Empty if there are none."""
    if isinstance(spaces, Roster):  # among agents that all learn, a replay goes out of date
        return ""
    settings, changes = config.algorithm, []
    is_recurrent = isinstance(config.model, ModelSettings) and config.model.memory
    is_bounded = all(isinstance(leaf.space, Box) and leaf.space.is_bounded() for leaf in spaces.action.leaves)
    best = "ppo"
    if not is_recurrent and isinstance(spaces.action.space, Discrete):
        best = "dqn"
    elif not is_recurrent and is_bounded:
        best = "crossq"
    if settings.name != best:
        changes.append(f"algorithm={best}")
    if best == "dqn" and getattr(settings, "samples_per_insert", 0) < 128:
        changes.append("algorithm.samples_per_insert=128")
    if best == "ppo" and getattr(settings, "epochs", 0) < 20:
        changes.append("algorithm.epochs=20")
    if has_goals(spaces) and best != "ppo" and not (getattr(settings, "hindsight", False) or config.vector_env):
        changes.append("algorithm.hindsight=true")
    if not changes:
        return ""
    return (
        f"The learner has time to spare, so a run that needs fewer steps should finish sooner: try {' '.join(changes)}."
    )


def long_first_wait(config: Config, steps_per_second: float, steps_so_far: int = 0) -> str:
    """Says when learning will begin, if that is a long way off."""
    settings = config.algorithm
    batch_steps = settings.unrolls * settings.unroll_steps
    key, steps = "batch_steps", batch_steps
    if getattr(settings, "learning_starts", 0) > batch_steps:
        key, steps = "learning_starts", getattr(settings, "learning_starts", 0)
    if steps_so_far >= steps or steps / steps_per_second < _LONG_WAIT_SECONDS:
        return ""
    return (
        f"at {steps_per_second:.3g} steps a second, learning begins only after {clock_time(steps / steps_per_second)}, "
        f"when {steps:,} steps are in. To begin sooner, lower algorithm.{key}, or add workers."
    )
