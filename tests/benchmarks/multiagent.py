"""Trains the configs for several agents over 3 seeds and scores them, or times the sampling of simple_spread.

    python tests/benchmarks/multiagent.py [CONFIG_NAME ...] [--jobs N] [--output FOLDER]
    python tests/benchmarks/multiagent.py --sampling

Runs that have finished in FOLDER are not repeated. It exits 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean, median

import numpy as np
from learning import CONFIGS, SEEDS, tfdist

GAMES_A_SEAT, CORES, SECONDS = 500, len(os.sched_getaffinity(0)), 10
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def trained(name, seed, output, *settings):
    run = output / "-".join([name, *settings, str(seed)])
    if not (run / "summary.json").exists():
        words = [f"seed={seed}", f"directory={run}", "workers=2", *settings]
        words += ["evaluation.every_steps=1e9", "evaluation.episodes=2"]  # `false` would also drop the config's mode
        tfdist("train", CONFIGS / f"{name}.yaml", *words)
    return run


def mean_return(run, seed):
    return json.loads(tfdist("evaluate", run, "--episodes", 100, "--seed", 1000 + seed, "--json"))["mean_return"]


def at_random(observation, generator):
    return generator.choice(np.flatnonzero(observation["action_mask"]))


@cache
def move_values(mine, theirs):
    """Returns, by minimax, what each free square of tic-tac-toe is worth to the player who is to move."""
    values = {}
    for square in set(range(9)) - mine - theirs:
        after = mine | {square}
        has_won = any(after.issuperset(line) for line in LINES)
        values[square] = 1 if has_won else -max(move_values(theirs, after).values(), default=0)
    return values


def perfectly(observation, generator):
    planes = observation["observation"].reshape(9, 2).T
    values = move_values(*(frozenset(np.flatnonzero(plane).tolist()) for plane in planes))
    return generator.choice([square for square, value in values.items() if value == max(values.values())])


def taking_and_blocking(observation, generator):
    """Returns a Connect Four move that wins at once, or else blocks the other's win, or else is random."""
    board = observation["observation"]
    for plane in (0, 1):
        for column in np.flatnonzero(observation["action_mask"]):
            row = np.flatnonzero(~board[:, column].any(-1)).max()
            stones = {(row, column), *zip(*np.nonzero(board[..., plane]), strict=True)}
            for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
                lines = ([(row + (i - at) * down, column + (i - at) * across) for i in range(4)] for at in range(4))
                if any(map(stones.issuperset, lines)):
                    return column
    return at_random(observation, generator)


def board_game(run, env, opponent, outcome):
    """Returns the share of games that end in `outcome` from each seat, in a plain PettingZoo loop."""
    from tfdist import load_policy

    policy, generator, shares = load_policy(run), random.Random(0), []
    for seat in env.possible_agents:
        results = []
        for _ in range(GAMES_A_SEAT):
            env.reset()
            for agent in env.agent_iter():
                observation, reward, terminated, truncated, _ = env.last()
                if terminated or truncated:
                    results += [reward] * (agent == seat)
                    env.step(None)
                else:
                    env.step(policy.act(observation) if agent == seat else opponent(observation, generator))
        shares.append(fmean(result == outcome for result in results))
    return shares


def random_return(env, episodes=1000):
    returns = []
    for episode in range(episodes):
        env.reset(seed=episode)
        returns.append(0)
        while env.agents:
            returns[-1] += fmean(env.step({a: env.action_space(a).sample() for a in env.agents})[1].values())
    return fmean(returns)


def spread(seed, output):
    return {"return": mean_return(trained("simple-spread", seed, output), seed)}


def speaker(seed, output):
    runs = [trained("speaker-listener", seed, output, *more) for more in ([], ["algorithm.central_critic=false"])]
    return dict(
        zip(["return", "return without a central critic"], (mean_return(run, seed) for run in runs), strict=True)
    )


def tictactoe(seed, output):
    from pettingzoo.classic.tictactoe.tictactoe import env

    run, figures = trained("tictactoe", seed, output), {}
    for name, opponent in (("perfect", perfectly), ("random", at_random)):
        for seat, share in zip(("first", "second"), board_game(run, env(), opponent, -1), strict=True):
            figures[f"losses to {name}, moving {seat}"] = share
    return figures


