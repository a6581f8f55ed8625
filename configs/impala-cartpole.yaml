env: CartPole-v1
vector_env: true
envs_per_worker: 16
algorithm: {name: impala, batch_steps: 1024, unroll_steps: 64}
steps: 1_000_000
directory: runs/impala-cartpole
