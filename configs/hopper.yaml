# Needs gymnasium[mujoco].
env: Hopper-v5
algorithm:
  name: ppo
  batch_steps: 4096
  unroll_steps: 256
  minibatch_steps: 256
  epochs: 10
  learning_rate: {start: 6e-4, end: 0}
  discount: 0.995
  normalize_observations: true
model: {initial_log_std: -0.5}
steps: 1_000_000
directory: runs/hopper
