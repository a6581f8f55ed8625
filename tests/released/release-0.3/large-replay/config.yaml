env: CartPole-v1
env_kwargs: {}
env_wrappers: []
vector_env: false
env_threads: false
restart_on: []
elapsed: null
info_keys: []
critic_only: []
choose: null
max_items: null
observation_space: null
action_space: null
data: null
deployment: null
algorithm:
  name: dqn
  batch_steps: 32
  unroll_steps: 16
  learning_rate:
    start: 0.001
    end: 0.0
  discount: 0.99
  max_gradient_norm: 10.0
  normalize_observations: true
  optimizer: null
  extra_loss: null
  replay_steps: 100
  learning_starts: 0
  minibatch_steps: 8
  samples_per_insert: 2.0
  n_steps: 8
  priority_exponent: 0.0
  priority_correction:
    start: 0.4
    end: 1.0
  normalize_rewards: true
  hindsight: false
  target_every_steps: 256
  double: true
  dueling: true
  epsilon:
    start: 1.0
    end: 0.05
    fraction: 0.15
  epsilon_spread: 0.0
model:
  hidden:
  - 4
  activation: null
  initial_log_std: 0.0
  memory: null
  memory_size: 64
policies: {}
self_play: false
baseline: random
warm_start: null
steps: 64
stop_at_return: null
workers: 0
envs: 2
envs_per_worker: null
worker_processes: 1
max_policy_lag: 1
reproducible: false
seed: 0
directory: large-replay
evaluation:
  every_episodes: null
  every_steps: 64
  episodes: 2
  seed: null
  deterministic: null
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
inference: auto
device: null
learners: 1
xla: false
start_method: null
metrics_port: null
security:
  open: false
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
  learner: null
