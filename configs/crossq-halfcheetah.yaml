# CrossQ on its defaults. Needs gymnasium[mujoco].
env: HalfCheetah-v5
algorithm: crossq
steps: 20_000
directory: runs/crossq-halfcheetah
