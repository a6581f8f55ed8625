"""Times twelve short trials in one sweep, beside twelve `tfdist train` commands: python tests/benchmarks/sweeps.py"""

import json
import sys
import tempfile
import time
from pathlib import Path

from learning import tfdist

WORDS = ["env=CartPole-v1", "steps=8192", "workers=2"]

with tempfile.TemporaryDirectory() as folder:
    start = time.monotonic()
    tfdist("sweep", *WORDS, "sweep.seeds=12", f"directory={folder}/sweep")
    together = time.monotonic() - start
    for seed in range(12):
        tfdist("train", *WORDS, f"seed={seed}", f"directory={folder}/seed-{seed}")
    apart = time.monotonic() - start - together
    hashes = [
        [json.loads(Path(where, f"seed-{seed}/summary.json").read_text())["weights_sha256"] for seed in range(12)]
        for where in (folder, f"{folder}/sweep")
    ]
print(f"a sweep takes {together:.0f} s, and the commands {apart:.0f} s. The same weights: {hashes[0] == hashes[1]}")
sys.exit(together > apart / 2 or hashes[0] != hashes[1])
