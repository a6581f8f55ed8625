# A search from a poor start: a learning rate that is far too low. Run it with `tfdist sweep`.
env: Pendulum-v1
steps: 100_000
envs: 16
sweep:
  trials: 20
  seeds: 3
  space:
    algorithm.discount: {low: 0.85, high: 0.995}
    algorithm.learning_rate.start: {low: 1e-4, high: 1e-2, log: true}
    algorithm.gae_lambda: {low: 0.7, high: 1}
algorithm:
  learning_rate: {start: 1e-4, end: 0}
directory: runs/pendulum-sweep
