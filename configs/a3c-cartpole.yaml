# The workers compute the gradients, and the chief applies each as it arrives.
env: CartPole-v1
algorithm: a3c
steps: 500_000
directory: runs/a3c-cartpole
