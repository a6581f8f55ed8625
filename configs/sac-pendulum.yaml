env: Pendulum-v1
algorithm: {name: sac, learning_rate: 1e-3, minibatch_steps: 256, samples_per_insert: 128, tau: 0.01}
model: {hidden: [128, 128]}
steps: 20_000
directory: runs/sac-pendulum
