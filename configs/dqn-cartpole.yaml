# Long returns let the slow drift off the track reach back to the steps that caused it.
env: CartPole-v1
algorithm:
  name: dqn
  minibatch_steps: 64
  samples_per_insert: 12
  n_steps: 16
  discount: 0.995
  target_every_steps: 512
  epsilon: {start: 1, end: 0.02, fraction: 0.15}
model: {hidden: [128, 128]}
steps: 100_000
directory: runs/dqn-cartpole
