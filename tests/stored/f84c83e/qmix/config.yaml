algorithm: qmix
env: stored_runs:Cues
env_config: {}
groups: null
team_reward: mean
fixed_groups: {}
max_episode_steps: null
seed: 3
num_env_runners: 0
num_envs_per_env_runner: 2
num_cpus_per_env_runner: 1
num_gpus_per_env_runner: 0
env_stepping: serial
step_timeout_s: 600
start_timeout_s: 900
max_restarts: 6
runner_memory_limit_mb: null
limit_gpu_memory: false
perception_sharing: runner
num_learners: 0
num_cpus_per_learner: 0
num_gpus_per_learner: 0
num_cpus_for_main_process: 0
devices: {perception: auto, policy: cpu, runners: null, render: null}
simulated_gpus: 0
local: false
address: null
model_config:
  fcnet_hiddens: [8, 5]
  fcnet_activation: tanh
  conv_filters: null
  attention_dim: 0
  encoder: null
  encoder_config: {}
recurrent: false
share_weights: true
normalize_observations: true
normalize_rewards: true
sequence_length: 8
gamma: 0.5
lr: 0.005
grad_clip: 10
auxiliary_loss_coeff: 0.1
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
  max_episode_steps: 10000
  explore: false
  num_envs_per_env_runner: null
  num_cpus_per_env_runner: null
  num_gpus_per_env_runner: null
train_batch_size_per_learner: 32
training_intensity: 16
epsilon:
- [0, 1.0]
- [10000, 0.05]
temperature: 0.0
replay_capacity: 64
replay_memory_mb: 2048
num_steps_sampled_before_learning_starts: 32
target_network_update_freq: 200
tau: 1.0
double_q: true
dueling: false
n_step: 1
td_lambda: 0.0
mixing_embed_dim: 4
checkpoint_every_s: 300
keep_checkpoints: 3
stop: {env_steps: 128, seconds: null}
final_evaluation_episodes: 0
start_from: null
pretrain: null
sweep: null
import_folders: [/nonexistent]
