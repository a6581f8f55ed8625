"""SBX: Stable-Baselines3 on JAX."""

import sbx
import workloads
from flax import linen
from with_sb3 import make_envs, train

job = workloads.read_job()
train(job, make_envs(job), sbx, activation_fn=linen.tanh)
