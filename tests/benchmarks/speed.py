"""Runs tfdist beside its peers, interleaved, and prints medians and ratios. Run nothing else meanwhile.

python tests/benchmarks/speed.py [WORKLOAD ...] [--repeats N] [--seconds S]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("TFDIST_PEERS", HERE.parents[1] / ".peers"))
REQUIREMENTS = {"sb3": ["torch==2.13.0", "stable-baselines3"]}
CORES = len(os.sched_getaffinity(0))

TFDIST = [{"workers": CORES, "lag": 0}, {"workers": CORES, "lag": 2}]
SB3 = [
    {"subprocesses": False, "threads": 1},
    {"subprocesses": False, "threads": CORES},
    {"subprocesses": True, "threads": 1},
]
WORKLOADS = {
    "cheap": ({"env": "cheap", "envs": 16}, {"tfdist": TFDIST, "sb3": SB3}),
    "busy": ({"env": "busy", "envs": 16}, {"tfdist": TFDIST, "sb3": SB3, "nothing": [{"workers": CORES}]}),
}


def python_for(contender):
    if contender not in REQUIREMENTS:
        return sys.executable
    home = PEERS / contender
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *REQUIREMENTS[contender]], check=True)
        (home / "installed").touch()
    return home / "bin/python"


def measure(contender, job):
    command = [python_for(contender), HERE / "contenders" / f"with_{contender}.py"]
    command.append(json.dumps({**job, "launched": time.time()}))
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": HERE}, capture_output=True, text=True, timeout=900)
    results = [line.removeprefix("RESULT ") for line in done.stdout.splitlines() if line.startswith("RESULT ")]
    if not results:
        sys.exit(f"{contender} failed on {job}:\n{done.stderr[-4000:]}")
    return json.loads(results[-1])


def compare(name, repeats, seconds):
    common, contenders = WORKLOADS[name]
    entries = [(contender, layout, []) for contender, layouts in contenders.items() for layout in layouts]
    for _ in range(repeats):
        for contender, layout, rates in entries:
            rates.append(measure(contender, {**common, **layout, "seconds": seconds})["rate"])
    best = {}
    for contender, layout, rates in entries:
        best[contender] = max(best.get(contender, 0), median(rates))
        print(f"{name:8} {contender:8} {median(rates):9,.0f}/s  ({min(rates):,.0f} to {max(rates):,.0f})  {layout}")
    for contender in best.keys() - {"tfdist"}:
        ratio = best["tfdist"] / best[contender]
        print(f"{name}: {ratio:.0%} of the limit" if contender == "nothing" else f"{name}: {ratio:.2f}x {contender}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        compare(workload, arguments.repeats, arguments.seconds)
