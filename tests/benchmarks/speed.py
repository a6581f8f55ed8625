"""Runs tfdist beside its peers, interleaved, and prints medians and ratios. Run nothing else meanwhile.

python tests/benchmarks/speed.py [CONTEST ...] [--repeats N] [--without ENTRY ...] [--output FILE] [--plot FILE]
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median

import trial
from contests import CONTESTS, JOB

NAMES = {"sb3": "Stable-Baselines3", "sbx": "SBX", "rllib": "RLlib", "sf": "Sample Factory", "puffer": "PufferLib"}
NAMES["limit"] = "The limit"
PLOTTED = ("cheap", "vector", "envpool", "busy", "waiting", "pixels")


class Results:
    """Every run so far. One that `path` holds is not run again."""

    def __init__(self, path):
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._known = dict(map(json.loads, lines))

    def of(self, entry, job):
        contender = entry.partition(",")[0]
        key = json.dumps([contender, job], sort_keys=True)
        if key not in self._known:
            self._known[key] = trial.run(contender, job)
            if self._path:
                with self._path.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]


def best_layout(results, entry, job, layouts):
    """Chosen by one short run of each, which does not count towards the result."""
    if len(layouts) == 1:
        return layouts[0]
    rates = [results.of(entry, job | layout | {"seconds": 4, "seed": 99})["rate"] for layout in layouts]
    for layout, rate in zip(layouts, rates, strict=True):
        print(f"  heat: {entry:20}{rate:10,.0f}/s  {layout}", flush=True)
    return layouts[rates.index(max(rates))]


def hold(contest, results, repeats, without):
    """Each entry's runs, in its best layout."""
    job = JOB | contest.job
    entries = {entry: layouts for entry, layouts in contest.layouts.items() if entry not in without}
    jobs = {entry: job | best_layout(results, entry, job, layouts) for entry, layouts in entries.items()}
    rounds = [{entry: results.of(entry, jobs[entry] | {"seed": seed}) for entry in jobs} for seed in range(repeats)]
    for held in rounds:  # a step at the limit takes the time of its parts, each measured with all the cores at work
        if parts := [held.pop(part) for part in ("nothing", "update") if part in held]:
            held["limit"] = parts[0] | {"rate": 1 / sum(1 / part["rate"] for part in parts)}
    return {entry: [held[entry] for held in rounds] for entry in rounds[0]}


def middle(runs, figure):
    return median(run[figure] for run in runs)


def report(contest, runs):
    """Prints the figures, and returns whether every target is met."""
    for entry, own in runs.items():
        rates = sorted(run["rate"] for run in own)
        line = f"  {entry:20}{median(rates):10,.0f}/s ({rates[0]:,.0f} to {rates[-1]:,.0f})"
        line += f"  start {middle(own, 'start'):.1f} s  memory {middle(own, 'memory'):.2f} GB"
        if contest.job.keys() & {"solved", "steps"}:
            line += f"  done in {middle(own, 'total'):.1f} s, at step {middle(own, 'steps'):,.0f}"
        print(line)
    met = True
    for figure, entry, other, lowest, highest in contest.targets:
        if other == "best peer":
            other = max(runs.keys() & trial.REQUIREMENTS.keys(), key=lambda peer: middle(runs[peer], figure))
        if not {entry, other} <= runs.keys():
            continue
        ratio = middle(runs[entry], figure) / middle(runs[other], figure)
        verdict = "met" if lowest <= ratio <= highest else "MISSED"
        wanted = f"at least {lowest:.3g}" if lowest else f"at most {highest:.3g}"
        print(f"  {figure} of '{entry}' over '{other}': {ratio:.3g}; {wanted} is {verdict}", flush=True)
        met &= verdict == "met"
    return met


def plot(held, path):
    from matplotlib.figure import Figure

    shown = [name for name in PLOTTED if name in held]
    figure = Figure(figsize=(11, 2.7 * -(-len(shown) // 2)), layout="constrained")
    for position, name in enumerate(shown, 1):
        axes = figure.add_subplot(-(-len(shown) // 2), 2, position)
        rates = {entry: middle(runs, "rate") for entry, runs in held[name].items()}
        entries = sorted(rates, key=rates.get)
        colours = ["C0" if e.startswith("tfdist") else "0.85" if e == "limit" else "0.6" for e in entries]
        bars = axes.barh([NAMES.get(entry, entry) for entry in entries], sorted(rates.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=f"{name}: steps a second", xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.margins(x=0.15)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("contests", nargs="*", default=list(CONTESTS), help=", ".join(CONTESTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--output",
        type=Path,
        help="keep each run here; the same file again goes on from there, so delete it after a change",
    )
    parser.add_argument("--without", nargs="*", default=[], help="entries to leave out, such as rllib")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if arguments.repeats < 1 or set(arguments.contests) - set(CONTESTS):
        parser.error(f"ask for one or more repeats of some of {', '.join(CONTESTS)}")
    results, held, met = Results(arguments.output), {}, True
    for name in arguments.contests:
        print(name, flush=True)
        held[name] = hold(CONTESTS[name], results, arguments.repeats, arguments.without)
        met &= report(CONTESTS[name], held[name])
    if arguments.plot:
        plot(held, arguments.plot)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
