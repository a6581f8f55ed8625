# Needs gymnasium[box2d]. The long horizon lets the landing outweigh the fuel.
env: LunarLander-v3
algorithm:
  name: ppo
  batch_steps: 8192
  unroll_steps: 512
  minibatch_steps: 256
  epochs: 8
  learning_rate: {start: 1e-3, end: 0}
  discount: 0.999
  gae_lambda: 0.98
  entropy_weight: 0.01
  normalize_observations: true
steps: 1_000_000
directory: runs/lunarlander
