"""Builds the log's text for evaluations, and a run's closing summary: its score, its timings, and advice on speed."""

from collections.abc import Mapping

from tfdist.config.schema import Config
from tfdist.config.sources import STORED_DATA
from tfdist.core.env_spaces import EnvSpaces
from tfdist.core.errors import one_line
from tfdist.core.events import Evaluation, Result
from tfdist.reporting.advice import SLOW_STEP_SECONDS, advice, fewer_steps
from tfdist.reporting.causes import Symptoms
from tfdist.reporting.progress import amount, clock_time
from tfdist.reporting.statistics import RunStatistics
from tfdist.reporting.verdict import Comparisons

_HOW_TO_SCORE_ON_A_LOG = "To score the policy, give `tfdist evaluate --data` a log that it has not learned from."


def describe_score(mean_return: float, standard_error: float | None) -> str:
    return amount(mean_return) + ("" if standard_error is None else f" (standard error {amount(standard_error)})")


def describe_evaluation(evaluation: Evaluation, is_final: bool, is_ranked: bool) -> str:
    """Returns one line for the log that reports an evaluation's mean return, its episodes, and any rates of success."""
    text = (
        f"Evaluation at step {evaluation.steps:,}: return "
        f"{describe_score(evaluation.mean_return, evaluation.standard_error)} over {evaluation.episodes:,} "
        f"{'fresh ' * is_final}episodes{_about_episodes(evaluation)}"
    )
    if evaluation.success_rate is not None:
        text += f", success rate {evaluation.success_rate:.0%}"
    if len(evaluation.policy_returns) > 1:
        text += f" ({', '.join(f'{name} {amount(value)}' for name, value in evaluation.policy_returns.items())})"
    if evaluation.win_rate is not None:
        text += f"; won {evaluation.win_rate:.0%}, drew {evaluation.draw_rate:.0%}, lost {evaluation.loss_rate:.0%}"
    if not is_ranked:
        text += ". A cut score is not ranked; to score an endless env, set evaluation.max_episode_steps"
    return f"{text}."


def _about_episodes(evaluation: Evaluation) -> str:
    text = "" if evaluation.deterministic else " with sampled actions"
    if evaluation.capped_episodes:
        text += f", of which {evaluation.capped_episodes:,} did not end and were cut off"
    if evaluation.crashed_episodes:
        text += f", and {evaluation.crashed_episodes:,} more that crashed"
    return text


def summarize(
    result: Result,
    statistics: RunStatistics,
    config: Config,
    spaces: EnvSpaces,
    cpus: int,
    has_reached_goal: bool,
    evaluation_cost: Mapping[str, int] | None = None,
    advises_on_speed: bool = True,
) -> str:
    """Returns a run's closing summary. `evaluation_cost` holds its `evaluation_episodes` and `evaluation_steps`."""
    totals = statistics.stopwatch.totals
    directory = one_line(result.directory)
    if not statistics.has_updated:
        if has_reached_goal and (config.steps is None or result.steps < config.steps):
            return (
                f"{directory} has reached its stop_at_return, after {result.steps:,} steps. To train on, raise that or "
                "set it to null, or name another directory."
            )
        return f"{directory} already has {result.steps:,} steps. Raise `steps`, or name another directory."
    rate = f" at {amount(result.steps_per_second)} steps/s" if result.steps_per_second else ""
    score = _final_score(result.evaluation)
    labels = {"sampling": config.source.waiting, "evaluation": "waiting for evaluations"}
    spent = [f"{labels.get(name, name)} {seconds:.1f} s" for name, seconds in totals.items() if seconds >= 0.05]
    lines = [
        f"Finished {result.steps:,} steps in {clock_time(sum(totals.values()))}{rate}{score}.",
        f"The chief's time: {', '.join(spent)}.",
        _workers_time(statistics.worker_seconds),
        _about_evaluation(evaluation_cost or {}, result.steps),
        _about_restarts(result.worker_restarts, config),
        advice(statistics, config, cpus) if advises_on_speed else "",
        fewer_steps(config, spaces)
        if advises_on_speed and config.source.has_envs and _learner_idles(statistics)
        else "",
        "" if result.evaluation or config.source is not STORED_DATA else _HOW_TO_SCORE_ON_A_LOG,
        f"Results are in {directory}.",
    ]
    return "\n".join(filter(None, lines))


def describe_learning(found: Comparisons, symptoms: Symptoms, has_rule: bool) -> str:
    """Returns the lines that open a run's summary: whether it has learned, and if not, the likeliest cause."""
    last = symptoms.likeliest_cause(found) if found.falls_short(has_rule) else symptoms.caution(found)
    return "\n".join(filter(None, [*found.describe(has_rule), last]))


def _final_score(evaluation: Evaluation | None) -> str:
    if not evaluation:
        return ""
    score = describe_score(evaluation.mean_return, evaluation.standard_error)
    wins = "" if evaluation.win_rate is None else f", win rate {evaluation.win_rate:.0%}"
    return f"; final return {score} over {evaluation.episodes:,} fresh episodes{_about_episodes(evaluation)}{wins}"


def _about_evaluation(cost: Mapping[str, int], trained_steps: int) -> str:
    if not (steps := cost.get("evaluation_steps")):
        return ""
    share = steps / trained_steps
    return f"Evaluation played {cost['evaluation_episodes']:,} episodes: {steps:,} steps, {share:.0%} of training's."


def _learner_idles(statistics: RunStatistics) -> bool:
    totals = statistics.stopwatch.totals
    rate = statistics.steps_per_second
    return totals["sampling"] > 2 * totals["learning"] and rate is not None and 1 / rate > SLOW_STEP_SECONDS


def _workers_time(seconds: Mapping[str, float]) -> str:
    waiting = f" (waiting {seconds['envs_waiting']:.1f} s)" if seconds["envs_waiting"] > 0.1 * seconds["envs"] else ""
    network = f", waiting for the network {seconds['network']:.1f} s" if seconds["network"] >= 0.05 else ""
    line = f"The workers' time, summed: in the envs {seconds['envs']:.1f} s{waiting}, acting {seconds['acting']:.1f} s"
    return f"{line}{network}." if seconds["envs"] else ""


def _about_restarts(count: int, config: Config) -> str:
    cost = "" if config.policy_lag else " In lock-step each holds up the rest, and a hang for all of timeouts.env."
    return f"Workers were replaced {count:,} time{'s' * (count != 1)}.{cost}" if count else ""
