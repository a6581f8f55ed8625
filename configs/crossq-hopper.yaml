# CrossQ on its defaults. Needs gymnasium[mujoco].
env: Hopper-v5
algorithm: crossq
steps: 50_000
directory: runs/crossq-hopper
