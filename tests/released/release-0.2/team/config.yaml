env: "games:Guessing"
env_kwargs: {}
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
  batch_steps: 32
  unroll_steps: 16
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
  epochs: 10
  gae_lambda: 0.95
  clip: 0.2
  value_clip: null
  normalize_advantages: true
  target_kl: null
  central_critic: true
model:
  hidden:
  - 4
  activation: null
  initial_log_std: 0.0
  memory: null
  memory_size: 64
policies:
  cats:
    agents:
    - "cat_*"
    algorithm: null
    model: null
    frozen: null
  dog:
    agents:
    - dog_0
    algorithm:
      name: dqn
      learning_rate:
        start: 0.001
        end: 0.0
      discount: 0.99
      max_gradient_norm: 10.0
      normalize_observations: false
      optimizer: null
      extra_loss: null
      replay_steps: 100
      learning_starts: 1000
      minibatch_steps: 128
      samples_per_insert: 32.0
      n_steps: 8
      priority_exponent: 0.0
      priority_correction:
        start: 0.4
        end: 1.0
      hindsight: false
      target_every_steps: 256
      double: true
      dueling: true
      epsilon:
        start: 1.0
        end: 0.05
        fraction: 0.15
      epsilon_spread: 0.0
    model: null
    frozen: null
self_play: false
warm_start: null
steps: 64
stop_at_return: null
workers: 1
envs: null
envs_per_worker: 2
worker_processes: 1
max_policy_lag: 0
reproducible: false
seed: 0
directory: team
evaluation:
  every_episodes: null
  every_steps: 64
  episodes: 2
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
