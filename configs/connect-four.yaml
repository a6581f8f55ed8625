# Self-play. It needs `pip install pettingzoo pygame-ce`. Run it from the project's folder, which holds the model.
env: pettingzoo.classic.connect_four.connect_four:raw_env  # without the wrappers that check moves, it is twice as quick
self_play: {past_share: 0.25, every_steps: 50_000, keep: 4}
algorithm:
  name: ppo
  epochs: 3
  learning_rate: {start: 2e-3, end: 0}
  entropy_weight: {start: 0.3, end: 0.15}
  discount: 0.8
  gae_lambda: 0.5
model: docs.examples.connect_four:model
evaluation: {deterministic: true}  # nothing is hidden, so the likeliest move is the best
envs: 16
steps: 1_500_000
directory: runs/connect-four
