"""Draws CartPole's curves for trajectories, averaged gradients and asynchronous gradients, from defaults.py's runs.

python tests/benchmarks/gradients.py runs/defaults docs/images/gradients.png
"""

import sys
from pathlib import Path

from defaults import SEEDS
from learning import curve
from matplotlib.figure import Figure

WAYS = {
    "ppo": "Trajectories, reused (PPO)",
    "impala": "Trajectories, used once (IMPALA)",
    "a2c": "Averaged gradients (A2C)",
    "a3c": "Asynchronous gradients (A3C)",
}

if __name__ == "__main__":
    axes = Figure(figsize=(8, 4), layout="constrained").add_subplot(xlim=(0, 400), xlabel="Thousands of steps")
    for number, (name, label) in enumerate(WAYS.items()):
        curves = [list(curve(Path(sys.argv[1], f"{name}-{seed}"))) for seed in SEEDS]
        for seed, (steps, returns) in enumerate(curves):
            axes.plot(steps, returns, f"C{number}", linewidth=1, label=None if seed else label)
        reached = [next((f"{at:.0f}k" for at, r in zip(*one, strict=True) if r >= 450), "never") for one in curves]
        print(f"{label}: a return of 450 after {', '.join(reached)} steps")
    axes.set_ylabel("Training return, last 100 episodes")
    axes.legend(loc="lower right")
    axes.figure.savefig(sys.argv[2], dpi=90)
