"""The physical limit: processes that only step the env."""

import json
import multiprocessing
import time

import workloads


def step_alone(job):
    env, steps, start = getattr(workloads, job["env"])(), 0, time.perf_counter()
    env.reset()
    while (seconds := time.perf_counter() - start) < job["seconds"]:
        steps += 1
        if any(env.step(steps % 2)[2:4]):
            env.reset()
    return steps / seconds


if __name__ == "__main__":
    job = workloads.read_job()
    with multiprocessing.get_context("fork").Pool(job["workers"]) as pool:
        print("RESULT", json.dumps({"rate": sum(pool.map(step_alone, [job] * job["workers"], chunksize=1))}))
