# The workers compute the gradients, and the chief applies each as it arrives.
env: CartPole-v1
algorithm: {name: a3c, batch_steps: 512, unroll_steps: 32, learning_rate: {start: 1.5e-3, end: 0}}
steps: 500_000
directory: runs/a3c-cartpole
