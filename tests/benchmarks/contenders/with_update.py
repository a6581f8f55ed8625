"""The other half of the physical limit: processes that only repeat tfdist's update, on one thread each."""

import multiprocessing
import os
import time

import numpy as np
import workloads

from tfdist.config.loading import load_config
from tfdist.core.chunk import Unrolls
from tfdist.core.quiet import import_tensorflow
from tfdist.core.spaces import Spaces
from tfdist.policy.blueprint import Blueprint


def update_alone(job, counts, position):
    import_tensorflow()
    from tfdist.algorithms.ppo import PPO

    env, steps = getattr(workloads, job.env)(), job.settings["batch_steps"] // job.envs
    plain = {"normalize_observations": False, "normalize_rewards": False, "unroll_steps": steps}
    config = load_config({"env": "unused", "algorithm": job.settings | plain, "model": {"hidden": job.hidden}})
    spaces = Spaces(env.observation_space, env.action_space)
    algorithm = PPO(config.algorithm, Blueprint.of(config, spaces))
    unrolls = Unrolls.blank(spaces, 0, steps, range(job.envs), 0)
    unrolls.frames[0][:] = np.random.default_rng(0).normal(size=unrolls.frames[0].shape)
    unrolls.rewards[:], unrolls.log_probs[:] = 1, np.log(0.5)
    batch = unrolls.experience(spaces)
    while True:
        algorithm.update(batch, 0)
        counts[position] += batch.rewards.size


os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
job, forking = workloads.read_job(), multiprocessing.get_context("fork")
counts = forking.RawArray("q", job.workers)
for position in range(job.workers):
    forking.Process(target=update_alone, args=(job, counts, position)).start()
while True:
    time.sleep(0.2)
    if all(counts):
        workloads.tell(sum(counts))
