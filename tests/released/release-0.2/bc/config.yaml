env: null
env_kwargs: {}
env_wrappers: []
vector_env: false
env_threads: false
restart_on: []
observation_space: null
action_space: null
data:
  path: decisions.csv
  columns: {}
deployment: null
algorithm:
  name: bc
  batch_steps: 32
  unroll_steps: 16
  learning_rate:
    start: 0.001
    end: 0.0
  discount: 0.99
  max_gradient_norm: 0.0
  normalize_observations: true
  optimizer: null
  extra_loss: null
  replay_steps: 100
  learning_starts: 0
  minibatch_steps: 8
  samples_per_insert: 2.0
  n_steps: 1
  priority_exponent: 0.0
  priority_correction:
    start: 0.4
    end: 1.0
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
steps: 64
stop_at_return: null
workers: null
envs: null
envs_per_worker: 2
worker_processes: 1
max_policy_lag: 1
reproducible: false
seed: 0
directory: bc
evaluation: null
sweep: null
checkpoints:
  every_seconds: 60.0
  every_steps: null
  keep: 3
progress: false
inference: auto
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
