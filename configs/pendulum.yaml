# PPO with Box actions. The short horizon suits a task whose reward is dense.
env: Pendulum-v1
algorithm:
  name: ppo
  batch_steps: 4096
  unroll_steps: 256
  minibatch_steps: 128
  epochs: 10
  learning_rate: {start: 1e-3, end: 0}
  discount: 0.95
steps: 300_000
directory: runs/pendulum
