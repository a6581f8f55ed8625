"""The physical limit: processes that only step the env."""

import multiprocessing
import time

import workloads


def step_alone(job, counts, position):
    env = getattr(workloads, job.env)()
    env.reset()
    while True:
        counts[position] += 1
        if any(env.step(counts[position] % 2)[2:4]):
            env.reset()


job, forking = workloads.read_job(), multiprocessing.get_context("fork")
counts = forking.RawArray("q", job.workers)
for position in range(job.workers):
    forking.Process(target=step_alone, args=(job, counts, position)).start()
while True:
    time.sleep(0.2)
    workloads.tell(sum(counts))
