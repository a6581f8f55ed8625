env: Acrobot-v1
algorithm: {name: impala, batch_steps: 1024, unroll_steps: 64, normalize_observations: true}
steps: 1_000_000
directory: runs/impala-acrobot
