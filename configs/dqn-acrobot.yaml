env: Acrobot-v1
algorithm: {name: dqn, minibatch_steps: 128, samples_per_insert: 32, n_steps: 5}
model: {hidden: [128, 128]}
steps: 100_000
directory: runs/dqn-acrobot
