env: CartPole-v1
algorithm: {name: dqn, minibatch_steps: 64, samples_per_insert: 16, n_steps: 5}
model: {hidden: [128, 128]}
steps: 100_000
directory: runs/dqn-cartpole