def connect_four(seed, output):
    from pettingzoo.classic.connect_four.connect_four import env

    run, opponents = trained("connect-four", seed, output), {"random": at_random, "blocker": taking_and_blocking}
    return {f"wins against {name}": fmean(board_game(run, env(), other, 1)) for name, other in opponents.items()}


def kuhn_poker(seed, output):
    """Returns the exploitability of the export of a policy that was trained on the defaults."""
    sys.path.append(str(CONFIGS.parent / "tests/support"))
    import tensorflow as tf
    from kuhn import Kuhn, exploitability

    from tfdist import export, train

    run = output / f"kuhn-{seed}"
    train(env=Kuhn, self_play=True, steps=200_000, seed=seed, directory=run, progress=False)
    model = tf.saved_model.load(str(export(run, run / "export")))
    act = model.signatures["serving_default"]
    return {
        "exploitability": exploitability(
            lambda seen: act(observation=seen, noise=tf.zeros([len(seen), 2]))["probabilities"].numpy()
        )
    }


def speaker_is_met(means):
    from mpe2.simple_speaker_listener_v4 import parallel_env

    print(f"speaker-listener at random: {(chance := random_return(parallel_env())):.4g}")
    return means["return"] >= max(means["return without a central critic"], chance / 2)


ROWS = {
    "simple-spread": (spread, lambda means: means["return"] >= -12),
    "speaker-listener": (speaker, speaker_is_met),
    "tictactoe": (tictactoe, lambda means: max(means.values()) <= 0.02),
    "kuhn-poker": (kuhn_poker, lambda means: means["exploitability"] <= 0.08),
    "connect-four": (connect_four, lambda m: m["wins against random"] >= 0.97 and m["wins against blocker"] >= 0.7),
}


def only_stepping(seed):
    from mpe2.simple_spread_v4 import parallel_env

    env, generator, steps, start = parallel_env(), random.Random(seed), 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        env.reset()
        while env.agents:
            env.step({agent: generator.randrange(5) for agent in env.agents})
            steps += 1
    return steps / (time.perf_counter() - start)


def sampling():
    """Compares the rate of a `Chief` with that of one process for each core that only steps the env."""
    from tfdist import Chief

    rates = {"stepping": [], "sampling": []}
    with Chief(env="mpe2.simple_spread_v4:parallel_env", workers=CORES, max_policy_lag=1) as chief:
        for _ in range(3):
            with multiprocessing.get_context("spawn").Pool(CORES) as pool:
                rates["stepping"].append(sum(pool.map(only_stepping, range(CORES))))
            batches = chief.batches()
            next(batches)
            first, start = chief.steps, time.perf_counter()
            while time.perf_counter() - start < SECONDS:
                chief.publish()
                next(batches)
            rates["sampling"].append((chief.steps - first) / (time.perf_counter() - start))
    for name, own in rates.items():
        print(f"{name}: {median(own):,.0f} steps/s ({min(own):,.0f} to {max(own):,.0f})")
    print(f"share: {(share := median(rates['sampling']) / median(rates['stepping'])):.0%}; the target is 80%")
    return share >= 0.8


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    parser.add_argument("--sampling", action="store_true")
    arguments, met = parser.parse_args(), True
    if arguments.sampling:
        return not sampling()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            name: [pool.submit(ROWS[name][0], seed, arguments.output) for seed in SEEDS] for name in arguments.names
        }
        for name, seeds in runs.items():
            figures = {key: [run.result()[key] for run in seeds] for key in seeds[0].result()}
            for key, values in figures.items():
                print(f"| {name} | {key} | {', '.join(f'{value:.4g}' for value in values)} | {fmean(values):.4g} |")
            is_met = ROWS[name][1]({key: fmean(values) for key, values in figures.items()})
            print(f"{name} is {'met' if is_met else 'MISSED'}", flush=True)
            met &= is_met
    return not met


if __name__ == "__main__":
    sys.exit(main())
