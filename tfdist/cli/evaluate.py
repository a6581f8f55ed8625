"""Play a trained policy for some episodes, and print its return."""

from __future__ import annotations

import argparse
import contextlib
import json
from pathlib import Path

from tfdist.cli.arguments import at_least
from tfdist.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, or one checkpoint file")
    parser.add_argument("--episodes", type=at_least(1), default=10, metavar="N", help="how many (default 10)")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="S", help="seeds the episodes (default 0)")
    parser.add_argument("--env", metavar="E", help="an id or module:callable, in place of the run's evaluation env")
    parser.add_argument("--best", action="store_true", help="the best snapshot by evaluation, not the latest")
    parser.add_argument("--stochastic", action="store_true", help="sample actions, rather than take the likeliest")
    parser.add_argument("--video", type=Path, metavar="F", help="record the episodes as a .mp4 or .gif")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from tfdist.cluster.interrupts import Interrupts
    from tfdist.config.limits import MAX_EPISODES
    from tfdist.reporting.log import RunLog
    from tfdist.run.checkpoints import find_policy
    from tfdist.tools.evaluate import evaluate

    if arguments.episodes > MAX_EPISODES:
        raise ConfigError(f"--episodes: {arguments.episodes:,} is over the limit of {MAX_EPISODES:,}; lower it")
    warn = RunLog(verbose=True).warning
    options = {key: getattr(arguments, key) for key in ("episodes", "seed", "env", "video")}
    checkpoint = find_policy(arguments.run, arguments.best, warn)
    with contextlib.closing(Interrupts()):
        scores = evaluate(checkpoint, warn, deterministic=not arguments.stochastic, **options)
    if arguments.json:
        print(json.dumps(scores))
        return
    capped = f"; {scores['capped_episodes']} did not end and were cut off" if scores["capped_episodes"] else ""
    success = "" if scores["success_rate"] is None else f"success_rate {scores['success_rate']:.4g}, "
    print(
        f"mean_return {scores['mean_return']:.6g}, std_return {scores['std_return']:.4g}, {success}"
        f"episodes {scores['episodes']} (policy version {scores['policy_version']}{capped})"
    )
