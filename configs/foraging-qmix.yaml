# QMIX on level-based foraging, where two agents must lift together. Needs marl-sim[envs].
algorithm: qmix
env: lbforaging:Foraging-8x8-2p-2f-coop-v3
team_reward: sum
num_envs_per_env_runner: 32
model_config: {fcnet_hiddens: [128, 128]}
# The other settings were tuned with these extras off.
layer_norm: false
robust_normalization: false
center_values: false
weight_averaging: 0
advantage_learning: 0
correct_traces: false
mixer_skip: false
td_lambda: 0.4
gamma: 0.8  # favours the nearer food; at 0.9 a team may learn to take only the one listed second
lr: [[0, 7.0e-4], [1050000, 7.0e-4], [1200000, 5.0e-5]]
train_batch_size_per_learner: 512
replay_capacity: 250000
target_network_update_freq: 1000
epsilon: [[0, 1.0], [200000, 0.2], [1030000, 0.2], [1170000, 0.02]]
min_sample_timesteps_per_iteration: 10000
stop: {env_steps: 1200000}
final_evaluation_episodes: 500
seed: 0
