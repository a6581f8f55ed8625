import time
from pathlib import Path
from statistics import median

import psutil
import pytest

import tfdist

MINUTES, WARM_UP_MINUTES = 20, 3


def private_kilobytes(process):
    """Pages of shared libraries come and go with the system's cache, so only anonymous memory counts."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2].split()[0])


@pytest.mark.timeout(60 * MINUTES + 600)
def test_a_run_stays_steady_for_20_minutes(tmp_path, tf):
    import keras

    traces, samples, start = [], [], time.monotonic()

    class Counted(keras.layers.Layer):
        def call(self, x):
            traces.append(time.monotonic() - start)
            return x

    class Watch(tfdist.Callback):
        def on_update(self, update):
            if (minutes := (time.monotonic() - start) / 60) > WARM_UP_MINUTES + len(samples) / 12:
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                samples.append({process.pid: private_kilobytes(process) for process in family})
            return minutes > MINUTES

    result = tfdist.train(
        env="toys:Drowsy",
        model=keras.Sequential([Counted(), keras.layers.Dense(64, "tanh"), keras.layers.Dense(2)]),
        algorithm={"batch_steps": 128, "unroll_steps": 16, "epochs": 2},
        steps=10**9,
        workers=2,
        max_policy_lag=1,
        evaluation={"every_episodes": 500},
        checkpoints={"every_seconds": 10},
        directory=tmp_path,
        callbacks=[Watch()],
        progress=False,
    )
    growth = [median(s[pid] for s in samples[-12:]) / median(s[pid] for s in samples[:12]) - 1 for pid in samples[0]]
    print(f"{result.updates:,} updates, {result.steps:,} steps; growth of each process: {[f'{g:.1%}' for g in growth]}")
    assert max(traces) < 60 * WARM_UP_MINUTES
    assert max(growth) < 0.05
    assert result.worker_restarts == 0
