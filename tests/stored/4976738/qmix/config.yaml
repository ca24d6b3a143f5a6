algorithm: qmix
env: stored_runs:Cues
env_config: {}
env_vars: {}
env_python: null
groups: null
team_reward: mean
allow_competition: false
fixed_groups: {}
self_play: null
curriculum: null
check_curriculum: true
max_episode_steps: null
env_time_limit: null
max_agents: null
max_observed_rows: 32
observed_state: null
perception: null
resize_images: null
frame_stack: 1
conv_grids: null
seed: 3
input: []
input_updates: null
output: null
num_env_runners: 0
num_envs_per_env_runner: 2
num_cpus_per_env_runner: 1
num_gpus_per_env_runner: 0
sampling: lockstep
env_stepping: null
env_shard_size: null
start_one_at_a_time: false
step_timeout_s: 600
start_timeout_s: 900
max_restarts: 6
runner_memory_limit_mb: null
limit_gpu_memory: false
perception_sharing: runner
pin_factories: true
accept_vision: []
num_learners: 0
num_cpus_per_learner: 0
num_gpus_per_learner: 0
num_cpus_for_main_process: 0
devices: {perception: auto, policy: cpu, runners: null, render: null, deterministic: false}
simulated_gpus: 0
local: false
address: null
ship_files: []
model_config:
  fcnet_hiddens: [8, 5]
  fcnet_activation: tanh
  conv_filters: null
  attention_dim: 0
  feedback: null
  encoder: null
  encoder_config: {}
recurrent: false
share_weights: true
communication: null
normalize_observations: true
robust_normalization: true
normalize_rewards: true
layer_norm: true
sequence_length: null
gamma: 0.5
lr: 0.005
grad_clip: 10
auxiliary_loss_coeff: 0.1
extra_loss: null
compile_update: auto
rollout_fragment_length: null
max_weights_lag: null
min_sample_timesteps_per_iteration: 128
min_time_s_per_iteration: null
metrics_num_episodes_for_smoothing: 100
evaluation_interval: null
evaluation_duration: 10
evaluation_duration_unit: episodes
evaluation_num_env_runners: 0
evaluation_config:
  env_config: {}
  max_episode_steps: null
  explore: null
  num_envs_per_env_runner: null
  num_cpus_per_env_runner: null
  num_gpus_per_env_runner: null
train_batch_size_per_learner: 32
training_intensity: 16
replay_capacity: 64
replay_capacity_unit: timesteps
replay_memory_mb: 2048
num_steps_sampled_before_learning_starts: 32
target_network_update_freq: 0
tau:
- [0, 0.1]
- [4000, 0.05]
- [12000, 0.025]
- [36000, 0.01]
n_step: 1
center_values: true
weight_averaging: 200
offline: false
input_share: 0.5
conservative_coeff: 0.02
opt_type: adam
epsilon:
- [0, 1.0]
- [10000, 0.05]
temperature: 0.001
double_q: true
dueling: false
td_lambda: null
correct_traces: true
advantage_learning: 0.8
truncation_shrinkage: 0.5
mixer: qmix
mixing_embed_dim: 4
checkpoint_every_s: 300
keep_checkpoints: 3
best_by: null
stop: {env_steps: 128, seconds: null}
final_evaluation_episodes: 0
video_every_env_steps: null
start_from: null
pretrain: null
callbacks: []
learner_class: null
script_only: []
loggers: {}
sweep: null
import_folders: [/nonexistent]
