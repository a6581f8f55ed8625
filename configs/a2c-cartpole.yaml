# The workers compute the gradients, and the chief steps once by their mean.
env: CartPole-v1
algorithm: a2c
steps: 500_000
directory: runs/a2c-cartpole
