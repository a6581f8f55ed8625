# Only a long push one way, and then the other, reaches the goal. Noise that is new at each step never does that.
env: MountainCarContinuous-v0
algorithm:
  name: sac
  noise_correlation: 0.95
  initial_temperature: 0.1
  minibatch_steps: 128
  samples_per_insert: 64
  n_steps: 5
  discount: 0.999
  normalize_rewards: false  # until the goal is found, scaling would magnify the small cost of each push
model: {hidden: [64, 64]}
steps: 50_000
directory: runs/sac-mountaincar
