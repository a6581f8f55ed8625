"""The physical limit: processes that only step the env. They all meet after each `lock_step` steps, if set."""

import itertools
import multiprocessing
import time

import numpy as np
import workloads


def step_alone(job, counts, position, barrier):
    env, actions = getattr(workloads, job.env)(), itertools.cycle(np.arange(2))
    env.reset()
    for counts[position], action in enumerate(actions):
        if job.lock_step and counts[position] % job.lock_step == 0:
            barrier.wait()
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


job, forking = workloads.read_job(), multiprocessing.get_context("fork")
counts = forking.RawArray("q", job.workers)
barrier = forking.Barrier(job.workers)
for position in range(job.workers):
    forking.Process(target=step_alone, args=(job, counts, position, barrier)).start()
while True:
    time.sleep(0.2)
    workloads.tell(sum(counts))
