# QMIX on level-based foraging, where two agents must lift together. Needs marl-sim[envs].
algorithm: qmix
env: lbforaging:Foraging-8x8-2p-2f-coop-v3
team_reward: sum
num_envs_per_env_runner: 32
td_lambda: 0.4
gamma: 0.95
lr: 1.0e-3
train_batch_size_per_learner: 1024
training_intensity: 8
replay_capacity: 250000
target_network_update_freq: 2000
epsilon: [[0, 1.0], [200000, 0.05]]
min_sample_timesteps_per_iteration: 10000
stop: {env_steps: 1000000}
final_evaluation_episodes: 500
seed: 0
