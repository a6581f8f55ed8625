# Self-play. It needs `pip install pettingzoo pygame-ce`.
env: classic/connect_four-v3
self_play: true
algorithm:
  name: ppo
  epochs: 4
  entropy_weight: {start: 0.1, end: 0.03}
  gae_lambda: 0.8
model: {hidden: [256, 256], activation: relu}
evaluation: {episodes: 200}
envs: 16
steps: 2_000_000
directory: runs/connect-four
