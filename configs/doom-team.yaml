# QMIX for two players in one ViZDoom game, seen through a pretrained ResNet. Needs marl-sim[doom].
algorithm: qmix
env: doom-team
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
