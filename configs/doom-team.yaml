# QMIX for two players in one ViZDoom game, seen through a pretrained ResNet. Needs marl-sim[doom].
algorithm: qmix
env: doom-team
env_config: {frames: true}
perception:
  model: hf:microsoft/resnet-18
  crop: [48, 80, 0, 160]  # the horizon, where monsters appear
  size: [32, 160]
  layer: stages.0  # an early stage is cheap, and keeps the positions that later ones discard
  pooling: [1, 20]
groups: {team: ["player_*"]}
num_env_runners: 2
num_envs_per_env_runner: 1
num_gpus_per_env_runner: auto
# The other settings were tuned with these extras off.
layer_norm: false
robust_normalization: false
center_values: false
weight_averaging: 0
advantage_learning: 0
truncation_shrinkage: 0
mixer_skip: false
train_batch_size_per_learner: 128
gamma: 0.95
n_step: 3
lr: 5.0e-4
training_intensity: 8
epsilon: [[0, 1.0], [20000, 0.05]]
target_network_update_freq: 500
replay_capacity: 50000
metrics_num_episodes_for_smoothing: 20
stop: {env_steps: 60000, seconds: 1680}
final_evaluation_episodes: 10
seed: 0
