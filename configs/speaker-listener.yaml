# One agent sees the goal and another can move, so each has its own policy. It needs `pip install mpe2`.
env: mpe2.simple_speaker_listener_v4:parallel_env
algorithm:
  name: ppo
  central_critic: true
  discount: 0.9
  entropy_weight: 0.01
  normalize_observations: true
envs: 16
steps: 500_000
directory: runs/speaker-listener
