# QMIX on level-based foraging, where two agents must lift together. Needs marl-sim[envs].
algorithm: qmix
env: lbforaging:Foraging-8x8-2p-2f-coop-v3
team_reward: sum
num_envs_per_env_runner: 32
model_config: {fcnet_hiddens: [128, 128]}
td_lambda: 0.4
gamma: 0.9
lr: [[0, 7.0e-4], [1750000, 7.0e-4], [1990000, 5.0e-5]]
train_batch_size_per_learner: 512
replay_capacity: 250000
target_network_update_freq: 1000
epsilon: [[0, 1.0], [200000, 0.2], [400000, 0.2], [500000, 0.1], [1800000, 0.1], [1950000, 0.02]]
# Or a team that has learned to take one food never wanders far enough to learn the other.
temperature: [[350000, 0.0], [400000, 0.003], [1750000, 0.003], [1900000, 0.0]]
min_sample_timesteps_per_iteration: 10000
stop: {env_steps: 1990000}
final_evaluation_episodes: 500
seed: 0
