# PPO balances CartPole for the full 500 steps.
env: CartPole-v1
algorithm:
  name: ppo
  batch_steps: 2048
  unroll_steps: 128
  minibatch_steps: 256
  epochs: 10
  learning_rate: {start: 1e-3, end: 0}
  discount: 0.99
model: {hidden: [64, 64], activation: tanh}
steps: 200_000
seed: 0
directory: runs/cartpole
evaluation: {every_episodes: 100, episodes: 10}
