# The workers compute the gradients, and the chief steps once by their mean.
env: CartPole-v1
algorithm: {name: a2c, batch_steps: 512, unroll_steps: 32, learning_rate: {start: 3e-3, end: 0}}
steps: 500_000
directory: runs/a2c-cartpole
