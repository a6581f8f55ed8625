"""Play a trained policy for some episodes and print its return, or score it on logged decisions."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from tfdist.cli.arguments import add_choice_of_policy, at_least
from tfdist.core.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, or one checkpoint file")
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="env_kwargs, env_wrappers, baseline or data.KEY"
    )
    parser.add_argument("--episodes", type=at_least(1), default=10, metavar="N", help="how many (default 10)")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="S", help="seeds the episodes (default 0)")
    parser.add_argument("--env", metavar="E", help="an id or module:callable, in place of the run's evaluation env")
    add_choice_of_policy(parser)
    modes = parser.add_mutually_exclusive_group()
    mode: dict[str, Any] = {"dest": "deterministic", "action": "store_const"}
    modes.add_argument("--deterministic", **mode, const=True, help="take the likeliest actions, whatever the run does")
    modes.add_argument("--stochastic", **mode, const=False, help="sample actions, whatever the run does")
    parser.add_argument("--opponent", metavar="O", help="`random` or a run, to play from every seat in turn")
    parser.add_argument("--data", metavar="PATH", help="estimate its mean reward from a record or a table, with no env")
    parser.add_argument("--video", type=Path, metavar="F", help="record the episodes as a .mp4 or .gif")
    parser.add_argument("--trace", type=Path, metavar="F", help="write each step to a .csv, .jsonl or .parquet table")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    if arguments.data is None:
        _play(arguments)
    else:
        _estimate(arguments)


def _is_for_data(key: tuple[str, ...]) -> bool:
    return key[:2] in (("data", "columns"), ("data", "encoding"), ("data", "decimal"), ("data", "date_order"))


def _estimate(arguments: argparse.Namespace) -> None:
    from tfdist.config.loading import load_config
    from tfdist.config.reading import read_override
    from tfdist.offline.estimate import estimate
    from tfdist.store.finding import choose

    unused = [layer.origin for layer in map(read_override, arguments.settings) if not _is_for_data(layer.key)]
    defaults = {"episodes": 10, "seed": 0, "env": None, "opponent": None, "video": None, "trace": None}
    unused += [f"--{name}" for name, default in defaults.items() if getattr(arguments, name) != default]
    if unused:
        raise ConfigError(f"{unused[0]}: with --data nothing is played, so leave it out")
    data = load_config({"data": {"path": arguments.data}}, arguments.settings, env_is_optional=True).data
    assert data
    found = estimate(arguments.run, data, choose(arguments.best, arguments.latest), arguments.deterministic)
    if arguments.json:
        print(json.dumps(vars(found)))
        return
    print(
        f"estimate {found.estimate:.6g}, 95% interval {found.low:.4g} to {found.high:.4g}, logged_mean "
        f"{found.logged_mean:.6g}, decisions {found.decisions:,} (worth {found.effective_decisions:,.0f} of its own)\n"
        f"gain over the log {found.gain:+.4g}, 95% interval {found.gain_low:+.4g} to {found.gain_high:+.4g}"
    )


def _play(arguments: argparse.Namespace) -> None:
    from tfdist.config.limits import MAX_EPISODES
    from tfdist.config.loading import load_config
    from tfdist.config.reading import read_override
    from tfdist.store.finding import choose
    from tfdist.tools.evaluate import evaluate_with_seeds

    if arguments.episodes > MAX_EPISODES:
        raise ConfigError(f"--episodes: {arguments.episodes:,} is over the limit of {MAX_EPISODES:,}; lower it")
    for layer in map(read_override, arguments.settings):
        if layer.key[0] not in ("env", "env_kwargs", "env_wrappers", "baseline") or (
            layer.key[0] == "env" and arguments.env
        ):
            raise ConfigError(
                f"{layer.origin}: this command takes one env, env_kwargs, env_wrappers and baseline; see --help"
            )
    rules = {"episodes": arguments.episodes, "deterministic": arguments.deterministic, "opponents": arguments.opponent}
    flags = {"env": arguments.env, "seed": arguments.seed, "evaluation": rules}
    config = load_config(flags, arguments.settings, env_is_optional=True)
    choice = choose(arguments.best, arguments.latest)
    found, seeds = evaluate_with_seeds(arguments.run, config, choice, arguments.video, arguments.trace)
    if arguments.json:
        left_out = ("policy", "policies", "steps", "training_episodes")
        fields = {key: value for key, value in vars(found).items() if key not in left_out}
        print(json.dumps({**fields, "seeds": seeds}))
        return
    notes = f"; {found.capped_episodes} did not end and were cut off" if found.capped_episodes else ""
    notes += f"; {found.crashed_episodes} more crashed" if found.crashed_episodes else ""
    notes += "" if found.deterministic else "; sampled actions"
    keys = ("standard_error", "baseline_return", "success_rate", "win_rate", "draw_rate", "loss_rate")
    more = {key: getattr(found, key) for key in keys}
    if len(found.policy_returns) > 1:
        more |= {f"returns/{name}": value for name, value in found.policy_returns.items()}
    rates = "".join(f"{key} {value:.4g}, " for key, value in more.items() if value is not None)
    print(
        f"mean_return {found.mean_return:.6g}, std_return {found.std_return:.4g}, {rates}"
        f"episodes {found.episodes} (policy version {found.policy_version}{notes})"
    )
