# PPO from pixels, with the standard preprocessing. Needs gymnasium[atari,other].
env: ale_py:ALE/Pong-v5
env_kwargs: {frameskip: 1, repeat_action_probability: 0}
env_wrappers:
  - {name: AtariPreprocessing, kwargs: {frame_skip: 4, screen_size: 84, noop_max: 30}}
  - {name: FrameStackObservation, kwargs: {stack_size: 4}}
algorithm:
  name: ppo
  batch_steps: 1024
  unroll_steps: 128
  minibatch_steps: 256
  epochs: 4
  learning_rate: {start: 2.5e-4, end: 0}
  clip: 0.1
  entropy_weight: 0.01
  normalize_rewards: false
steps: 10_000_000
evaluation: {every_steps: 250_000, episodes: 4, max_episode_steps: 27_000}
directory: runs/pong
