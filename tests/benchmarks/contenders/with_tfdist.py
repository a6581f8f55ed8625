"""tfdist, with its checks, metrics and checkpoints on."""

import tempfile

import workloads

import tfdist

job = workloads.read_job()
meter = workloads.Meter(job)


class Timer(tfdist.Callback):
    def on_update(self, update):
        return meter.update(update.steps)


with tempfile.TemporaryDirectory() as directory:
    tfdist.train(
        env=f"workloads:{job['env']}",
        algorithm={
            "name": "ppo",
            "batch_steps": workloads.BATCH_STEPS,
            "unroll_steps": workloads.BATCH_STEPS // job["envs"],
            "minibatch_steps": workloads.MINIBATCH_STEPS,
            "epochs": workloads.EPOCHS,
            "learning_rate": 3e-4,
        },
        model={"hidden": workloads.HIDDEN},
        steps=10**9,
        workers=job["workers"],
        envs_per_worker=job["envs"] // job["workers"],
        max_policy_lag=job["lag"],
        evaluation=False,
        directory=directory,
        callbacks=[Timer()],
    )
meter.report()
