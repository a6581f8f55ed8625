# Self-play. The large entropy bonus keeps it meeting the positions that only a poor opponent brings about.
# It needs `pip install pettingzoo pygame-ce`.
env: classic/tictactoe-v3
self_play: true
algorithm:
  name: ppo
  epochs: 4
  entropy_weight: {start: 0.3, end: 0.1}
  learning_rate: {start: 2e-3, end: 0}
model: {hidden: [128, 128], activation: relu}
evaluation: {deterministic: true}  # nothing is hidden, so the likeliest move is the best
envs: 16
steps: 1_000_000
directory: runs/tictactoe
