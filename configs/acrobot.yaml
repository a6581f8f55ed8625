# PPO swings Acrobot up in about 80 steps.
env: Acrobot-v1
algorithm:
  name: ppo
  batch_steps: 4096
  unroll_steps: 256
  minibatch_steps: 256
  epochs: 6
  learning_rate: {start: 1e-3, end: 0}
  gae_lambda: 0.94
  normalize_observations: true
steps: 500_000
directory: runs/acrobot
