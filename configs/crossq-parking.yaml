# The goal is another parking space in each episode. Needs highway-env.
env: highway_env:parking-v0
algorithm: {name: crossq, hindsight: true, discount: 0.95, samples_per_insert: 384}
model: {hidden: [128, 128, 128]}
steps: 50_000
directory: runs/crossq-parking
