# Three agents share one policy, and must cover three landmarks. It needs `pip install mpe2`.
env: mpe2.simple_spread_v4:parallel_env
algorithm:
  name: ppo
  minibatch_steps: 512
  discount: 0.9
  normalize_observations: true
model: {hidden: [128, 128]}
envs: 16
steps: 500_000
directory: runs/simple-spread
