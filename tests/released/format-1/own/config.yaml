env: CartPole-v1
env_kwargs: {}
env_wrappers: []
vector_env: false
env_threads: false
observation_space: null
action_space: null
algorithm:
  name: ppo
  batch_steps: 2048
  unroll_steps: 128
  learning_rate:
    start: 0.001
    end: 0.0
  discount: 0.99
  max_gradient_norm: 0.5
  normalize_observations: false
  value_weight: 0.5
  entropy_weight: 0.0
  normalize_rewards: true
  minibatch_steps: 256
  epochs: 10
  gae_lambda: 0.95
  clip: 0.2
  value_clip: null
  normalize_advantages: true
model:
  hidden:
  - 4
  activation: null
  initial_log_std: 0.0
  memory: null
  memory_size: 64
warm_start: null
steps: null
stop_at_return: null
workers: null
envs_per_worker: 2
worker_processes: 1
max_policy_lag: 0
seed: 0
directory: own
evaluation: null
checkpoints:
  every_seconds: 60.0
  every_steps: null
  keep: 3
progress: null
inference: auto
xla: null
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
  join: 600.0
  lease: 30.0
cluster:
  chief:
  - "localhost:22522"
  ps: null
  worker: []
  evaluator: null
