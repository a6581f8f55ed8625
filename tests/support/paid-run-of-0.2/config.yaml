env: "paid:make"
env_kwargs:
  api_key: made-up-key-7f3a91
env_wrappers: []
vector_env: false
env_threads: false
restart_on: []
observation_space: null
action_space: null
data: null
deployment: null
algorithm:
  name: ppo
  batch_steps: 10
  unroll_steps: 10
  learning_rate:
    start: 0.001
    end: 0.0
  discount: 0.99
  max_gradient_norm: 0.5
  normalize_observations: false
  optimizer: null
  extra_loss: null
  value_weight: 0.5
  entropy_weight: 0.0
  normalize_rewards: true
  minibatch_steps: 256
  epochs: 1
  gae_lambda: 0.95
  clip: 0.2
  value_clip: null
  normalize_advantages: true
  target_kl: null
  central_critic: false
model:
  hidden:
  - 4
  activation: null
  initial_log_std: 0.0
  memory: null
  memory_size: 64
policies: {}
self_play: false
warm_start: null
steps: 20
stop_at_return: null
workers: 1
envs: null
envs_per_worker: 1
worker_processes: 1
max_policy_lag: 0
reproducible: false
seed: 0
directory: paid-run-of-0.2
evaluation:
  every_episodes: null
  every_steps: null
  episodes: 1
  deterministic: true
  env: null
  env_kwargs: null
  env_wrappers: null
  max_episode_steps: null
  opponents: null
sweep: null
checkpoints:
  every_seconds: 60.0
  every_steps: null
  keep: 3
progress: false
inference: tensorflow
xla: false
start_method: null
metrics_port: null
security:
  token_file: null
  tls_certificate: null
  tls_key: null
  tls_ca: null
  mutual_tls: false
timeouts:
  env: 300.0
  close: 30.0
  join: 600.0
  lease: 30.0
cluster:
  chief: null
  ps: null
  worker: null
  evaluator: null
