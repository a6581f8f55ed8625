"""Times a run of one update, from the command to its exit, beside the import alone. Run nothing else meanwhile.

python tests/benchmarks/startup.py [--repeats N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import median

ONE_UPDATE = ["-m", "tfdist", "train", "env=CartPole-v1", "steps=2048"]
COMMANDS = {
    "import": ["-c", "import tensorflow, keras"],
    "one update": ONE_UPDATE,
    "one update, with XLA as in a long run": [*ONE_UPDATE, "xla=true"],
}
MOST_EXTRA_SECONDS = 3


def seconds_of(arguments):
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True, timeout=300)
        return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    rounds = [list(map(seconds_of, COMMANDS.values())) for _ in range(parser.parse_args().repeats)]
    times = dict(zip(COMMANDS, zip(*rounds, strict=True), strict=True))
    for name, own in times.items():
        print(f"{name:40}{median(own):6.1f} s ({min(own):.1f} to {max(own):.1f})")
    extra = median(times["one update"]) - median(times["import"])
    print(f"The import plus {extra:.1f} s; at most {MOST_EXTRA_SECONDS} is wanted.")
    return int(extra > MOST_EXTRA_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
