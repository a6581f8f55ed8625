# Acrobot's features are already of a good size, and DQN scores about 12 more on them raw.
env: Acrobot-v1
algorithm: {name: dqn, minibatch_steps: 128, samples_per_insert: 32, n_steps: 5, normalize_observations: false}
model: {hidden: [128, 128]}
steps: 100_000
directory: runs/dqn-acrobot
