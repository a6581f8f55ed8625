# CrossQ on its defaults. Needs gymnasium[mujoco].
env: Walker2d-v5
algorithm: crossq
steps: 50_000
directory: runs/crossq-walker
