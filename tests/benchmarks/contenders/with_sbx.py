"""SBX: Stable-Baselines3 on JAX."""

import sbx
import workloads
from flax import linen
from with_sb3 import make_envs, train, train_and_score

job = workloads.read_job()
if job.scored:  # its own critics are 2,048 wide, which takes many times as long on a CPU
    train_and_score(job, sbx.CrossQ, policy_kwargs={"net_arch": {"pi": [256, 256], "qf": [256, 256]}})
else:
    train(job, make_envs(job), sbx, activation_fn=linen.tanh)
